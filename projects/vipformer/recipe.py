"""Builds the optimiser, the learning-rate schedule, and the other fields that all three stages share."""

from collections.abc import Callable
from typing import TypedDict

from ml_collections import ConfigDict
from torch import Tensor

from core import optim
from core.optim import schedules
from core.state import State
from core.task import EpochEnd, Recipe
from core.train import Plateau
from core.tree import Tree

_UPSTREAM_WEIGHT_DECAY = {"sgd": 0.0, "adam": 1e-6, "adamw": 0.01}
_STAGE_TENSORS = ("image.*", "point.projection.*", "classifier.*", "parts.*")
"""What only one stage has. Weights from another stage may lack these, or have them to spare."""


class SharedFields(TypedDict):
    """The arguments of `Task` that do not depend on the stage."""

    optimizer: optim.Transform
    recipe: Recipe
    fresh: tuple[str, ...]
    spare: tuple[str, ...]
    extras: Callable[[Tensor], Tree] | None
    after_epoch: Callable[[State, EpochEnd], State] | None


def rate_schedule(config: ConfigDict) -> optim.Schedule:
    """The schedule that `optim.schedule` names. "plateau" is constant here, since a hook lowers the rate."""
    options = config.optim
    if options.schedule == "coswarm":
        cycle = options.cycle_epochs or config.train.epochs
        return schedules.warm_restarts(
            cycle, options.warmup_epochs, "epoch", floor=options.min_lr, factor=options.cycle_factor
        )
    return optim.named_schedule(
        options.schedule, config.train.epochs, "whole_epoch", every=options.step_epochs, factor=options.factor
    )


def optimizer(config: ConfigDict) -> optim.Transform:
    """SGD with momentum, Adam or AdamW. As upstream, it decays every parameter."""
    options = config.optim
    weight_decay = options.weight_decay
    if weight_decay < 0:
        weight_decay = _UPSTREAM_WEIGHT_DECAY[options.name]
    return optim.named_optimizer(
        options.name, options.lr, rate_schedule(config), momentum=options.momentum, weight_decay=weight_decay
    )


def shared_fields(config: ConfigDict, examples: int) -> SharedFields:
    """The fields for a training set of so many examples."""
    fields = SharedFields(
        optimizer=optimizer(config),
        recipe=Recipe.from_config(config, examples),
        fresh=_STAGE_TENSORS,
        spare=(),
        extras=None,
        after_epoch=None,
    )
    if config.model.cross_layers == 1:
        # Upstream's files store a second cross layer, whether or not their model used it.
        fields["spare"] = ("*.trunk.later_cross.*",)
    if config.optim.schedule == "plateau":
        plateau = Plateau(config.optim.factor, config.optim.patience)
        fields["extras"] = plateau.extras
        fields["after_epoch"] = plateau.after_epoch
    return fields
