"""What --mode=predict says of a classifier's logits [B, C]."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def _top_five(logits: Tensor, probabilities: Tensor, classes: Sequence[str]) -> list[list[dict[str, Any]]]:
    ranked = logits.argsort(dim=1, descending=True, stable=True)[:, :5]
    rows = zip(ranked.tolist(), probabilities.gather(1, ranked).tolist(), strict=True)
    return [[{"label": classes[c], "probability": p} for c, p in zip(*row, strict=True)] for row in rows]


def describe(logits: Tensor, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Each row's "label" and softmax "probability", and the same for its "top5"."""
    return [top[0] | {"top5": top} for top in _top_five(logits, logits.softmax(1), classes)]


def describe_labels(logits: Tensor, classes: Sequence[str]) -> list[dict[str, Any]]:
    """For several labels: each row's "labels" over ½, the likeliest first, and all "probabilities"."""
    rows = []
    for row, probabilities in zip(logits.tolist(), logits.sigmoid().tolist(), strict=True):
        chosen = sorted(
            (label for label, logit in enumerate(row) if logit > 0), key=row.__getitem__, reverse=True
        )
        by_class = dict(zip(classes, probabilities, strict=True))
        rows.append({"labels": [classes[label] for label in chosen], "probabilities": by_class})
    return rows
