"""The schedule and the optimiser."""

from typing import Any

from ml_collections import ConfigDict

from core import optim
from core.optim import schedules
from core.train import Plateau


def spare_tensors(config: ConfigDict) -> tuple[str, ...]:
    """Upstream stores a second cross layer, whether or not a model uses it."""
    return ("*.trunk.later_cross.*",) if config.model.cross_layers == 1 else ()


def rate_schedule(config: ConfigDict) -> optim.Schedule:
    """The named schedule. That of "plateau" is constant, since a hook lowers the rate."""
    options = config.optim
    return {
        "coswarm": schedules.warm_restarts(
            options.cycle_epochs or config.train.epochs,
            options.warmup_epochs,
            "epoch",
            floor=options.min_lr,
            factor=options.cycle_factor,
        ),
        **dict.fromkeys(("cos", "cosine"), schedules.cosine(config.train.epochs, "whole_epoch")),
        "step": schedules.staircase(options.step_epochs, options.factor, "whole_epoch"),
        "plateau": schedules.constant,
    }[options.schedule]


def plateau_fields(config: ConfigDict) -> dict[str, Any]:
    """The fields of a `Task` that the schedule "plateau" needs."""
    if config.optim.schedule != "plateau":
        return {}
    plateau = Plateau(config.optim.factor, config.optim.patience)
    return {"extras": plateau.extras, "after_epoch": plateau.after_epoch}


def optimizer(config: ConfigDict) -> optim.Transform:
    """SGD with momentum, Adam or AdamW, with decay on every parameter."""
    name, given = config.optim.name, config.optim.weight_decay
    decay = {"sgd": 0.0, "adam": 1e-6, "adamw": 0.01}[name] if given < 0 else given
    if name == "sgd":
        return optim.sgd(
            config.optim.lr, rate_schedule(config), momentum=config.optim.momentum, weight_decay=decay
        )
    adam = optim.adam if name == "adam" else optim.adamw
    return adam(config.optim.lr, rate_schedule(config), weight_decay=decay)
