"""A classifier's metrics. Accuracies, F1 scores and average precisions are in percent."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from core import losses, metrics
from core.data import Batch
from core.spreadsheets import csv_text

Results: TypeAlias = dict[str, Any]
"""Metrics beside files and figures, as `Evaluation.of` takes them."""


def is_multi_hot(labels: Tensor) -> bool:
    """Whether the labels are rows of zeros and ones [B, C], rather than class indices [B]."""
    return labels.ndim == 2


def binary_cross_entropy(logits: Tensor, targets: Tensor, positive_weights: Tensor | None = None) -> Tensor:
    """Each example's mean over the classes [B], from logits and targets [B, C] and weights [C]."""
    logits = losses.full_precision(logits)
    per_class = binary_cross_entropy_with_logits(
        logits, targets.to(logits.dtype), pos_weight=positive_weights, reduction="none"
    )
    return per_class.mean(1)


def example_scores(logits: Tensor, labels: Tensor) -> Batch:
    """Scores each example, from logits [B, C] and class indices [B].

    Returns:
        [B] each: "top1" and "top5" (0 or 100), the cross-entropy "loss", "label" and "predicted".
    """
    return {
        "top1": metrics.accuracy(logits, labels),
        "top5": metrics.accuracy(logits, labels, 5),
        "loss": losses.cross_entropy(logits, labels),
        "label": labels,
        "predicted": logits.argmax(1),
    }


def single_label_metrics(scored: Batch) -> dict[str, float]:
    """A split's metrics, from its `example_scores`.

    Returns:
        "top1", "top5", "loss", "macro_f1", "count", and "balanced_top1", which is the mean recall of the
        classes that the split has.
    """
    labels = scored["label"]
    classes = 1 + int(torch.maximum(labels, scored["predicted"]).max())
    actual = labels.bincount(minlength=classes)
    predicted = scored["predicted"].bincount(minlength=classes)
    true_positives = labels[scored["top1"] > 0].bincount(minlength=classes)
    present = actual > 0
    recalls = true_positives[present].double() / actual[present]
    return {
        "top1": _mean(scored["top1"]),
        "top5": _mean(scored["top5"]),
        "loss": _mean(scored["loss"]),
        "balanced_top1": 100 * _mean(recalls),
        "macro_f1": _mean_f1(true_positives, actual, predicted),
        "count": len(labels),
    }


def score_logits(logits: Tensor, labels: Tensor, classes: Sequence[str]) -> Results:
    """Scores a whole split's logits [N, C] against class indices [N], in float64.

    Returns:
        The `single_label_metrics`, and "confusion.csv", whose text has a row for each true class.
    """
    scored = example_scores(logits.double(), labels)
    counts = confusion_matrix(labels, scored["predicted"], len(classes))
    header = ["true \\ predicted", *classes]
    rows = [[name, *row] for name, row in zip(classes, counts.tolist(), strict=True)]
    return single_label_metrics(scored) | {"confusion.csv": csv_text([header, *rows])}


def multi_label_metrics(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """A split's metrics, from its logits and multi-hot labels [N, C].

    Returns:
        "map" (the mean of `average_precisions`), "macro_f1", "micro_f1", "loss" and "count". For the F1
        scores, a label is predicted where its probability is over ½.
    """
    is_predicted = logits > 0
    is_actual = labels > 0
    true_positives = (is_predicted & is_actual).sum(0)
    actual = is_actual.sum(0)
    predicted = is_predicted.sum(0)
    return {
        "map": float(np.nanmean(average_precisions(logits, labels))) if is_actual.any() else 0.0,
        "macro_f1": _mean_f1(true_positives, actual, predicted),
        "micro_f1": _mean_f1(true_positives.sum()[None], actual.sum()[None], predicted.sum()[None]),
        "loss": _mean(binary_cross_entropy(logits, labels)),
        "count": len(labels),
    }


def average_precisions(logits: Tensor, labels: Tensor) -> np.ndarray:
    """Each class's average precision [C]: NaN without a positive example, and 0 if a logit is not finite."""
    from sklearn.metrics import average_precision_score

    precisions = np.full(labels.shape[1], np.nan)
    for column in labels.any(0).nonzero()[:, 0].tolist():
        if logits[:, column].isfinite().all():
            precisions[column] = 100 * average_precision_score(labels[:, column], logits[:, column])
        else:
            precisions[column] = 0
    return precisions


def confusion_matrix(labels: Tensor, predicted: Tensor, classes: int) -> np.ndarray:
    """Counts [C, C] from class indices [N], with a row for each true class."""
    cells = labels * classes + predicted
    return cells.bincount(minlength=classes**2).view(classes, classes).numpy()


def _mean(values: Tensor) -> float:
    return float(values.double().mean())


def _mean_f1(true_positives: Tensor, actual: Tensor, predicted: Tensor) -> float:
    """The mean of 2 · TP / (actual + predicted) from counts [C], over the classes that have either."""
    totals = actual + predicted
    seen = totals > 0
    if not seen.any():
        return 0.0
    return 100 * _mean(2 * true_positives[seen].double() / totals[seen])
