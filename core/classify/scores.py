"""A classifier's loss and metrics. Metrics are in percent."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from core import losses, metrics
from core.data import Batch
from core.metrics import Terms


def training_terms(
    logits: Tensor, targets: Tensor, batch: Batch, class_weights: Tensor | None = None
) -> Terms:
    """The cross-entropy with `targets` [B, C] as "loss", and "top1" against the batch's "label".

    If that is [B, C], the loss is the mean binary cross-entropy over the classes, and there is no "top1".

    Args:
        class_weights: [C]. Each multiplies the loss on its class's targets; with several labels, on its
            positive ones, as torch's `pos_weight` does.
    """
    labels = batch["label"]
    if class_weights is not None:
        class_weights = class_weights.to(logits.device, non_blocking=True)
    if labels.ndim == 2:
        values = {"loss": _binary_cross_entropy(logits, targets, class_weights)}
    else:
        weighted_targets = targets if class_weights is None else targets * class_weights
        values = {
            "loss": losses.cross_entropy(logits, weighted_targets),
            "top1": metrics.accuracy(logits, labels),
        }
    return {name: metrics.weighted(value, batch["weight"]) for name, value in values.items()}


def _binary_cross_entropy(logits: Tensor, targets: Tensor, positive_weights: Tensor | None = None) -> Tensor:
    logits = losses.full_precision(logits)
    targets = targets.to(logits.dtype)
    return binary_cross_entropy_with_logits(
        logits, targets, pos_weight=positive_weights, reduction="none"
    ).mean(1)


def example_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """[B]: the cross-entropy or, with several labels, the mean binary one."""
    return _binary_cross_entropy(logits, labels) if labels.ndim == 2 else losses.cross_entropy(logits, labels)


def example_scores(logits: Tensor, labels: Tensor) -> Batch:
    """[B] each: "top1", "top5", "loss", "label" and "predicted"."""
    return {
        "top1": metrics.accuracy(logits, labels),
        "top5": metrics.accuracy(logits, labels, 5),
        "loss": losses.cross_entropy(logits, labels),
        "label": labels,
        "predicted": logits.argmax(1),
    }


def _macro_f1(hits: Tensor, true: Tensor, predicted: Tensor) -> float:
    """The mean of 2 · hits / (true + predicted) over the classes that have either, from their counts [C]."""
    seen = true + predicted > 0
    return 100 * float((2 * hits[seen].double() / (true + predicted)[seen]).mean()) if seen.any() else 0.0


def single_label_metrics(scored: Batch) -> dict[str, float]:
    """From a split's `example_scores`. "balanced_top1" is the mean recall of the classes that it has."""
    labels, guesses = scored["label"], scored["predicted"]
    classes = 1 + int(torch.maximum(labels, guesses).max())
    true, predicted = labels.bincount(minlength=classes), guesses.bincount(minlength=classes)
    hits = labels[scored["top1"] > 0].bincount(minlength=classes)
    recalls = hits[true > 0].double() / true[true > 0]
    return {name: float(scored[name].double().mean()) for name in ("top1", "top5", "loss")} | {
        "balanced_top1": 100 * float(recalls.mean()),
        "macro_f1": _macro_f1(hits, true, predicted),
        "count": len(labels),
    }


def average_precisions(logits: Tensor, labels: Tensor) -> np.ndarray:
    """[C], each the area under a class's precision-recall steps; NaN for a class without a positive."""
    from sklearn.metrics import average_precision_score

    found = np.full(labels.shape[1], np.nan)
    for label in labels.any(0).nonzero()[:, 0].tolist():
        scores = logits[:, label]
        found[label] = (
            100 * average_precision_score(labels[:, label], scores) if scores.isfinite().all() else 0
        )
    return found


def multi_label_metrics(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """ "map" is the mean of `average_precisions`. For F1, a probability over ½ predicts a label."""
    chosen, present = logits > 0, labels > 0
    counts = [(chosen & present).sum(0), present.sum(0), chosen.sum(0)]
    return {
        "map": float(np.nanmean(average_precisions(logits, labels))) if present.any() else 0.0,
        "macro_f1": _macro_f1(*counts),
        "micro_f1": _macro_f1(*(count.sum(0, keepdim=True) for count in counts)),
        "loss": float(example_loss(logits, labels).double().mean()),
        "count": len(labels),
    }


def confusions(labels: Tensor, predicted: Tensor, classes: int) -> np.ndarray:
    """Counts [C, C], with a row for each true class."""
    cells = labels * classes + predicted
    return cells.bincount(minlength=classes**2).view(classes, classes).numpy()
