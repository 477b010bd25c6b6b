"""Hold-outs and folds.

What is drawn is a unit: an example with its copies and its group. Each has a number between 0 and 1 from a
hash of its own identity, so it keeps its side when other examples come and go. The run's seed has no part in
that, so runs that are compared share a split.

`labels` are class indices [N], or multi-hot rows [N, C]. `groups` are names [N].
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from core import rng
from core.data import history, identity
from core.data.source import Source, Subset, random_rows
from core.errors import UserError

_DEFAULT_FRACTION = 0.1


@dataclasses.dataclass(frozen=True)
class Holdout:
    """How to take a validation split from the training split.

    Attributes:
        fraction: The share of each class to hold out, on average.
        stratify: Whether each class with two or more units gives at least one.
        folds: For k-fold cross-validation in place of `fraction`, k. 0 is off.
        fold: Which fold is held out, counted from 0.
        by_position: Draws exactly that share, by the examples' places. It suits data that never changes.
    """

    fraction: float = 0.0
    stratify: bool = False
    folds: int = 0
    fold: int = 0
    by_position: bool = False


def with_holdout(
    splits: Mapping[str, Source],
    holdout: Holdout,
    labels: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> dict[str, Source]:
    """The splits with a "val" taken from "train", if there is none. If "train" is alone, 0 means a tenth."""
    if holdout.folds and "val" in splits:
        raise UserError("data.folds makes a validation split, but the data has one. Set data.folds=0.")
    if not holdout.fraction and len(splits) == 1:
        holdout = dataclasses.replace(holdout, fraction=_DEFAULT_FRACTION)
    if "val" in splits or "train" not in splits or not (holdout.fraction or holdout.folds):
        return dict(splits)
    train = splits["train"]
    past = history.current()
    needs_identities = past.excludes_examples or not (holdout.by_position or past.is_legacy)
    identities = identity.of_source(train) if needs_identities else None
    groups = identity.groups_of(train) if groups is None else groups
    is_held = held_out(holdout, len(train), identities, labels, groups)
    divided = {
        "train": Subset(train, np.flatnonzero(~is_held)),
        "val": Subset(train, np.flatnonzero(is_held)),
    }
    return divided | {name: source for name, source in splits.items() if name != "train"}


def with_validation(splits: Mapping[str, Source], fraction: float) -> dict[str, Source]:
    """Holds out about `fraction` of "train" if there is no "val". If "train" is alone, 0 means a tenth."""
    return with_holdout(splits, Holdout(fraction))


def held_out(
    holdout: Holdout,
    count: int,
    identities: np.ndarray | None,
    labels: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """A mask [count] of the examples to hold out. None of them is one that loaded weights were trained on.

    Args:
        identities: [count], from `core.data.identity`. Without them, examples are drawn by position.
    """
    past = history.current()
    past.has_held_out = True
    classes = np.zeros(count, np.int64) if labels is None else rarest_classes(labels)
    is_trained = np.zeros(count, bool) if identities is None else past.was_trained_on(identities)
    if identities is None or holdout.by_position or past.is_legacy:
        is_held = _by_position(holdout, classes, groups) & ~is_trained
    else:
        keys = identities.copy()
        if groups is not None:
            is_grouped = groups != ""
            keys[is_grouped] = identity.of_names(map(str, groups[is_grouped]))
            is_trained |= past.was_trained_on_groups(keys)
        is_held = _by_identity(holdout, identities, keys, classes, is_trained)
    if is_trained.any() and not is_held.any():
        raise UserError(
            "The weights were trained on the examples that would be held out, or on their groups.\n"
            "Give the data a val split of new examples. To score them all the same, set data.overlap=any."
        )
    if is_held.all() or not is_held.any():
        raise UserError(
            f"The training set's {count} examples are too few to hold some out, since copies and groups stay "
            "together. Give it a val split."
        )
    return is_held


def _by_identity(
    holdout: Holdout, identities: np.ndarray, keys: np.ndarray, classes: np.ndarray, is_trained: np.ndarray
) -> np.ndarray:
    """`keys` [N] are the identities of the examples' groups, or else their own."""
    units = _joined(identities, keys)
    lowest_keys = np.full(units.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest_keys, units, keys)
    draws = (lowest_keys >> np.uint64(11)) / 2**53
    is_free = np.bincount(units, is_trained) == 0
    if holdout.folds:
        parts = (draws * holdout.folds).astype(np.int64)
        if len(np.unique(parts)) < holdout.folds:  # With so few units, they are dealt in turn.
            parts = draws.argsort().argsort() % holdout.folds
        return ((parts == holdout.fold) & is_free)[units]

    is_held = np.zeros(len(draws), bool)
    may_be_held = np.zeros(len(draws), bool)
    for members in _by_class(_classes_of_units(units, classes), draws.argsort()):
        # Units that the weights have not seen stand in for those that they have. One is left to train on.
        candidates = members[is_free[members]][: len(members) - 1]
        wanted = np.count_nonzero(draws[members] < holdout.fraction)
        is_held[candidates[: max(wanted, holdout.stratify)]] = True
        may_be_held[candidates] = True
    if may_be_held.any() and not is_held.any():
        is_held[np.where(may_be_held, draws, np.inf).argmin()] = True
    return is_held[units]


def _joined(identities: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each example's unit [N]. Two groups with a copy of one example are one unit."""
    _, nodes = np.unique(identities, return_inverse=True)
    if np.array_equal(identities, keys):
        return nodes
    from scipy.sparse import coo_array, csgraph

    _, key_nodes = np.unique(keys, return_inverse=True)
    size = nodes.max() + key_nodes.max() + 2
    links = coo_array((np.ones(len(nodes)), (nodes, nodes.max() + 1 + key_nodes)), shape=(size, size))
    return csgraph.connected_components(links, directed=False)[1][nodes]


def _by_position(holdout: Holdout, classes: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    if groups is None and not (holdout.stratify or holdout.folds):
        return random_rows(len(classes), max(1, round(holdout.fraction * len(classes))), "hold out")
    units = np.arange(len(classes)) if groups is None else np.unique(groups, return_inverse=True)[1]
    unit_classes = _classes_of_units(units, classes)
    shuffled = _by_class(unit_classes, rng.permutation(rng.key(0, "stratify"), len(unit_classes)).numpy())
    if holdout.folds:
        return np.isin(units, np.concatenate(shuffled)[holdout.fold :: holdout.folds])
    held = []
    for members in shuffled:
        wanted = max(1, round(holdout.fraction * len(members)))
        held.append(members[: min(wanted, len(members) - 1)])
    return np.isin(units, np.concatenate(held))


def _classes_of_units(units: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """A unit counts as the rarest class among its examples."""
    rarest_first = np.lexsort((classes, np.bincount(classes)[classes]))
    _, first_of_unit = np.unique(units[rarest_first], return_index=True)
    return classes[rarest_first[first_of_unit]]


def _by_class(classes: np.ndarray, order: np.ndarray) -> list[np.ndarray]:
    """Each class's units, in that order."""
    order = order[np.argsort(classes[order], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(classes[order])) + 1)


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
