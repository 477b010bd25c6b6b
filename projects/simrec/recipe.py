"""The schedule and the optimiser."""

from typing import Any

from ml_collections import ConfigDict

from core import optim
from core.optim import schedules


def rate_schedule(config: ConfigDict, batches_per_epoch: float) -> optim.Schedule:
    """A linear warm-up, then a cosine to optim.min_lr or drops at the milestones."""
    options = config.optim
    warmup, total = options.warmup_epochs * batches_per_epoch, config.train.epochs * batches_per_epoch
    if options.schedule != "step":
        decay = schedules.cosine(total, "batch", start=warmup, floor=min(options.min_lr, options.lr))
        return schedules.compose(decay, schedules.warmup(warmup, "batch", min(options.warmup_lr, options.lr)))
    drops = schedules.step_decay(options.milestones, options.factor, "whole_epoch")
    return schedules.compose(drops, schedules.warmup(warmup and warmup + 1, "batch"))


def optimizer(config: ConfigDict, batches_per_epoch: float) -> optim.Transform:
    """AdamW, Adam or SGD, with any decay on convolution and linear weights only."""
    options, schedule = config.optim, rate_schedule(config, batches_per_epoch)
    decay: dict[str, Any] = {"weight_decay": options.weight_decay, "decayed": optim.kernels}
    if options.name == "sgd":
        return optim.sgd(options.lr, schedule, momentum=options.betas[0], **decay)
    adam = optim.adamw if options.name == "adamw" else optim.adam
    return adam(options.lr, schedule, betas=tuple(options.betas), eps=options.eps, **decay)
