"""The schedule and the optimiser."""

from ml_collections import ConfigDict

from core import optim
from core.optim import schedules


def rate_schedule(config: ConfigDict, batches_per_epoch: float) -> optim.Schedule:
    """A linear warm-up, then a cosine to optim.min_lr or drops at the milestones."""
    options = config.optim
    warmup, total = options.warmup_epochs * batches_per_epoch, config.train.epochs * batches_per_epoch
    if options.schedule == "cosine":
        decay = schedules.cosine(total, "batch", start=warmup, floor=min(options.min_lr, options.lr))
        return schedules.compose(decay, schedules.warmup(warmup, "batch", min(options.warmup_lr, options.lr)))
    drops = schedules.step_decay(options.milestones, options.factor, "whole_epoch")
    return schedules.compose(drops, schedules.warmup(warmup and warmup + 1, "batch"))


def optimizer(config: ConfigDict, batches_per_epoch: float) -> optim.Transform:
    """AdamW with upstream's β and ε, and any decay on convolution and linear weights only."""
    rate, decay = (config.optim.lr, rate_schedule(config, batches_per_epoch)), config.optim.weight_decay
    return optim.adamw(*rate, betas=(0.9, 0.98), eps=1e-9, weight_decay=decay, decayed=optim.kernels)
