"""Builds the learning-rate schedule, the optimiser and the rest of the training recipe from a config."""

import dataclasses

from ml_collections import ConfigDict

from core import optim
from core.backbones import block_patterns
from core.config import Optimization
from core.optim import schedules
from core.task import Average, Recipe
from core.tree import Params
from projects.simrec.pretrained import Networks


def optimization(config: ConfigDict, batches_per_epoch: float) -> Optimization:
    """The `optim` section. Upstream's step schedule rises from zero over W batches, as n / (W + 1)."""
    warmup = config.optim.warmup_epochs * batches_per_epoch
    if config.optim.schedule != "step" or not warmup:
        return Optimization.from_config(config, batches_per_epoch)
    return Optimization.from_config(
        config, warmup_epochs=0.0, warmup_steps=warmup + 1, warmup_unit="batch", warmup_lr=0.0
    )


def _without_running_statistics(tensors: Params) -> list[str]:
    return [name for name in tensors if not name.endswith((".running_mean", ".running_var"))]


def training_recipe(config: ConfigDict, examples: int, networks: Networks) -> Recipe:
    """The section `train`. As upstream does, it drops an epoch's last, short batch and ramps the EMA up."""
    ema = None
    if config.train.ema_decay:
        averaged = optim.everything if config.train.ema_buffers else _without_running_statistics
        ema = Average(config.train.ema_decay, schedules.ratio_ramp, averaged)
    recipe = Recipe.from_config(config, examples, drop_last=True, average=ema)
    if recipe.recompute is not True or not networks.by_prefix():
        return recipe

    # A pretrained network's layers are no `core.nn.Block`s, so all that recompute are named by patterns.
    layers: list[str] = []
    for prefix, description in networks.by_prefix().items():
        layers += block_patterns(description, prefix)
    return dataclasses.replace(recipe, recompute=(*layers, "fusions.*", "neck", "*_garan"))
