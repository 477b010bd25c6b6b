"""Builds the learning-rate schedule, the optimiser and the rest of the training recipe from a config."""

import dataclasses

from ml_collections import ConfigDict

from core import optim
from core.backbones import block_patterns
from core.optim import schedules
from core.task import EMA, Recipe
from core.tree import Params
from projects.simrec.pretrained import Networks


def rate_schedule(config: ConfigDict, batches_per_epoch: float) -> optim.Schedule:
    """A linear warm-up, then a cosine down to `optim.min_lr`, or drops at `optim.milestones`."""
    options = config.optim
    warmup_batches = options.warmup_epochs * batches_per_epoch
    if options.schedule != "step":
        warmup = optim.Warmup(warmup_batches, "batch", initial=min(options.warmup_lr, options.lr))
    elif warmup_batches:
        # Upstream's step schedule rises from zero, as n / (W + 1).
        warmup = optim.Warmup(warmup_batches + 1, "batch")
    else:
        warmup = optim.Warmup(0, "batch")
    return optim.named_schedule(
        options.schedule,
        config.train.epochs * batches_per_epoch,
        "batch",
        warmup=warmup,
        start=warmup_batches,
        floor=min(options.min_lr, options.lr),
        milestones=options.milestones,
        factor=options.factor,
    )


def optimizer(config: ConfigDict, batches_per_epoch: float) -> optim.Transform:
    """AdamW, Adam or SGD. Weight decay spares biases and norm scales."""
    options = config.optim
    return optim.named_optimizer(
        options.name,
        options.lr,
        rate_schedule(config, batches_per_epoch),
        momentum=options.betas[0],
        betas=options.betas,
        eps=options.eps,
        weight_decay=options.weight_decay,
        decayed=optim.kernels,
    )


def _without_running_statistics(tensors: Params) -> list[str]:
    return [name for name in tensors if not name.endswith((".running_mean", ".running_var"))]


def training_recipe(config: ConfigDict, examples: int, networks: Networks) -> Recipe:
    """The section `train`. As upstream does, it drops an epoch's last, short batch and ramps the EMA up."""
    ema = None
    if config.train.ema_decay:
        averaged = optim.everything if config.train.ema_buffers else _without_running_statistics
        ema = EMA(config.train.ema_decay, schedules.ratio_ramp, averaged)
    recipe = Recipe.from_config(config, examples, drop_last=True, average=ema)
    if recipe.recompute is not True or not networks.by_prefix():
        return recipe

    # A pretrained network's layers are no `core.nn.Block`s, so all that recompute are named by patterns.
    layers: list[str] = []
    for prefix, description in networks.by_prefix().items():
        layers += block_patterns(description, prefix)
    return dataclasses.replace(recipe, recompute=(*layers, "fusions.*", "neck", "*_garan"))
