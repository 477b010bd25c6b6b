"""Upstream's optimisation recipe, in which the learning rate, momentum and accumulation warm up together.

These builders turn the config's `optim` and `train` keys into an optimiser and a `Recipe`.
"""

import dataclasses
import functools
from collections.abc import Callable

from ml_collections import ConfigDict

from core import optim
from core.backbones import Description, block_patterns, layer_groups
from core.config import Optimization
from core.optim import schedules
from core.task import Average, Recipe
from core.tree import Params

# The shares of training after which upstream divides the learning rate by 10.
_LATE_MILESTONES = (0.5, 0.75)
_EARLY_MILESTONES = (0.33, 0.66)
_SETS_WITH_LATE_MILESTONES = ("svhn", "cifar10", "cifar100")


def optimization(config: ConfigDict) -> Optimization:
    """The `optim` section, with upstream's milestones. With a nominal batch size, batches warm up."""
    options = config.optim
    return Optimization.from_config(
        config,
        weight_decay=weight_decay(config),
        milestones=options.milestones or _default_milestones(config.data.dataset, config.train.epochs),
        warmup_unit="batch" if config.train.nominal_batch_size else options.warmup_unit,
    )


def optimizer(config: ConfigDict, backbone: Description | None = None) -> optim.Transform:
    """Layer decay goes by a backbone's blocks, or by the stages of this project's models."""
    layers = functools.partial(layer_groups, backbone, "backbone") if backbone else _own_layer_groups
    return optimization(config).optimizer(functools.partial(optim.layer_decay, layers))


def weight_decay(config: ConfigDict) -> float:
    """The weight decay, scaled by the examples in an update over the nominal batch size."""
    nominal = config.train.nominal_batch_size
    if not nominal:
        return config.optim.weight_decay
    update_size = config.train.batch_size * max(1, round(nominal / config.train.batch_size))
    return config.optim.weight_decay * (update_size / nominal)


def accumulation(config: ConfigDict) -> Callable[[int], int]:
    """Gradient accumulation: the number of batches so far → the number of batches in the next update.

    With a nominal batch size, that rises from 1 to nominal / actual batch size over the warm-up.
    """
    constant = config.train.accumulate
    warmup_batches = config.optim.warmup_steps
    ratio = config.train.nominal_batch_size / config.train.batch_size

    def batches_in_update(batches_so_far: int) -> int:
        if not ratio:
            return constant
        progress = min(1, batches_so_far / warmup_batches) if warmup_batches else 1
        return max(1, round(1 + progress * (ratio - 1)))

    return batches_in_update


def recipe(config: ConfigDict, examples: int, backbone: Description | None = None) -> Recipe:
    """The shared settings, with `accumulation` and an EMA whose decay ramps up."""
    ema = None
    if config.train.ema_decay:
        ema = Average(config.train.ema_decay, schedules.saturating(config.train.ema_ramp))
    shared = Recipe.from_config(config, examples, accumulate=accumulation(config), average=ema)
    if backbone and shared.recompute is True:  # A library's model has no `core.nn.Block`s to go by.
        return dataclasses.replace(shared, recompute=block_patterns(backbone, "backbone"))
    return shared


def _default_milestones(dataset: str, epochs: int) -> list[int]:
    shares = _LATE_MILESTONES if dataset in _SETS_WITH_LATE_MILESTONES else _EARLY_MILESTONES
    # In a very short run one would round to 0, and so apply from the start.
    return [max(1, round(share * epochs)) for share in shares]


def _own_layer_groups(params: Params) -> list[list[str]]:
    """For layer decay in this project's models: the stem with the ViT's tokens, then each of `layers`."""
    stem = [name for name in params if name.startswith(("stem.", "cls_token", "pos_embed"))]
    stages = dict.fromkeys(name.split(".")[1] for name in params if name.startswith("layers."))
    return [stem] + [[f"layers.{stage}.*"] for stage in stages]
