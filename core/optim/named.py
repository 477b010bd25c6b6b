"""Builds the optimiser and the learning-rate schedule that a config names.

>>> schedule = named_schedule("cosine", 10, "epoch", start=2, warmup=Warmup(2, "epoch"))
>>> optimizer = named_optimizer("adamw", 1e-3, schedule, weight_decay=0.05)
"""

from collections.abc import Sequence
from typing import NamedTuple

from core.errors import InvalidArgument
from core.optim import schedules
from core.optim.optimizers import adam, adamw, sgd
from core.optim.rules import Multipliers, Rule, everything
from core.optim.schedules import Schedule, Unit
from core.optim.transforms import Transform, chain, scale_by_name


class Warmup(NamedTuple):
    """A linear warm-up of the learning rate.

    Attributes:
        length: How long it lasts, in `unit`; 0 is no warm-up.
        initial: The learning rate that it starts from.
    """

    length: float
    unit: Unit
    initial: float = 0.0


def named_schedule(
    name: str,
    end: float,
    unit: Unit,
    *,
    warmup: Warmup | None = None,
    start: float = 0,
    floor: float = 0,
    floor_ratio: float = 0,
    milestones: Sequence[float] = (),
    every: float = 0,
    factor: float = 0.1,
    milestone_unit: Unit = "whole_epoch",
) -> Schedule:
    """A learning-rate schedule by name. The arguments that only another schedule reads are ignored.

    Args:
        name: "cosine" or "cos"; "step"; "constant"; or "plateau", which is constant too, since
            `core.train.Plateau` lowers the rate between epochs.
        end, start: When the cosine ends and begins, in `unit`. To begin after the warm-up, give its length
            as `start`.
        warmup: Rises linearly to the value of the named schedule.
        floor, floor_ratio: The cosine ends at floor + floor_ratio · the base rate.
        milestones: When "step" multiplies the rate by `factor`, in `milestone_unit`.
        every: If positive, "step" does so at this interval, in place of `milestones`.
    """
    if name in ("cos", "cosine"):
        decay = schedules.cosine(end, unit, start=start, floor=floor, floor_ratio=floor_ratio)
    elif name == "step" and every > 0:
        decay = schedules.staircase(every, factor, milestone_unit)
    elif name == "step":
        decay = schedules.step_decay(milestones, factor, milestone_unit)
    elif name in ("constant", "plateau"):
        decay = schedules.constant
    else:
        raise InvalidArgument(f"A schedule is cosine (or cos), step, constant or plateau, not {name!r}.")
    if warmup is None:
        return decay
    return schedules.compose(decay, schedules.warmup(warmup.length, warmup.unit, warmup.initial))


def named_optimizer(
    name: str,
    lr: float,
    schedule: Schedule = schedules.constant,
    *,
    momentum: float = 0.9,
    momentum_schedule: Schedule = schedules.constant,
    nesterov: bool = False,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decayed: Rule = everything,
    multipliers: Multipliers | None = None,
) -> Transform:
    """An optimiser by name. The arguments that only another optimiser reads are ignored.

    Args:
        name: "sgd", "adam" or "adamw".
        lr, schedule: The base learning rate, and its schedule.
        momentum, momentum_schedule, nesterov: For SGD.
        betas, eps: For Adam and AdamW.
        weight_decay: An L2 penalty for SGD and Adam, and decoupled decay for AdamW.
        decayed: Picks the parameters that weight decay applies to.
        multipliers: Per-parameter factors on the learning rate, such as `layer_decay` gives.
    """
    if name == "sgd":
        optimizer = sgd(
            lr,
            schedule,
            momentum=momentum,
            momentum_schedule=momentum_schedule,
            nesterov=nesterov,
            weight_decay=weight_decay,
            decayed=decayed,
        )
    elif name in ("adam", "adamw"):
        build = adam if name == "adam" else adamw
        beta1, beta2 = betas
        optimizer = build(
            lr, schedule, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay, decayed=decayed
        )
    else:
        raise InvalidArgument(f"An optimiser is sgd, adam or adamw, not {name!r}.")
    if multipliers is None:
        return optimizer
    return chain(optimizer, scale_by_name(multipliers))
