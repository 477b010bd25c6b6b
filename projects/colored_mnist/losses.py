"""The risk under the IRM or the V-REx penalty."""

import dataclasses
import functools

import torch
from torch import Tensor, nn

from core import losses, metrics
from core.data import Batch
from core.metrics import Terms
from core.task import Context

cross_entropy = functools.partial(nn.functional.binary_cross_entropy_with_logits, reduction="none")


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss J = (mean_e R_e + l2 · Σθ² + λ · penalty) / max(1, λ) of Arjovsky et al. (2019).

    R_e is the mean cross-entropy in the training environment e.

    Attributes:
        penalty: "irm" is mean_e (dR_e/dw)², for a multiplier w = 1 of the logits. "vrex" is the variance of
            the R_e (Krueger et al., 2021).
        weight: λ.
        delay: The steps at the start during which λ is 1.
    """

    penalty: str
    weight: float
    delay: int
    l2: float

    def __call__(self, model: nn.Module, batch: Batch, context: Context) -> Terms:
        logits = losses.full_precision(model(batch["image"]))
        labels = batch["label"].to(logits.dtype)
        membership = torch.stack([batch["environment"] == 0, batch["environment"] == 1], 1)
        environments = membership * batch["weight"][:, None]  # Padding is in neither.

        risks, is_present = losses.environment_means(cross_entropy(logits, labels), environments)
        risk = risks.sum() / is_present.sum()
        if self.penalty == "irm":
            penalty = losses.irm_penalty(cross_entropy, logits, labels, environments=environments)
        else:
            penalty = losses.variance_penalty(cross_entropy(logits, labels), environments)
        weight = torch.full_like(penalty, self.weight).masked_fill(context.clock.step < self.delay, 1)
        decay = self.l2 * sum(param.square().sum() for param in model.parameters())
        total = (risk + decay + weight * penalty) / weight.clamp(min=1)

        terms = {
            "loss": metrics.weighted(total, batch["weight"]),
            "penalty": metrics.weighted(penalty, batch["weight"]),
        }
        return terms | scores(logits, batch)


def scores(logits: Tensor, batch: Batch) -> Terms:
    """From logits [B]: the cross-entropy as "risk", and the accuracy in percent as "top1"."""
    risk = cross_entropy(logits, batch["label"].to(logits.dtype))
    is_correct = (logits > 0) == batch["label"]
    return {
        "risk": metrics.weighted(risk, batch["weight"]),
        "top1": metrics.weighted(100 * is_correct.float(), batch["weight"]),
    }
