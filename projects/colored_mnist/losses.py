"""The risk under a penalty of `core.robust`, with the paper's weight decay."""

import functools

import torch
from torch import Tensor, nn

from core import losses, metrics
from core.data import Batch
from core.metrics import Terms
from core.robust import Robust
from core.task import Context


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Each example's [B], from logits [B] and boolean labels [B]."""
    return nn.functional.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), reduction="none")


def objective(robust: Robust, l2: float, model: nn.Module, batch: Batch, context: Context) -> Terms:
    """The loss J = (mean_e R_e + l2 · Σθ² + λ · penalty) / max(1, λ) of Arjovsky et al. (2019)."""
    with robust.watching(model) as inputs:
        logits = losses.full_precision(model(batch["image"]))
    each = functools.partial(cross_entropy, labels=batch["label"])
    decay = l2 * sum(param.square().sum() for param in model.parameters())
    terms, _ = robust.loss(each, logits, batch, context, inputs=inputs, decay=decay)
    return terms | scores(logits, batch)


def scores(logits: Tensor, batch: Batch) -> Terms:
    """From logits [B]: the cross-entropy as "risk", and the accuracy in percent as "top1"."""
    is_correct = (logits > 0) == batch["label"]
    return {
        "risk": metrics.weighted(cross_entropy(logits, batch["label"]), batch["weight"]),
        "top1": metrics.weighted(100 * is_correct.to(torch.float32), batch["weight"]),
    }


def judge(model: nn.Module, batch: Batch) -> Batch:
    """`core.task.Inference.judge`."""
    logits, labels = model(batch["image"]), batch["label"]
    return {"is_wrong": (logits > 0) != labels, "slope": losses.loss_slopes(cross_entropy, logits, labels)}
