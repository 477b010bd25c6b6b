"""Hold-outs and folds that keep each class's share, and keep groups whole.

Labels are class numbers [N], or zeros and ones [N, C]. A unit is a group of examples, or else one example. It
counts as being of its rarest class. The draws have no seed, so that runs which are compared share a split.
"""

from collections.abc import Iterator

import numpy as np

from core import rng


def class_counts(labels: np.ndarray, classes: int) -> np.ndarray:
    """[classes]: how many examples have each."""
    return labels.sum(0, dtype=np.int64) if labels.ndim == 2 else np.bincount(labels, minlength=classes)


def rarest_classes(labels: np.ndarray) -> np.ndarray:
    """[N]: each example's class or, of several, the one with the fewest examples. Having none is class C."""
    if labels.ndim == 1:
        return labels.astype(np.int64)
    by_rarity = np.argsort(labels.sum(0), kind="stable")
    return np.where(labels.any(1), by_rarity[labels[:, by_rarity].argmax(1)], labels.shape[1])


def _units(labels: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each example's unit [N], and each unit's class."""
    classes = rarest_classes(labels)
    if groups is None:
        return np.arange(len(labels)), classes
    units = np.unique(groups, return_inverse=True)[1]
    rarest_first = np.lexsort((classes, np.bincount(classes)[classes]))
    firsts = np.unique(units[rarest_first], return_index=True)[1]
    return units, classes[rarest_first[firsts]]


def _shuffled_by_class(classes: np.ndarray) -> Iterator[np.ndarray]:
    """Each class's units, in a fixed random order."""
    order = rng.permutation(rng.key(0, "stratify"), len(classes)).numpy()
    order = order[np.argsort(classes[order], kind="stable")]
    yield from np.split(order, np.flatnonzero(np.diff(classes[order])) + 1)


def held_out(labels: np.ndarray, groups: np.ndarray | None, fraction: float) -> np.ndarray:
    """Booleans [N]: that share of each class's units. A class with two or more has some on both sides."""
    units, classes = _units(labels, groups)
    is_held = np.zeros(len(classes), bool)
    for members in _shuffled_by_class(classes):
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        is_held[members[:count]] = True
    return is_held[units]


def in_fold(labels: np.ndarray, groups: np.ndarray | None, folds: int, fold: int) -> np.ndarray:
    """Booleans [N]: one of `folds` parts, into which each class's units are dealt in turn."""
    units, classes = _units(labels, groups)
    dealt = np.concatenate(list(_shuffled_by_class(classes)))
    return np.isin(units, dealt[fold::folds])
