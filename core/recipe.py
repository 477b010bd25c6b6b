"""How a task trains, and how long: the one place where steps, batches and epochs are converted."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core.errors import UserError
from core.optim import Clock, Rule, Schedule, everything, schedules


@dataclasses.dataclass(frozen=True)
class Average:
    """An exponential moving average of the weights (Polyak averaging): e ← d·e + (1 − d)·θ after each update.

    Attributes:
        decay: d, before the schedule. The schedule's `clock.step` counts updates that were applied.
        rule: Which parameters and buffers to average. Frozen parameters and integer buffers never are.
        for_inference: Whether evaluation and saved weights use it. A teacher sets this to False.
    """

    decay: float
    schedule: Schedule = schedules.constant
    rule: Rule = everything
    for_inference: bool = True

    def __post_init__(self) -> None:
        schedules.check_schedule(self.schedule)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a task trains, apart from its loss and optimiser.

    Attributes:
        examples: The size of the training set.
        epochs: Passes over it.
        batch_size: Examples in a micro-batch, over all processes.
        drop_last: Whether an epoch leaves out its last, short batch.
        accumulate: Gradient accumulation: the micro-batches in an update, or a function that gives that from
            the 0-based micro-batch count. An update never spans two epochs.
        clip_norm: The largest L2 norm of the gradients that `clipped` picks; 0 is no limit.
        freeze: Patterns of parameters that get no gradient and no optimiser state.
        average: The EMA of the weights, if any.
        precision: float32, bfloat16, float16, or auto: float32 on a CPU, else the GPU's best half type.
        scale_growth_interval: Steps without overflow after which float16's loss scale doubles.
        sync_bn: Whether batch norm takes its statistics over all processes.
        recompute: Activation checkpointing: True for each `core.nn.Block`, or patterns of layers.
        compile: Whether the step uses `torch.compile`.
        freeze_statistics: Whether the norm layers that `freeze` covers stay in evaluation mode.
        steps: The run's length in updates, in place of `epochs`; 0 is off. See `clock`.
        patience: Early stopping: ends the run after so many evaluations in a row without a better score on
            the first of the task's `best`; 0 is off.
        shard_optimizer: Divides the optimiser's state and its update among the processes.
        shard_parameters: Divides every matrix and kernel among them, with its gradient, optimiser state and
            EMA. Each is gathered only while an operator uses it.
    """

    examples: int
    epochs: int
    batch_size: int
    drop_last: bool = False
    accumulate: int | Callable[[int], int] = 1
    clip_norm: float = 0.0
    clipped: Rule = everything
    freeze: tuple[str, ...] = ()
    average: Average | None = None
    precision: str = "float32"
    scale_growth_interval: int = 2000
    sync_bn: bool = False
    recompute: bool | tuple[str, ...] = False
    compile: bool = False
    freeze_statistics: bool = False
    steps: int = 0
    patience: int = 0
    shard_optimizer: bool = False
    shard_parameters: bool = False

    def __post_init__(self) -> None:
        if self.batches_per_epoch == 0:
            raise UserError(
                f"The {self.examples} training examples do not fill one batch of {self.batch_size}. "
                "Lower train.batch_size."
            )

    @classmethod
    def from_config(cls, config: ConfigDict, examples: int, **changes: Any) -> "Recipe":
        """Takes each field that `config.train` has a key for, then `changes`."""
        names = [field.name for field in dataclasses.fields(cls) if field.name in config.train]
        values = {name: config.train[name] for name in names}
        if config.train.get("recompute_blocks"):
            values["recompute"] = tuple(config.train.recompute_blocks)
        values |= changes
        return cls(examples=examples, **values)

    @property
    def batches_per_epoch(self) -> int:
        """Micro-batches in one pass over the training set."""
        if self.drop_last:
            return self.examples // self.batch_size
        return math.ceil(self.examples / self.batch_size)

    @functools.cached_property
    def total_batches(self) -> int:
        """The micro-batches of a run that follows this recipe from its start."""
        return int(self._batches_before(self.steps)) if self.steps else self.epochs * self.batches_per_epoch

    @property
    def total_steps(self) -> int:
        """The updates of such a run."""
        if self.steps:
            return self.steps
        ends = itertools.accumulate(self.update_sizes(0))
        return next(step for step, batches in enumerate(ends, 1) if batches >= self.total_batches)

    @property
    def is_full_batch(self) -> bool:
        """Whether an epoch is a single update."""
        return next(self.update_sizes(0)) == self.batches_per_epoch

    def update_sizes(self, start: int) -> Iterator[int]:
        """How many micro-batches each update takes, from micro-batch `start` on and without an end."""
        per_epoch = self.batches_per_epoch
        pending = 0
        for count in itertools.count(start):
            pending += 1
            wanted = self.accumulate(count) if callable(self.accumulate) else self.accumulate
            if pending >= wanted or (count + 1) % per_epoch == 0:
                yield pending
                pending = 0

    def has_ended(self, step: int, batches: int) -> bool:
        """Whether a run has reached its length, after so many updates and micro-batches."""
        return step >= self.steps if self.steps else batches >= self.total_batches

    def clock(self, step: int | Tensor, batch: int | Tensor) -> Clock:
        """The clock of the schedules after so many updates and micro-batches.

        With `steps`, its epoch runs from 0 to `epochs` over the run, whatever the passes over the data are.
        So a schedule that is written in epochs keeps its shape, and ends where the run does.
        """
        clock = Clock.at(step, self.batches_per_epoch, batch)
        if not self.steps:
            return clock
        # A branch with another `accumulate` has read more or fewer batches than this recipe would have by
        # this step. Its progress is then that of the step.
        first = self._batches_before(step)
        last = self._batches_before(step + 1) - 1
        place = torch.minimum(torch.maximum(torch.as_tensor(batch), first), last)
        return clock._replace(epoch=schedules.quotient(place * self.epochs, self.total_batches))

    def _batches_before(self, step: int | Tensor) -> Tensor:
        """The micro-batches in the first `step` updates."""
        step = torch.as_tensor(step)
        if callable(self.accumulate):
            starts = torch.from_numpy(self._update_starts)
            return starts.index_select(0, step.clamp(max=len(starts) - 1).reshape(1)).reshape(())
        steps_per_epoch = math.ceil(self.batches_per_epoch / self.accumulate)
        return step // steps_per_epoch * self.batches_per_epoch + step % steps_per_epoch * self.accumulate

    @functools.cached_property
    def _update_starts(self) -> np.ndarray:
        return np.cumsum([0, *itertools.islice(self.update_sizes(0), self.steps + 1)])
