"""The published recipes, pinned against upstream's launch scripts, and upstream's other options."""

import math

import pytest
import torch

from core import optim, rng
from core.config import extended
from core.launch.config_files import load_config
from core.optim import Clock
from core.train import init_state, make_train_step
from projects.vipformer import configs, task
from projects.vipformer.configs import smoke_finetune
from projects.vipformer.data import augment
from projects.vipformer.main import PROJECT

# Every training shape is used, and so is the last short batch.
UPDATES_PER_EPOCH = {
    "shapenet": math.ceil(43_783 / 330),
    "shapenet_large": math.ceil(43_783 / 330),
    "modelnet40_finetune": math.ceil(9_840 / 1080),
    "scanobjectnn_finetune": 3,
    "shapenetpart": math.ceil(14_007 / 16),
}
SHARED_KEYS = {
    "data.holdout": 0,
    "data.retrieval_holdout": 0,
    "train.epochs": 300,
    "train.freeze": (),
    "train.label_smoothing": 0.2,
    "model.attention_dropout": 0.1,
    "model.dropout": 0.5,
    "model.groups": 128,
    "model.group_size": 32,
    "augment.in_finetuning": False,
    "augment.scale": (0.5, 2),
    "augment.rotation": 1,
    "augment.shift": 0.5,
    "augment.noise": 0.01,
    "augment.thinning": 0.875,
    "augment.color_jitter": 0.4,
    "augment.flip": 0.5,
    "loss.temperature": 0.1,
    "loss.cross_weight": 1,
    "eval.svm_c": (1,),
}


@pytest.mark.parametrize("name", UPDATES_PER_EPOCH)
def test_updates_rates_and_settings(name):
    config = load_config(PROJECT, name)
    assert task.build(config).recipe.batches_per_epoch == UPDATES_PER_EPOCH[name]
    assert {key: config[key] for key in SHARED_KEYS} == SHARED_KEYS
    assert config.data.points == (1024 if name.endswith("finetune") else 2048)
    assert config.train.clip_norm == (10 if name == "shapenetpart" else 0)
    rates_by_epoch = {1: 2e-4, 5: 1e-3, 52.5: 5e-4, 105: 6e-4, 205: 3.6e-4}
    clock = Clock(None, None, torch.tensor(list(rates_by_epoch), dtype=torch.float64))
    rates = task.optimization(config).schedule()(config.optim.lr, clock)
    assert rates.tolist() == pytest.approx(list(rates_by_epoch.values()))


@pytest.mark.parametrize(
    ("keys", "torch_optimizer"),
    [
        ({}, lambda params: torch.optim.AdamW(params, 1e-3, weight_decay=0.01)),
        ({"name": "adam"}, lambda params: torch.optim.Adam(params, 1e-3, weight_decay=1e-6)),
        ({"name": "sgd", "momentum": 0.5}, lambda params: torch.optim.SGD(params, 1e-3, momentum=0.5)),
    ],
)
def test_the_optimiser_is_torchs_with_decay_on_every_tensor(keys, torch_optimizer):
    optimizer = task.optimization(configs.published(optim={"schedule": "step", **keys})).optimizer()
    params = {"weight": torch.full((2, 2), 50.0).double(), "bias": torch.full((2,), 50.0).double()}
    expected = {name: torch.nn.Parameter(x.clone()) for name, x in params.items()}
    reference = torch_optimizer(expected.values())
    state = optimizer.init(params)
    for step in range(3):
        grads = {name: torch.full_like(x, 1e-4 * (step + 1)) for name, x in params.items()}
        clock = Clock(torch.tensor(step), torch.tensor(step), torch.tensor(0.0))
        params, state = optim.apply_gradients(optimizer, dict(grads), state, params, clock)
        for name, param in expected.items():
            param.grad = grads[name]
        reference.step()
    torch.testing.assert_close(params, {name: x.data for name, x in expected.items()}, rtol=0, atol=1e-8)


def test_a_last_batch_of_one_shape_takes_a_finite_step():
    built = task.build(smoke_finetune.get_config())
    state, metrics = make_train_step(built)(init_state(built), built.example_batch(size=1))
    assert metrics["loss"].isfinite() and state["skipped"] == 0


def test_further_cross_layers_share_one_layer_that_runs_before_the_first_self_layers():
    keys = {"layers": 3, "cross_layers": 3, "cross_heads": 4}
    model = task.build(extended(smoke_finetune.get_config(), model=keys)).model().eval()
    trunk = model.point.trunk
    calls = []
    named = {"first": trunk.cross, "later": trunk.later_cross, **dict(enumerate(trunk.layers))}
    for name, layer in named.items():
        layer.register_forward_hook(lambda *_, name=name: calls.append(name))
    model.point(rng.normal(rng.key(0), (2, 48, 3)))
    assert calls == ["first", "later", 0, "later", 1, 2]
    assert (trunk.cross.attn.heads, trunk.later_cross.attn.heads, trunk.layers[0].attn.heads) == (4, 4, 2)


def test_normals_reach_the_feature_and_turn_with_the_cloud():
    on_sphere = torch.nn.functional.normalize(rng.normal(rng.key(0), (4, 24, 3)), dim=2)
    on_sphere = torch.cat([on_sphere, -on_sphere], 1)  # So that the centroid is 0.
    clouds = torch.cat([on_sphere, on_sphere], 2)
    config = extended(smoke_finetune.get_config(), data={"channels": 6}, augment={"shift": 0.0, "noise": 0.0})
    keys = rng.key(0, torch.arange(4))
    posed = augment.random_pose(clouds, keys, config)
    assert not torch.allclose(posed[..., 3:], on_sphere, atol=0.1)
    torch.testing.assert_close(posed[..., 3:], torch.nn.functional.normalize(posed[..., :3], dim=2))

    encoder = task.build(config).model().eval().point
    assert not torch.allclose(encoder(clouds), encoder(torch.cat([on_sphere, -on_sphere], 2)), atol=1e-3)
