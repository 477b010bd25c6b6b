"""A rate that falls when a metric stops falling, as a hook between epochs."""

import dataclasses
import math

import torch
from torch import Tensor

from core.state import State, replace
from core.task import EpochEnd
from core.tree import Tree


@dataclasses.dataclass(frozen=True)
class Plateau:
    """Multiplies the rate by `factor` after over `patience` epochs without a relative gain of `threshold`.

    Give a task its `extras` and its `after_epoch`.
    """

    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    metric: str = "train/epoch_loss"

    def extras(self, key: Tensor) -> Tree:
        """The lowest value so far, and the epochs since it or since the rate last fell."""
        return {"plateau": {"lowest": torch.tensor(math.inf, dtype=torch.float64), "waited": torch.tensor(0)}}

    def after_epoch(self, state: State, end: EpochEnd) -> State:
        """The state with this epoch counted."""
        own, rate, value = state["extras"]["plateau"], state["opt"]["rate"], end.metrics[self.metric]
        gained = value < own["lowest"] * (1 - self.threshold)
        falls = ~gained & (own["waited"] >= self.patience)
        own = {
            "lowest": torch.where(gained, value, own["lowest"]),
            "waited": torch.where(gained | falls, 0, own["waited"] + 1),
        }
        rate = rate | {"factor": torch.where(falls, rate["factor"] * self.factor, rate["factor"])}
        return replace(state, extras=state["extras"] | {"plateau": own}, opt=state["opt"] | {"rate": rate})
