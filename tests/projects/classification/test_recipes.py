"""The published recipes train as upstream's do. The expected values are worked out from its settings."""

import itertools
from typing import NamedTuple

import pytest
import torch

from core import optim
from core.launch.config_files import load_config
from core.optim import Clock
from core.train import init_state
from core.train.initial import trainable_names
from projects.classification.data import default_spec
from projects.classification.data.preprocessing import Preprocessing
from projects.classification.main import PROJECT
from projects.classification.task import optimization


class Published(NamedTuple):
    updates_per_epoch: int
    epochs: int
    milestones: tuple[int, int]
    size: int
    padded: int
    flip: float


# Upstream keeps the last batch: ⌈60,000 / 256⌉, ⌈73,257 / 128⌉, ⌈50,000 / 128⌉ and ⌈1,281,167 / 256⌉.
# It mirrors digits too, which the manual lists as a difference.
SVHN = Published(573, 180, (90, 135), 32, 40, 0.0)
CIFAR = Published(391, 180, (90, 135), 32, 40, 0.5)
IMAGENET = Published(5005, 90, (30, 59), 224, 280, 0.5)
RECIPES = {
    "mnist_mlp": Published(235, 30, (10, 20), 28, 35, 0.0),
    "mnist_resnet20": Published(235, 30, (10, 20), 32, 40, 0.0),
    "svhn_resnet32": SVHN,
    "svhn_resnet44": SVHN,
    "cifar10_resnet20": CIFAR,
    "cifar10_resnet56": CIFAR,
    "cifar10_vgg16": CIFAR,
    "cifar100_resnet110": CIFAR,
    "cifar100_vgg19": CIFAR,
    "imagenet_resnet50": IMAGENET,
    "imagenet_mobilenetv2": IMAGENET,
    "imagenet_vit_small": IMAGENET,
}


def test_every_published_recipe_is_pinned():
    ours = {"demo", "digits_mlp", "fashion_mnist", "folder", "probe", "smoke"}
    assert set(PROJECT.config_names()) - ours == set(RECIPES)


@pytest.mark.parametrize("name", RECIPES)
def test_updates_and_rates(name):
    config = load_config(PROJECT, name)
    expected = RECIPES[name]
    recipe = PROJECT.build(config, None).recipe
    per_epoch = expected.updates_per_epoch
    assert name.replace("vit_", "vit-") == f"{config.data.dataset}_{config.model.name}"
    assert (config.data.holdout, config.data.limit, config.data.folds) == (0, 0, 0)
    assert list(itertools.islice(recipe.update_sizes(0), per_epoch)) == [1] * per_epoch
    assert recipe.total_batches == expected.epochs * per_epoch

    first, second = (epoch * per_epoch for epoch in expected.milestones)
    batches = torch.tensor([0, 500, 1000, first - 1, first, second - 1, second, recipe.total_batches - 1])
    rates = optimization(config).schedule()(torch.tensor(config.optim.lr), Clock.at(batches, per_epoch))
    assert rates.tolist() == pytest.approx([0, 0.05, 0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert (recipe.average.decay, config.train.ema_ramp, recipe.clip_norm) == (0.9999, 2000, 0)
    assert not recipe.sync_bn


@pytest.mark.parametrize("name", RECIPES)
def test_decay_and_trained_tensors(name):
    config = load_config(PROJECT, name)
    task = PROJECT.build(config, None)
    options = config.optim
    params = task.blueprint.shapes()["params"]
    assert set(trainable_names(task)) == set(params)
    assert (options.name, options.momentum, options.warmup_momentum) == ("sgd", 0.9, 0.8)
    assert (optimization(config).options.weight_decay, options.layer_decay) == (1e-4, 1)
    with torch.device("meta"):
        layers = task.model().named_modules()
    kernels = {f"{path}.weight" for path, x in layers if isinstance(x, torch.nn.Conv2d | torch.nn.Linear)}
    assert set(optim.kernels(params)) == kernels


def test_the_optimiser_decays_only_those_kernels():
    config = load_config(PROJECT, "mnist_resnet20")
    task = PROJECT.build(config, None)
    params = {name: torch.ones_like(x) for name, x in init_state(task)["params"].items()}
    zeros = {name: torch.zeros_like(x) for name, x in params.items()}
    updates, _ = task.optimizer.update(zeros, task.optimizer.init(params), params, Clock.at(1000, 235))
    for name, update in updates.items():
        is_kernel = name.endswith("conv.weight") or name == "logits.weight"
        # Nesterov's first step is the rate times (1 + momentum) times the gradient, here the decay alone.
        assert float(update.abs().max()) == pytest.approx(0.1 * 1.9 * 1e-4 if is_kernel else 0)


@pytest.mark.parametrize("name", RECIPES)
def test_augmentation(name):
    config = load_config(PROJECT, name)
    expected = RECIPES[name]
    pipeline = Preprocessing(config, default_spec(config))
    options = pipeline.options
    assert (pipeline.size, pipeline.padded, options.flip) == (expected.size, expected.padded, expected.flip)
    assert (options.crop, options.crop_style, options.min_area) == (0.5, "pad", 0.08)
    assert pipeline.eval_size == (256 if expected is IMAGENET else expected.size)
    assert pipeline.view is None and not pipeline.eval_flip
    statistics = ((0.5,), (0.5,)) if "mnist" in name else ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert (pipeline.mean, pipeline.std) == statistics
    additions = "augment.erase augment.rand_ops augment.mixup augment.cutmix train.label_smoothing".split()
    additions += ["model.dropout", "model.attention_dropout", "model.drop_path"]
    assert not any(config[key] for key in additions) and config.train.balance == "none"
