"""Stratified hold-outs and folds, which keep each class's share and keep groups whole.

`labels` are class indices [N], or multi-hot rows [N, C]. `groups` [N], if given, numbers the examples that
must stay together. What is drawn is a unit: a group, or without groups one example. It is stratified by its
rarest class. The draws ignore the run's seed, so that runs which are compared share a split.
"""

from collections.abc import Iterator

import numpy as np

from core import rng


def class_counts(labels: np.ndarray, classes: int) -> np.ndarray:
    """The number of examples in each class, [classes]."""
    if labels.ndim == 2:
        return labels.sum(0, dtype=np.int64)
    return np.bincount(labels, minlength=classes)


def rarest_classes(labels: np.ndarray) -> np.ndarray:
    """Each example's class [N] or, of several, the one with the fewest examples. Having none is class C."""
    if labels.ndim == 1:
        return labels.astype(np.int64)
    by_rarity = np.argsort(labels.sum(0), kind="stable")
    rarest = by_rarity[labels[:, by_rarity].argmax(1)]
    return np.where(labels.any(1), rarest, labels.shape[1])


def _units(labels: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each example's unit [N], and each unit's class."""
    classes = rarest_classes(labels)
    if groups is None:
        return np.arange(len(labels)), classes
    _, units = np.unique(groups, return_inverse=True)
    class_sizes = np.bincount(classes)[classes]
    rarest_first = np.lexsort((classes, class_sizes))
    _, first_of_unit = np.unique(units[rarest_first], return_index=True)
    return units, classes[rarest_first[first_of_unit]]


def _shuffled_by_class(classes: np.ndarray) -> Iterator[np.ndarray]:
    """Each class's units, in a fixed random order."""
    order = rng.permutation(rng.key(0, "stratify"), len(classes)).numpy()
    order = order[np.argsort(classes[order], kind="stable")]
    class_starts = np.flatnonzero(np.diff(classes[order])) + 1
    yield from np.split(order, class_starts)


def held_out(labels: np.ndarray, groups: np.ndarray | None, fraction: float) -> np.ndarray:
    """A mask [N] of `fraction` of each class's units. A class with two or more has some on both sides."""
    units, classes = _units(labels, groups)
    is_held = np.zeros(len(classes), bool)
    for members in _shuffled_by_class(classes):
        wanted = max(1, round(fraction * len(members)))
        count = min(wanted, len(members) - 1)
        is_held[members[:count]] = True
    return is_held[units]


def in_fold(labels: np.ndarray, groups: np.ndarray | None, folds: int, fold: int) -> np.ndarray:
    """A mask [N] of part `fold` of `folds`, into which each class's units are dealt in turn."""
    units, classes = _units(labels, groups)
    dealt = np.concatenate(list(_shuffled_by_class(classes)))
    return np.isin(units, dealt[fold::folds])
