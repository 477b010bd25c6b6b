"""Builds the optimiser, the learning-rate schedule, and the other fields that all three stages share."""

from collections.abc import Callable
from typing import TypedDict

from ml_collections import ConfigDict
from torch import Tensor

from core import optim
from core.config import Optimization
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


def optimization(config: ConfigDict) -> Optimization:
    """The `optim` section. As upstream, only coswarm has a warm-up and a floor."""
    changes = {} if config.optim.schedule == "coswarm" else {"warmup_epochs": 0.0, "min_lr": 0.0}
    if config.optim.weight_decay < 0:
        changes["weight_decay"] = _UPSTREAM_WEIGHT_DECAY[config.optim.name]
    return Optimization.from_config(config, **changes)


def shared_fields(config: ConfigDict, examples: int) -> SharedFields:
    """The fields for a training set of so many examples."""
    fields = SharedFields(
        optimizer=optimization(config).optimizer(),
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
