"""A classifier's figures in the report."""

import collections
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from torch import Tensor

from core.classify.scores import average_precisions, confusion_matrix
from core.data import Batch, Source, name_of
from core.features import uncached
from core.reporting import Html, Tile, gallery, matrix, table, titled

ShowFn: TypeAlias = Callable[[Batch], list[Tile]]
"""A batch as read for evaluation → a picture and a caption for each example."""

_MAX_CLASSES_SHOWN = 40
_MAX_CONFUSIONS_LISTED = 15
_MAX_MISTAKES_SHOWN = 16


def mistakes(split: str, source: Source, scored: Batch, classes: Sequence[str], show: ShowFn) -> list[Html]:
    """The confusion matrix, and pictures of the misclassified examples with the highest loss.

    `scored` has the `example_scores` of the split's `source`, in its order.
    """
    figures = [_confusions(split, scored["label"], scored["predicted"], classes)]
    wrong = (scored["label"] != scored["predicted"]).nonzero()[:, 0]
    if len(wrong) == 0:
        return figures
    by_loss = scored["loss"][wrong].argsort(descending=True)
    worst = wrong[by_loss[:_MAX_MISTAKES_SHOWN]].numpy()
    tiles = []
    for row, tile in zip(worst, show(uncached(source).read(worst, None)), strict=True):
        predicted = classes[int(scored["predicted"][row])]
        tiles.append(Tile(tile.pixels, f"{tile.caption}\ntaken for {predicted}\n{name_of(source, row)}"))
    return [*figures, gallery(f"The worst mistakes on {split}", tiles)]


def _confusions(split: str, labels: Tensor, predicted: Tensor, classes: Sequence[str]) -> Html:
    """The whole matrix or, with many classes, a table of its largest entries off the diagonal."""
    if len(classes) <= _MAX_CLASSES_SHOWN:
        counts = confusion_matrix(labels, predicted, len(classes))
        return matrix(f"Confusions on {split}: a row for each true class", counts, classes)
    is_wrong = labels != predicted
    pairs = collections.Counter(zip(labels[is_wrong].tolist(), predicted[is_wrong].tolist(), strict=True))
    commonest = pairs.most_common(_MAX_CONFUSIONS_LISTED)
    rows = [[classes[true], classes[guess], count] for (true, guess), count in commonest]
    return titled(f"The commonest confusions on {split}", table(["true", "predicted", "count"], rows))


def weakest_labels(split: str, logits: Tensor, labels: Tensor, classes: Sequence[str]) -> list[Html]:
    """A table of the classes with the lowest average precision, from logits and multi-hot labels [N, C]."""
    precisions = average_precisions(logits, labels)
    rows = []
    for column in np.argsort(precisions)[:_MAX_CLASSES_SHOWN]:
        if not np.isnan(precisions[column]):
            rows.append([classes[column], int(labels[:, column].sum()), float(precisions[column])])
    listing = table(["label", "examples", "average precision"], rows)
    return [titled(f"Labels on {split}, the weakest first", listing)]
