"""The published recipes train as upstream's do, and each of upstream's options does what it says."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from core import optim
from core.config import extended
from core.data import training_batches
from core.launch.config_files import load_config
from core.optim import Clock
from core.storage import read_weights
from core.train import inference_variables, init_state, make_train_step
from core.train.initial import trainable_names
from projects.simrec import configs, data, task
from projects.simrec.configs import smoke
from projects.simrec.main import PROJECT
from projects.simrec.model.backbones import Backbone

TABLE = "text.embedding.weight"
OBJECTS = 42_404  # In RefCOCO's training split.
EVERY_SCALE = (224, 608)
PUBLISHED = {
    "refcoco_simrec": {"batch": 32, "updates": 1325, "epochs": 25, "frozen": 8, "trained": 26_205_447},
    "refcoco_finetune": {"batch": 4, "updates": 10_601, "epochs": 25, "frozen": 8, "trained": 26_205_447},
    "merged_pretrain": {"batch": 32, "updates": 1325, "epochs": 15, "frozen": 0, "trained": 40_192_135},
    "refcoco_mcn": {"batch": 32, "updates": 1325, "epochs": 39, "frozen": 12, "trained": 29_048_597},
}


def upstreams_rate(name, update, per_epoch, epochs):
    warmup = 3 * per_epoch
    if name == "refcoco_mcn":
        drops = sum(update // per_epoch >= milestone for milestone in (30, 35, 37))
        return 1e-4 * (update / (warmup + 1) if update <= warmup else 0.2**drops)
    if update < warmup:
        return 1e-7 + (1e-4 - 1e-7) * update / warmup
    progress = (update - warmup) / (epochs * per_epoch - warmup)
    return 1e-6 + (1e-4 - 1e-6) * (1 + math.cos(math.pi * progress)) / 2


def unused_upstream(name):
    """The parameters that upstream counts and no output depends on."""
    mid_proj = 512 + 512 + 1024 * 512
    bot_proj = 512 + 512 + 768 * 512
    garan_mask = 512 * 9 + 1
    if name == "refcoco_mcn":
        return mid_proj + 2 * garan_mask + 3
    return mid_proj + bot_proj + garan_mask + 1


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_recipe(name):
    config = load_config(PROJECT, name)
    expected = PUBLISHED[name]
    is_mcn = name == "refcoco_mcn"
    # The recipe for fine-tuning takes its vectors from init.weights.
    config.text.vectors = "" if name == "refcoco_finetune" else "glove.txt"
    built = task.build(config, {"examples": OBJECTS})
    plan = built.recipe
    per_epoch = expected["updates"]
    assert (plan.batch_size, plan.accumulate, plan.batches_per_epoch) == (expected["batch"], 1, per_epoch)
    assert plan.total_batches == expected["epochs"] * per_epoch
    assert (plan.clip_norm, plan.precision, plan.sync_bn) == (0.15, "float32", is_mcn)
    assert (plan.average and plan.average.decay) == (None if is_mcn else 0.9997)
    assert config.train.ema_buffers and not config.model.frozen_statistics
    assert (config.data.holdout, config.data.image_size, config.data.mean) == (0, 416, ())
    assert config.augment.to_dict() == {
        "multi_scale": () if is_mcn else EVERY_SCALE,
        "scales": (),
        "flip": 0,
        "color_jitter": 0,
    }

    # Under a constant gradient Adam moves by its rate, and any decay would add to that.
    params = {"conv.weight": torch.ones(1, 1, dtype=torch.float64)}
    for update in (
        0,
        7,
        3 * per_epoch,
        3 * per_epoch + 1,
        plan.total_batches * 4 // 5,
        plan.total_batches - 1,
    ):
        state = built.optimizer.init(params)
        clock = plan.clock(update, update)
        moved, _ = optim.apply_gradients(built.optimizer, dict(params), state, params, clock)
        rate = upstreams_rate(name, update, per_epoch, expected["epochs"])
        assert float(1 - moved["conv.weight"]) == pytest.approx(rate, rel=1e-5)
    assert (config.optim.momentum, config.optim.beta2, config.optim.eps) == (0.9, 0.98, 1e-9)

    shapes = built.blueprint.shapes()["params"]
    trained = trainable_names(built)
    stages = tuple(f"backbone.stages.{stage}." for stage in range(expected["frozen"]))
    assert shapes.keys() - set(trained) == {TABLE, *(x for x in shapes if x.startswith(stages))}
    assert sum(shapes[x].numel() for x in trained) + unused_upstream(name) == expected["trained"]


@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        ("adamw", torch.optim.AdamW, {"betas": (0.7, 0.8), "eps": 0.05}),
        ("adam", torch.optim.Adam, {"betas": (0.7, 0.8), "eps": 0.05}),
        ("sgd", torch.optim.SGD, {"momentum": 0.7}),
    ],
)
def test_each_optimiser_follows_torchs(name, theirs, options):
    keys = {"name": name, "momentum": 0.7, "beta2": 0.8, "eps": 0.05, "lr": 0.1, "weight_decay": 0.3}
    config = configs.defaults(optim=keys | {"schedule": "step", "warmup_epochs": 0.0})
    ours = task.optimization(config, 10).optimizer()
    layer = torch.nn.Linear(3, 2, dtype=torch.float64)
    params = {f"layer.{key}": x.detach().clone() for key, x in layer.named_parameters()}
    groups = [{"params": [layer.weight], "weight_decay": 0.3}, {"params": [layer.bias], "weight_decay": 0}]
    reference = theirs(groups, lr=0.1, **options)
    state = ours.init(params)
    for step in range(4):
        for param in layer.parameters():
            param.grad = (3 * param.detach() + step).sin()
        grads = {f"layer.{key}": x.grad.clone() for key, x in layer.named_parameters()}
        params, state = optim.apply_gradients(ours, grads, state, params, Clock.at(step, 10))
        reference.step()
    torch.testing.assert_close(list(params.values()), list(layer.parameters()))


@pytest.mark.parametrize("covered", [True, False])
def test_the_average_covers_the_statistics_or_leaves_them_to_the_model(covered):
    built = task.build(
        extended(smoke.get_config(), train={"ema_buffers": covered}, optim={"warmup_lr": 1e-4})
    )
    before = init_state(built)
    after, _ = make_train_step(built)(before, built.example_batch(size=2))
    used = inference_variables(built, after)
    # The first update's decay is (0 + 1) / (0 + 10).
    for group, name, decay in (
        ("params", "head.box.bias", 0.1),
        ("buffers", "backbone.stages.0.bn.running_mean", 0.1 if covered else 0),
    ):
        expected = decay * before[group][name] + (1 - decay) * after[group][name]
        torch.testing.assert_close(used[group][name], expected, atol=1e-7, rtol=1e-6)
        assert (before[group][name] - after[group][name]).abs().max() > 1e-5


def test_pixels_are_normalised_by_the_given_mean_and_deviation():
    mean = (0.4, 0.5, 0.6)
    std = (0.2, 0.3, 0.5)
    plain = Backbone(smoke.get_config())
    given = Backbone(extended(smoke.get_config(), data={"mean": mean, "std": std}))
    given.load_state_dict(plain.state_dict())
    images = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    normalised = (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    torch.testing.assert_close(given.eval()(images), plain.eval()(normalised))
    assert not torch.allclose(given(images)[0], plain(images)[0])


def test_a_list_of_scales_replaces_the_range():
    source = data.load(extended(smoke.get_config(), augment={"scales": (32, 160)})).splits["train"]
    batches = training_batches(source, 2, seed=0, epoch=0, numbers=range(12), batches_per_epoch=16)
    assert {batch["image"].shape[2:] for batch in batches} == {(32, 32), (160, 160)}


@pytest.mark.parametrize(
    ("vectors", "freeze", "trains"),
    [("", None, True), ("glove.txt", None, False), ("", True, False), ("glove.txt", False, True)],
)
def test_the_embedding_is_frozen_apart_from_its_file(vectors, freeze, trains):
    built = task.build(extended(smoke.get_config(), text={"vectors": vectors, "freeze_embedding": freeze}))
    assert (TABLE in trainable_names(built)) == trains


def test_fine_tuning_keeps_the_first_runs_vectors_and_pixel_statistics(cli, tmp_path):
    short = ("--config=smoke", "--config.train.steps=2", "--config.optim.lr=0.01", "--config.eval.every=0")
    frozen = "--config.text.freeze_embedding=true"
    statistics = ("--config.data.mean=0.4,0.5,0.6", "--config.data.std=0.2,0.3,0.5")
    assert "keeps random word vectors" in cli(PROJECT, *short, frozen, *statistics, "--workdir=first").err
    assert (
        "word vectors"
        not in cli(PROJECT, *short, frozen, "--config.init.weights=first", "--workdir=kept").err
    )
    assert "will train here" in cli(PROJECT, *short, "--config.init.weights=first", "--workdir=thawed").err
    first, kept, thawed = (load_file(f"{run}/last.safetensors")[TABLE] for run in ("first", "kept", "thawed"))
    assert torch.equal(first, kept) and not torch.equal(first, thawed)
    assert read_weights("kept").config["data"]["std"] == [0.2, 0.3, 0.5]


def test_each_evaluation_can_keep_its_sample_pictures(cli, tmp_path):
    flags = (
        "--config=smoke",
        "--config.train.epochs=2",
        "--config.eval.every_steps=3",
        "--config.optim.lr=0.01",
    )
    cli(PROJECT, *flags, "--config.eval.keep_outputs", "--workdir=run")
    pictures = sorted(tmp_path.glob("run/outputs/*/val_samples.png"))
    assert [int(path.parent.name.removeprefix("step-")) for path in pictures] == [3, 4, 6, 8]
    assert not np.array_equal(Image.open(pictures[0]), Image.open(pictures[-1]))
