"""Schedules: functions from a hyperparameter's base value and the clock to its current value.

In the equations, t is the clock in the schedule's `unit`: "step" counts updates, "batch" micro-batches,
"epoch" epochs with their fraction, and "whole_epoch" finished epochs. So are lengths and milestones.

>>> rate = compose(step_decay([2], 0.1, "whole_epoch"), warmup(10, "step"))
>>> [round(float(rate(torch.tensor(0.5), Clock.at(step, 10))), 3) for step in (0, 5, 10, 20)]
[0.0, 0.25, 0.5, 0.05]
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

__all__ = [
    "compose",
    "constant",
    "cosine",
    "ratio_ramp",
    "saturating",
    "staircase",
    "step_decay",
    "warm_restarts",
    "warmup",
]

Unit: TypeAlias = Literal["step", "batch", "epoch", "whole_epoch"]


class Clock(NamedTuple):
    """How far training has come, as 0-based float64 scalars.

    Attributes:
        step: Optimiser steps before this one.
        batch: Micro-batches before this one. An accumulated update reads the clock at its last.
        epoch: `batch` in epochs, with the fraction.
    """

    step: Tensor
    batch: Tensor
    epoch: Tensor

    @property
    def whole_epoch(self) -> Tensor:
        """Finished epochs."""
        return self.epoch.floor()

    def to(self, device: torch.device) -> "Clock":
        """The clock on a device, in one copy that does not wait for it."""
        if self.step.device == device:
            return self
        step, batch, epoch = torch.stack(tuple(self)).to(device, non_blocking=True).unbind()
        return Clock(step, batch, epoch)

    @staticmethod
    def at(step: int | Tensor, batches_per_epoch: int, batch: int | Tensor | None = None) -> "Clock":
        """The clock at a step. `batch` defaults to `step`, as without accumulation."""
        batch = step if batch is None else batch
        return Clock(_as_double(step), _as_double(batch), quotient(batch, batches_per_epoch))


def _as_double(value: float | Tensor) -> Tensor:
    return value.double() if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=torch.float64)


def quotient(count: int | Tensor, size: int) -> Tensor:
    """count / size in float64. A GPU divides by multiplying, and could land just short of a whole number."""
    exact = count.double() if isinstance(count, Tensor) else count
    return _as_double(exact // size + exact % size / size)


Schedule: TypeAlias = Callable[[Tensor, Clock], Tensor]
"""(base value, clock) → the value now, as float64 scalars."""


def check_schedule(schedule: Schedule) -> None:
    """Refuses a function that is not called as a schedule is, such as one for torch's `LambdaLR`."""
    try:
        inspect.signature(schedule).bind("value", "clock")
    except TypeError:
        raise TypeError(
            "A schedule is a function of the base value and the clock, which gives the value now, such as "
            "`lambda value, clock: value * 0.9**clock.epoch` or `optim.schedules.cosine(10, 'epoch')`."
        ) from None


def _time(clock: Clock, unit: Unit) -> Tensor:
    # torch.compile cannot read a named tuple's property in torch 2.9.
    return clock.epoch.floor() if unit == "whole_epoch" else getattr(clock, unit)


def constant(value: Tensor, clock: Clock) -> Tensor:
    """The base value throughout."""
    return value


def warmup(length: float, unit: Unit, initial: float = 0.0) -> Schedule:
    """A linear warm-up: initial + (value − initial) · min(1, t / length). A length of 0 is none."""

    def schedule(value: Tensor, clock: Clock) -> Tensor:
        return initial + (value - initial) * (_time(clock, unit) / length).clamp(max=1)

    return schedule if length > 0 else constant


def cosine(end: float, unit: Unit, *, start: float = 0, floor: float = 0, floor_ratio: float = 0) -> Schedule:
    """Cosine annealing (Loshchilov and Hutter, 2017): low + (value − low) · (1 + cos(π·p)) / 2.

    The progress p goes from 0 at t = start to 1 at t = end, and low = floor + floor_ratio · value.
    """

    def schedule(value: Tensor, clock: Clock) -> Tensor:
        progress = ((_time(clock, unit) - start) / (end - start)).clamp(0, 1)
        low = floor + floor_ratio * value
        return low + (value - low) * (1 + torch.cos(math.pi * progress)) / 2

    return schedule if end > start else constant


def step_decay(milestones: Sequence[float], factor: float, unit: Unit) -> Schedule:
    """value · factor^(number of milestones ≤ t), as torch's `MultiStepLR`."""

    def schedule(value: Tensor, clock: Clock) -> Tensor:
        for milestone in milestones:
            value = torch.where(_time(clock, unit) >= milestone, value * factor, value)
        return value

    return schedule


def staircase(every: float, factor: float, unit: Unit) -> Schedule:
    """value · factor^⌊t / every⌋, as torch's `StepLR`."""

    def schedule(value: Tensor, clock: Clock) -> Tensor:
        return value * factor ** (_time(clock, unit) // every)

    return schedule


def warm_restarts(cycle: float, rise: float, unit: Unit, *, floor: float = 0, factor: float = 1) -> Schedule:
    """Cosine annealing with warm restarts (Loshchilov and Hutter, 2017), and a warm-up in each cycle.

    Args:
        cycle: The length of every cycle.
        rise: The length of the linear climb from `floor` to the cycle's peak. A cosine then falls back.
        factor: Cycle k, counted from 0, peaks at value · factor^k.
    """
    peak = staircase(cycle, factor, unit)

    def schedule(value: Tensor, clock: Clock) -> Tensor:
        t = _time(clock, unit) % cycle
        falling = (1 + torch.cos(math.pi * (t - rise) / (cycle - rise))) / 2
        height = torch.where(t < rise, t / rise, falling) if rise else falling
        return floor + (peak(value, clock) - floor) * height

    return schedule


def saturating(scale: float) -> Schedule:
    """value · (1 − exp(−(step + 1) / scale)): a ramp for an EMA's decay."""

    def schedule(value: Tensor, clock: Clock) -> Tensor:
        return -value * torch.expm1((clock.step + 1) / -scale)

    return schedule if scale > 0 else constant


def ratio_ramp(value: Tensor, clock: Clock) -> Tensor:
    """min(value, (step + 1) / (step + 10)): another ramp for an EMA's decay."""
    return torch.minimum(value, (clock.step + 1) / (clock.step + 10))


def compose(*stages: Schedule) -> Schedule:
    """Applies schedules in order: each one's result is the next one's base value."""
    for stage in stages:
        check_schedule(stage)

    def schedule(value: Tensor, clock: Clock) -> Tensor:
        for stage in stages:
            value = stage(value, clock)
        return value

    return schedule
