"""The schedule and the optimiser."""

from ml_collections import ConfigDict

from core import optim
from core.optim import schedules


def rate_schedule(config: ConfigDict) -> optim.Schedule:
    """Tenfold drops at the milestones, or a cosine, behind an optional warm-up."""
    options = config.optim
    if options.schedule != "step":
        decay = schedules.cosine(config.train.epochs, "epoch")
    else:
        decay = schedules.step_decay(options.milestones, 0.1, options.milestone_unit)
    return schedules.compose(decay, schedules.warmup(options.warmup_steps, "step"))


def optimizer(config: ConfigDict) -> optim.Transform:
    """SGD with momentum, and decay on every parameter."""
    options = config.optim
    return optim.sgd(
        options.lr, rate_schedule(config), momentum=options.momentum, weight_decay=options.weight_decay
    )
