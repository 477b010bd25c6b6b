"""InvReg's invariance penalty (Ma et al., 2023), and the loss that it is a part of.

A partition puts each of the C identities into one of E environments. The state's extras have room for all
P partitions of a run from the start:

    "partitions": logits [P, C, E]. An identity belongs to the environment of its largest one.
    "active": [P], true for the partitions that have been given or learned so far.
"""

import dataclasses

import torch
from torch import Tensor

from core import losses, metrics
from core.data import Batch
from core.task import Context
from core.tree import Params
from projects.invreg.model.head import Scores

_EPOCH_OF_BASE_WEIGHT = 5


@dataclasses.dataclass(frozen=True)
class Penalty:
    """The penalty on differences between environments, and its weight λ in the loss: `config.penalty`.

    Attributes:
        type: "grad" is IRM's penalty (Arjovsky et al., 2019): the mean of g_e² over environments, where g_e
            is the mean `Scores.slope` in environment e. "var" is the variance of their mean losses.
        weight: λ in epoch 5.
        growth: λ's factor for each epoch.
        gradient_scale: Multiplies the "grad" penalty.
    """

    type: str
    weight: float
    growth: float
    gradient_scale: float

    def weight_in(self, epoch: Tensor) -> Tensor:
        """λ = weight · growth^(epoch − 5), for a whole epoch counted from 0."""
        return self.weight * self.growth ** (epoch - _EPOCH_OF_BASE_WEIGHT)

    def __call__(self, scores: Scores, labels: Tensor, weight: Tensor, extras: Params) -> Tensor:
        """The penalty of the global batch, as a mean over the active partitions; 0 while there are none.

        Args:
            scores: The head's, for this process's B examples.
            labels: [B], their identities.
            weight: [B], 0 for padding.
            extras: The state's "partitions" and "active".
        """
        logits = extras["partitions"]
        active = extras["active"]
        assigned = logits[:, labels].argmax(2, keepdim=True)
        one_hot = assigned == torch.arange(logits.shape[2], device=labels.device)
        membership = one_hot * weight[:, None] * active[:, None, None]  # [P, B, E]
        if self.type == "var":
            penalties = losses.variance_penalty(scores.loss, membership)
        else:
            penalties = self.gradient_scale * losses.slope_penalty(scores.slope, membership)
        return penalties.sum() / active.sum().clamp(min=1)


def objective(penalty: Penalty | None, scores: Scores, batch: Batch, context: Context) -> metrics.Terms:
    """The loss, mean cross-entropy + λ · penalty, with its parts for the log. None is the baseline."""
    weight = batch["weight"]
    values = {"loss": scores.loss, "top1": scores.accuracy}
    if penalty is not None:
        value = penalty(scores, batch["label"], weight, context.extras)
        strength = penalty.weight_in(context.clock.epoch.floor()).to(value.dtype)
        values["loss"] = scores.loss + strength * value
        values |= {"cross_entropy": scores.loss, "penalty": value, "penalty_weight": strength}
    return {name: metrics.weighted(value, weight) for name, value in values.items()}
