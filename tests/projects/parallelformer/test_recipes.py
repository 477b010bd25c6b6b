"""The published recipes, pinned against upstream's and MAMP's own configs."""

import importlib
from typing import NamedTuple

import pytest
import torch

from core import rng
from core.config import Optimization, extended
from core.optim import Clock
from core.train import init_state
from projects.parallelformer import configs, task
from projects.parallelformer.configs import smoke_finetune
from projects.parallelformer.data.transforms import Preprocessing
from projects.parallelformer.model import Classifier


class Published(NamedTuple):
    epochs: int
    updates_per_epoch: int  # NTU-60 cross-subject has 40,091 training clips, and the last batch is dropped.
    warmup_epochs: int
    peak_rate: float
    final_rate: float
    weight_decay: float
    move_flip_rotate: tuple[float, float, float]
    trained: set[str]


PRETRAINED = {"encoder", "predictor", "decoder", "mask_token"}
RECIPES = {
    "ntu60_pretrain": Published(400, 417, 20, 1e-3, 5e-4, 0.05, (0, 0, 0), PRETRAINED),
    "ntu60_pretrain_parallel": Published(400, 501, 20, 1e-3, 5e-4, 0.05, (0.5, 0.5, 0.5), PRETRAINED),
    "ntu60_finetune": Published(100, 835, 5, 3e-4, 1e-5, 0.05, (0, 0, 1), {"encoder", "head"}),
    "ntu60_head_only": Published(100, 1252, 20, 5e-3, 1e-6, 0.05, (0.5, 0.5, 0.5), {"head"}),
    "ntu60_probe": Published(100, 313, 0, 0.2, 0, 0, (0.5, 0.5, 0.5), {"head"}),
}
PRETRAINING_KEYS = {
    "optim.name": "adamw",
    "optim.beta2": 0.95,
    "optim.layer_decay": 1,
    "model.drop_path": 0,
    "model.predictor_depth": 5,
    "model.decoder_depth": 5,
    "pretrain.mask_temperature": 0.8,
    "pretrain.motion_stride": 1,
    "pretrain.standardize_targets": True,
    "pretrain.latent_weight": 10,
    "pretrain.teacher_decay": 0.9999,
}
FINETUNING_KEYS = {
    "optim.name": "adamw",
    "optim.beta2": 0.999,
    "optim.layer_decay": 0.8,
    "model.drop_path": 0.3,
    "model.head_width": 2048,
    "model.head_dropout": 0.3,
    "train.label_smoothing": 0.1,
}
OWN_KEYS = {
    "ntu60_pretrain": PRETRAINING_KEYS | {"model.mode": "coupling", "pretrain.mask_ratio": 0.9},
    "ntu60_pretrain_parallel": PRETRAINING_KEYS | {"model.mode": "parallel", "pretrain.mask_ratio": 0.5},
    "ntu60_finetune": FINETUNING_KEYS | {"model.head_init": 0},
    "ntu60_head_only": FINETUNING_KEYS | {"model.head_init": 2e-5},
    "ntu60_probe": {"optim.name": "sgd", "model.head_init": 0.01, "train.label_smoothing": 0},
}
SHARED_KEYS = {
    "data.frames": 120,
    "data.stream": "joint",
    "data.holdout": 0,
    "data.eval_share": 0.95,
    "data.unit_variance": False,
    "skeleton.bodies": 2,
    "augment.least_share": 0.5,
    "augment.least_frames": 64,
    "augment.rotate_radians": 0.3,
    "augment.turn_degrees": 0,
    "augment.mixup": 0,
    "augment.cutmix": 0,
    "model.width": 256,
    "model.heads": 8,
    "model.depth": 8,
    "model.dropout": 0,
    "model.attention_dropout": 0,
    "train.accumulate": 1,
    "train.clip_norm": 0,
    "train.precision": "float32",
}


def named_config(name):
    return importlib.import_module(f"projects.parallelformer.configs.{name}").get_config()


@pytest.mark.parametrize("name", RECIPES)
def test_updates_rates_and_settings(name):
    config = named_config(name)
    published = RECIPES[name]
    built = task.build(config).recipe
    assert (built.epochs, built.batches_per_epoch) == (published.epochs, published.updates_per_epoch)
    assert (config.augment.move, config.augment.flip, config.augment.rotate) == published.move_flip_rotate
    expected_keys = SHARED_KEYS | OWN_KEYS[name]
    assert {key: config[key] for key in expected_keys} == expected_keys

    warmup = published.warmup_epochs
    expected_rates = {
        warmup: published.peak_rate,
        (warmup + published.epochs) / 2: (published.peak_rate + published.final_rate) / 2,
        published.epochs: published.final_rate,
    }
    if warmup:
        expected_rates[warmup / 4] = published.peak_rate / 4
    clock = Clock(None, None, torch.tensor(list(expected_rates), dtype=torch.float64))
    rates = Optimization.from_config(config).schedule()(Optimization.from_config(config).options.lr, clock)
    assert rates.tolist() == pytest.approx(list(expected_rates.values()))


@pytest.mark.parametrize("name", RECIPES)
def test_which_tensors_train_and_decay(name):
    published = RECIPES[name]
    config = extended(named_config(name), model={"width": 8, "depth": 1, "head_width": 8})
    built = task.build(config)
    frozen_patterns = () if "encoder" in published.trained else ("encoder.*",)
    assert tuple(built.recipe.freeze) == frozen_patterns
    if published.weight_decay == 0:
        assert config.optim.weight_decay == 0
        return
    state = init_state(built)
    decay = state["opt"]["weight_decay"]
    assert float(decay["hyper"]["decay"]) == pytest.approx(published.weight_decay)
    trained = {name: x for name, x in state["params"].items() if name.partition(".")[0] in published.trained}
    assert set(decay["mask"]) == {name for name, x in trained.items() if x.ndim > 1}


@pytest.mark.parametrize(("name", "fraction"), [("ntu60_finetune", 1.0), ("ntu60_head_only", 0.5)])
def test_the_fraction_of_clips_that_is_rotated(name, fraction):
    clips = torch.ones(400, 1, 2, 25, 3)
    augmented = Preprocessing(named_config(name))(clips, rng.key(0, torch.arange(400)))
    is_rotated = augmented[:, 0, 0, 0, 2] != 1  # Neither moving nor flipping changes z.
    assert is_rotated.float().mean() == pytest.approx(fraction, abs=0.07 if fraction < 1 else 0)


def test_a_base_rate_scales_with_the_examples_in_an_update():
    config = configs.defaults(optim={"base_lr": 0.1}, train={"batch_size": 64, "accumulate": 2})
    assert Optimization.from_config(config).options.lr == 0.05


def small_classifier(**model_keys):
    config = extended(smoke_finetune.get_config(), model=model_keys)
    torch.manual_seed(0)
    return Classifier(config.model, (3, 25), 6, probe=False)


@pytest.mark.parametrize("mode", ["coupling", "parallel"])
@pytest.mark.parametrize("key", ["dropout", "attention_dropout"])
def test_dropout_keys_act_in_training_only(mode, key):
    clips = rng.normal(rng.key(0), (2, 2, 12, 25, 3))
    plain = small_classifier(mode=mode).encoder
    dropping = small_classifier(mode=mode, **{key: 0.5}).encoder
    assert not torch.allclose(dropping(clips), plain(clips), atol=1e-3)
    assert torch.equal(dropping.eval()(clips), plain.eval()(clips))


@pytest.mark.parametrize("mode", ["coupling", "parallel"])
def test_qk_scale_is_the_same_as_scaling_the_queries(mode):
    clips = rng.normal(rng.key(0), (2, 2, 12, 25, 3))
    scaled = small_classifier(mode=mode, qk_scale=2.0, qkv_bias=False).encoder
    plain = small_classifier(mode=mode, qkv_bias=False).encoder
    assert not torch.allclose(scaled(clips), plain(clips), atol=1e-2)
    width = 16
    default_scale = (width / 2) ** -0.5
    for block in plain.blocks:
        assert block.attn.qkv.bias is None
        block.attn.qkv.weight.data[:width] *= 2.0 / default_scale
    torch.testing.assert_close(scaled(clips), plain(clips), atol=1e-4, rtol=0)
