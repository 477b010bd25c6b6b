"""Upstream's optimisation recipe: rate, momentum and accumulation warm up together, counted in batches."""

import dataclasses
from collections.abc import Callable

from ml_collections import ConfigDict
from torch import Tensor

from core import optim
from core.backbones import Description, block_patterns, layer_groups
from core.optim import Schedule, schedules
from core.task import Average, Recipe


def rate_schedule(config: ConfigDict) -> Schedule:
    """The warm-up's share of a rate that falls in steps or along a cosine."""
    options, epochs = config.optim, config.train.epochs
    if options.schedule == "step":
        shares = (0.5, 0.75) if config.data.dataset in ("svhn", "cifar10", "cifar100") else (0.33, 0.66)
        # A very short run's default milestone would round to 0, and so apply from the start.
        milestones = options.milestones or [max(1, round(share * epochs)) for share in shares]
        decay = schedules.step_decay(milestones, 0.1, "whole_epoch")
    else:
        unit: schedules.Unit = "epoch" if options.schedule == "smooth_cosine" else "whole_epoch"
        decay = schedules.cosine(epochs, unit, floor_ratio=options.final_lr_ratio)
    return schedules.compose(decay, schedules.warmup(options.warmup_steps, "batch"))


def accumulation(config: ConfigDict) -> Callable[[int], int]:
    """Batches in an update, by batch count: from 1 up to nominal / actual batch size over the warm-up."""
    fixed, warmup = config.train.accumulate, config.optim.warmup_steps
    ratio = config.train.nominal_batch_size / config.train.batch_size

    def ramp(batch: int) -> int:
        progress = min(1, batch / warmup) if warmup else 1
        return max(1, round(1 + progress * (ratio - 1))) if ratio else fixed

    return ramp


def weight_decay(config: ConfigDict) -> float:
    """The decay, rescaled by how far an update's examples are from the nominal batch."""
    nominal, size = config.train.nominal_batch_size, config.train.batch_size
    return config.optim.weight_decay * (size * max(1, round(nominal / size)) / nominal if nominal else 1)


def _layer_multipliers(
    decay: float, backbone: Description | None
) -> Callable[[dict[str, Tensor]], dict[str, float]]:
    """The stem with the ViT's tokens is the lowest layer, and each entry of `layers` is one more."""

    def multipliers(params: dict[str, Tensor]) -> dict[str, float]:
        if backbone:
            return optim.layer_decay(layer_groups(backbone, "backbone", params), decay)(params)
        stem = [name for name in params if name.startswith(("stem.", "cls_token", "pos_embed"))]
        stages = dict.fromkeys(name.split(".")[1] for name in params if name.startswith("layers."))
        return optim.layer_decay([stem, *([f"layers.{stage}.*"] for stage in stages)], decay)(params)

    return multipliers


def optimizer(config: ConfigDict, backbone: Description | None = None) -> optim.Transform:
    """Nesterov SGD, Adam or AdamW, with decay on convolution and linear weights only."""
    options, rate, decay = config.optim, rate_schedule(config), weight_decay(config)
    if options.name == "sgd":
        chosen = optim.sgd(
            options.lr,
            rate,
            momentum=options.momentum,
            momentum_schedule=schedules.warmup(options.warmup_steps, "batch", options.warmup_momentum),
            nesterov=True,
            weight_decay=decay,
            decayed=optim.kernels,
        )
    else:
        adam = optim.adamw if options.name == "adamw" else optim.adam
        chosen = adam(
            options.lr, rate, betas=(options.momentum, 0.999), weight_decay=decay, decayed=optim.kernels
        )
    if options.layer_decay == 1:
        return chosen
    return optim.chain(chosen, optim.scale_by_name(_layer_multipliers(options.layer_decay, backbone)))


def recipe(config: ConfigDict, examples: int, backbone: Description | None = None) -> Recipe:
    """The shared settings, with ramped accumulation and a ramped average."""
    train = config.train
    average = Average(train.ema_decay, schedules.saturating(train.ema_ramp)) if train.ema_decay else None
    plan = Recipe.from_config(config, examples, accumulate=accumulation(config), average=average)
    if backbone and plan.recompute is True:
        return dataclasses.replace(plan, recompute=block_patterns(backbone, "backbone"))
    return plan
