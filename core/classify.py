"""What every classifier does with its logits [B, C]: scoring them, and describing them in predictions."""

import csv
import io
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from core import losses, metrics
from core.data import Batch
from core.metrics import Terms
from core.storage import Weights
from core.tree import Params

__all__ = ["describe", "evaluation_terms", "score_logits", "training_terms", "without_foreign_head"]


def training_terms(logits: Tensor, targets: Tensor, batch: Batch) -> Terms:
    """The cross-entropy with `targets` as "loss", and "top1" against the batch's "label"."""
    values = {"loss": losses.cross_entropy(logits, targets), "top1": metrics.accuracy(logits, batch["label"])}
    return {name: metrics.weighted(value, batch["weight"]) for name, value in values.items()}


def evaluation_terms(logits: Tensor, batch: Batch) -> Terms:
    """The terms "top1", "top5" and "loss", against the batch's "label"."""
    plain = training_terms(logits, batch["label"], batch)
    top5 = metrics.weighted(metrics.accuracy(logits, batch["label"], 5), batch["weight"])
    return {"top1": plain["top1"], "top5": top5, "loss": plain["loss"]}


def score_logits(logits: Tensor, labels: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """A whole split's metrics, and its "confusion.csv", which has a row for each true class."""
    terms = evaluation_terms(logits.double(), {"label": labels, "weight": torch.ones(len(labels)).double()})
    counts = (labels * len(classes) + logits.argmax(1)).bincount(minlength=len(classes) ** 2)
    rows = zip(classes, counts.view(len(classes), -1).tolist(), strict=True)
    csv.writer(table := io.StringIO()).writerows(
        [["true \\ predicted", *classes], *([x, *row] for x, row in rows)]
    )
    scores = {name: float(term.mean()) for name, term in terms.items()}
    return scores | {"count": len(labels), "confusion.csv": table.getvalue()}


def describe(logits: Tensor, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Each row's "label" and "probability", and the same for its "top5"."""
    ranked = logits.argsort(dim=1, descending=True, stable=True)[:, :5]
    rows = zip(ranked.tolist(), logits.softmax(1).gather(1, ranked).tolist(), strict=True)
    tops = [[{"label": classes[c], "probability": p} for c, p in zip(*row, strict=True)] for row in rows]
    return [top[0] | {"top5": top} for top in tops]


def without_foreign_head(weights: Weights, classes: Sequence[str], head: str) -> Params:
    """The tensors, less the module `head` if it was trained for other classes, even as many."""
    same = weights.spec.get("classes", classes) == classes
    return {name: x for name, x in weights.tensors.items() if same or not name.startswith(f"{head}.")}
