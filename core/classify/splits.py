"""A classifier's validation split, and class-balanced sampling of its training split."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from core.data import Source, Subset, Weighted, with_validation
from core.data.source import holdout_fraction
from core.data.stratifying import class_counts, held_out, in_fold, rarest_classes
from core.errors import UserError, abridge

_log = logging.getLogger(__name__)

# For data that has a training split and no other.
_STRONG_IMBALANCE = 10  # The ratio of the largest class to the smallest that gets a warning.


@dataclasses.dataclass(frozen=True)
class Holdout:
    """How to take a validation split from the training split.

    Attributes:
        fraction: The share to hold out. 0 holds out none, or a tenth if there is no other split.
        stratify: Whether each class gives that share, and at least one example.
        folds: For k-fold cross-validation in place of `fraction`, k. 0 is off.
        fold: Which fold is held out, counted from 0.
    """

    fraction: float = 0.0
    stratify: bool = False
    folds: int = 0
    fold: int = 0


def with_holdout(
    splits: Mapping[str, Source],
    labels: np.ndarray,
    classes: Sequence[str],
    groups: np.ndarray | None,
    holdout: Holdout,
) -> tuple[dict[str, Source], np.ndarray]:
    """The splits with any validation split added, and the labels of the examples that are left to train on.

    Args:
        labels: Those of the "train" split: [N], or multi-hot [N, C].
        groups: [N] numbers. Examples that share one stay on the same side.
    """
    is_held = _validation_rows(splits, labels, groups, holdout)
    if is_held is None:
        divided = with_validation(splits, holdout.fraction)
    else:
        divided = {
            "train": Subset(splits["train"], np.flatnonzero(~is_held)),
            "val": Subset(splits["train"], np.flatnonzero(is_held)),
        }
        divided |= {name: source for name, source in splits.items() if name != "train"}
    train = divided["train"]
    if train is splits["train"]:
        return divided, labels
    assert isinstance(train, Subset)
    train_labels = labels[train.indices]
    train_counts = class_counts(train_labels, len(classes))
    held_counts = class_counts(labels, len(classes)) - train_counts
    _warn_of_absent_classes("training", classes, (train_counts == 0) & (held_counts > 0))
    _warn_of_absent_classes("validation", classes, (held_counts == 0) & (train_counts > 0))
    return divided, train_labels


def _validation_rows(
    splits: Mapping[str, Source], labels: np.ndarray, groups: np.ndarray | None, holdout: Holdout
) -> np.ndarray | None:
    """A mask [N] of the examples to hold out, or None if there is no hold-out or a plain random one."""
    fraction = holdout_fraction(splits, holdout.fraction)
    if holdout.folds:
        if "val" in splits:
            raise UserError("data.folds makes a validation split, but the data has one. Set data.folds=0.")
        is_held = in_fold(labels, groups, holdout.folds, holdout.fold)
    elif fraction and "val" not in splits and (holdout.stratify or groups is not None):
        is_held = held_out(labels, groups, fraction)
    else:
        return None
    if is_held.all() or not is_held.any():
        units = f"{len(labels)} examples" if groups is None else f"{len(np.unique(groups))} groups"
        raise UserError(f"The training set's {units} are too few to hold some out. Give it a val split.")
    return is_held


def _warn_of_absent_classes(part: str, classes: Sequence[str], is_absent: np.ndarray) -> None:
    absent = [classes[index] for index in np.flatnonzero(is_absent).tolist()]
    if absent:
        _log.warning("The hold-out leaves no %s example of %s. See data.stratify.", part, abridge(absent))


def with_balanced_sampling(source: Source, labels: np.ndarray) -> Weighted:
    """The source, with each class drawn equally often. A multi-label example counts as its rarest class."""
    rarest = rarest_classes(labels)
    return Weighted(source, 1 / np.bincount(rarest)[rarest])


def warn_of_imbalance(classes: Sequence[str], counts: np.ndarray) -> None:
    """Warns if the numbers of training examples [C] differ enough to make top-1 accuracy misleading."""
    present = np.flatnonzero(counts)
    if len(present) == 0:
        return
    smallest = int(present[counts[present].argmin()])
    largest = int(counts.argmax())
    if counts[largest] >= _STRONG_IMBALANCE * counts[smallest]:
        _log.warning(
            "The classes are imbalanced: %s has %d training examples, and %s has %d. Read "
            "macro_f1 or balanced_top1 rather than top1, and consider eval.best and train.balance.",
            classes[largest],
            counts[largest],
            classes[smallest],
            counts[smallest],
        )
