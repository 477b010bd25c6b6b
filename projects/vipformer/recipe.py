"""The schedule and the optimiser."""

from ml_collections import ConfigDict

from core import optim
from core.optim import schedules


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
        "cos": schedules.cosine(config.train.epochs, "whole_epoch"),
        "step": schedules.staircase(options.step_epochs, options.factor, "whole_epoch"),
        "plateau": schedules.constant,
    }[options.schedule]


def optimizer(config: ConfigDict) -> optim.Transform:
    """SGD with momentum 0.9, Adam or AdamW, with decay on every parameter."""
    name, given = config.optim.name, config.optim.weight_decay
    decay = {"sgd": 0.0, "adam": 1e-6, "adamw": 0.01}[name] if given < 0 else given
    if name == "sgd":
        return optim.sgd(config.optim.lr, rate_schedule(config), momentum=0.9, weight_decay=decay)
    adam = optim.adam if name == "adam" else optim.adamw
    return adam(config.optim.lr, rate_schedule(config), weight_decay=decay)
