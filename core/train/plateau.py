"""A learning rate that falls when a metric stops improving, as a hook between epochs."""

import dataclasses
import logging
import math

import torch
from torch import Tensor

from core.errors import InvalidArgument, suggest
from core.optim.groups import current_rates, with_rates
from core.state import State, replace
from core.task import EpochEnd
from core.tree import Tree

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plateau:
    """torch's `ReduceLROnPlateau`, with its counters in the state.

    It multiplies the learning rate by `factor` after more than `patience` epochs in which the metric has not
    improved on its best by the fraction `threshold`.

    Give a task its `extras` and its `after_epoch`. Under `optim.partition` it lowers every group's rate.

    Attributes:
        metric: "train/epoch_loss", or a result of the evaluation such as "val/loss". An epoch without an
            evaluation then does not count, so `patience` is in evaluations.
        higher_is_better: True for an accuracy.
    """

    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    metric: str = "train/epoch_loss"
    higher_is_better: bool = False

    def extras(self, key: Tensor) -> Tree:
        """The initial state: the lowest value so far, and the epochs since it or the last reduction."""
        return {"plateau": {"lowest": torch.tensor(math.inf, dtype=torch.float64), "waited": torch.tensor(0)}}

    def after_epoch(self, state: State, end: EpochEnd) -> State:
        """The state with this epoch counted."""
        if self.metric not in end.metrics:
            self._check_name(end)
            return state
        if not current_rates(state["opt"]):
            raise InvalidArgument(
                "Plateau lowers the rate of optim.scale_by_rate, which this optimiser lacks."
            )
        lowest = state["extras"]["plateau"]["lowest"]
        waited = state["extras"]["plateau"]["waited"]
        value = end.metrics[self.metric]
        if self.higher_is_better:  # The state keeps the lowest value, so it keeps the score's negative.
            value = -value
            improved = lowest.isinf() | (value < lowest * (1 + self.threshold))
        else:
            improved = value < lowest * (1 - self.threshold)
        reduce = ~improved & (waited >= self.patience)
        counters = {
            "lowest": torch.where(improved, value, lowest),
            "waited": torch.where(improved | reduce, 0, waited + 1),
        }

        def reduced(rate: Tree) -> Tree:
            return rate | {"factor": torch.where(reduce, rate["factor"] * self.factor, rate["factor"])}

        extras = state["extras"] | {"plateau": counters}
        return replace(state, extras=extras, opt=with_rates(state["opt"], reduced))

    def _check_name(self, end: EpochEnd) -> None:
        """Lets the metric be missing only if a later evaluation may yet give it."""
        split, slash, _ = self.metric.partition("/")
        was_evaluated = any(not name.startswith("train/") for name in end.metrics)
        is_monitored = end.data is None or split in end.data.monitored
        names_evaluated_split = bool(slash) and split != "train" and is_monitored
        if was_evaluated or not names_evaluated_split:
            raise InvalidArgument(
                f"Plateau watches {self.metric!r}, but the epoch's metrics are {', '.join(end.metrics)}."
                f"{suggest(self.metric, end.metrics)}"
            )
        note = f"Epoch {end.epoch + 1} has no {self.metric}, so the plateau schedule does not count it."
        _log.info("%s", note, extra={"file_only": end.epoch > 0})
