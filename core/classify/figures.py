"""A classifier's figures in the report."""

import collections
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from core.classify.scores import average_precisions, confusions
from core.data import Batch, Source, name_of
from core.features import uncached
from core.reporting.figures import Tile, gallery, matrix, titled
from core.reporting.markup import Html, table

_LARGEST_MATRIX, _SHOWN, _LISTED = 40, 16, 15


def mistakes(
    split: str, source: Source, scored: Batch, classes: Sequence[str], show: Callable[[Batch], list[Tile]]
) -> list[Html]:
    """The confusion matrix and the worst mistakes, from a split's `example_scores`."""
    labels, predicted = scored["label"], scored["predicted"]
    wrong = (labels != predicted).nonzero()[:, 0]
    if len(classes) <= _LARGEST_MATRIX:
        counts = confusions(labels, predicted, len(classes))
        figures = [matrix(f"Confusions on {split}: a row for each true class", counts, classes)]
    else:
        pairs = collections.Counter(zip(labels[wrong].tolist(), predicted[wrong].tolist(), strict=True))
        rows = ([classes[true], classes[guess], count] for (true, guess), count in pairs.most_common(_LISTED))
        figures = [
            titled(f"The commonest confusions on {split}", table(["true", "predicted", "count"], rows))
        ]
    if len(wrong) == 0:
        return figures
    by_loss = scored["loss"][wrong].argsort(descending=True)
    worst = wrong[by_loss[:_SHOWN]].numpy()
    notes = (f"taken for {classes[int(predicted[row])]}\n{name_of(source, row)}" for row in worst)
    shown = zip(show(uncached(source).read(worst, None)), notes, strict=True)
    tiles = (Tile(tile.pixels, f"{tile.caption}\n{note}") for tile, note in shown)
    return [*figures, gallery(f"The worst mistakes on {split}", tiles)]


def weakest_labels(split: str, logits: Tensor, labels: Tensor, classes: Sequence[str]) -> list[Html]:
    """A table of the classes with the lowest average precision."""
    precisions = average_precisions(logits, labels)
    weakest = [label for label in np.argsort(precisions)[:_LARGEST_MATRIX] if not np.isnan(precisions[label])]
    rows = ([classes[label], int(labels[:, label].sum()), float(precisions[label])] for label in weakest)
    return [
        titled(
            f"Labels on {split}, the weakest first", table(["label", "examples", "average precision"], rows)
        )
    ]
