"""What every classifier does with its logits [B, C]: scoring them, and describing them in predictions."""

import collections
import csv
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from core import losses, metrics
from core.data import Batch, Data, Source, name_of
from core.inference import Runner
from core.metrics import Terms
from core.reporting.figures import Tile, gallery, matrix, titled
from core.reporting.markup import Html, table
from core.storage import Weights
from core.tree import Params

__all__ = [
    "describe",
    "evaluate",
    "example_scores",
    "mistakes",
    "score_logits",
    "training_terms",
    "without_foreign_head",
]

_LARGEST_MATRIX, _SHOWN = 40, 16


def training_terms(logits: Tensor, targets: Tensor, batch: Batch) -> Terms:
    """The cross-entropy with `targets` as "loss", and "top1" against the batch's "label"."""
    values = {"loss": losses.cross_entropy(logits, targets), "top1": metrics.accuracy(logits, batch["label"])}
    return {name: metrics.weighted(value, batch["weight"]) for name, value in values.items()}


def example_scores(logits: Tensor, labels: Tensor) -> Batch:
    """[B] each: "top1", "top5", "loss", "label" and "predicted"."""
    return {
        "top1": metrics.accuracy(logits, labels),
        "top5": metrics.accuracy(logits, labels, 5),
        "loss": losses.cross_entropy(logits, labels),
        "label": labels,
        "predicted": logits.argmax(1),
    }


def _means(scored: Batch) -> dict[str, Any]:
    means = {name: float(scored[name].double().mean()) for name in ("top1", "top5", "loss")}
    return means | {"count": len(scored["label"])}


def mistakes(
    split: str,
    source: Source,
    scored: Batch,
    classes: Sequence[str],
    show: Callable[[Batch], list[Tile]],
) -> list[Html]:
    """The confusion matrix and the worst mistakes, from a split's `example_scores`."""
    labels, predicted = scored["label"], scored["predicted"]
    wrong = (labels != predicted).nonzero()[:, 0]
    if len(classes) <= _LARGEST_MATRIX:
        counts = _confusions(labels, predicted, classes)
        figures = [matrix(f"Confusions on {split}: a row for each true class", counts, classes)]
    else:
        pairs = collections.Counter(zip(labels[wrong].tolist(), predicted[wrong].tolist(), strict=True))
        rows = ([classes[true], classes[guess], count] for (true, guess), count in pairs.most_common(15))
        figures = [
            titled(f"The commonest confusions on {split}", table(["true", "predicted", "count"], rows))
        ]
    if len(worst := wrong[scored["loss"][wrong].argsort(descending=True)[:_SHOWN]].numpy()):
        notes = (f"taken for {classes[int(predicted[row])]}\n{name_of(source, row)}" for row in worst)
        shown = zip(show(source.read(worst, None)), notes, strict=True)
        tiles = (Tile(tile.pixels, f"{tile.caption}\n{note}") for tile, note in shown)
        figures.append(gallery(f"The worst mistakes on {split}", tiles))
    return figures


def _confusions(labels: Tensor, predicted: Tensor, classes: Sequence[str]) -> np.ndarray:
    cells = labels * len(classes) + predicted
    return cells.bincount(minlength=len(classes) ** 2).view(len(classes), -1).numpy()


def evaluate(
    logits_of: Callable[[Any, Batch], Tensor],
    classes: Sequence[str],
    show: Callable[[Batch], list[Tile]],
    runner: Runner,
    data: Data,
    split: str,
) -> dict[str, Any]:
    """With its first three arguments given, a task's evaluator: "top1", "top5", "loss", and `mistakes`."""
    source = data.splits[split]
    scored = runner.collect(
        lambda model, batch: example_scores(logits_of(model, batch), batch["label"]), source
    )
    return _means(scored) | {"mistakes": lambda: mistakes(split, source, scored, classes, show)}


def score_logits(logits: Tensor, labels: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """A whole split's metrics, and its "confusion.csv", which has a row for each true class."""
    scored = example_scores(logits.double(), labels)
    counts = _confusions(labels, scored["predicted"], classes).tolist()
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["true \\ predicted", *classes])
    writer.writerows([name, *row] for name, row in zip(classes, counts, strict=True))
    return _means(scored) | {"confusion.csv": text.getvalue()}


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
