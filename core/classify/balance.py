"""A classifier's validation split, and what is done about classes of unequal sizes."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core.data import Source, Spec, Subset, Weighted, with_validation
from core.data.stratifying import class_counts, held_out, in_fold, rarest_classes
from core.errors import UserError, abridge

_log = logging.getLogger(__name__)
_STRONG_IMBALANCE, _DEFAULT_HOLDOUT = 10, 0.1


def prepared_splits(
    config: ConfigDict,
    splits: Mapping[str, Source],
    labels: np.ndarray | None,
    classes: Sequence[str],
    groups: np.ndarray | None = None,
) -> tuple[dict[str, Source], Spec]:
    """The splits with any hold-out and balanced sampling, and the training classes' sizes for the spec.

    Args:
        labels: Those of the "train" split, or None if there is none.
        groups: For each of its examples, a number. Those that share one stay on the same side.
    """
    if labels is None:
        return dict(splits), {}
    is_held = _validation_rows(config, splits, labels, groups)
    if is_held is None:
        prepared = with_validation(splits, config.data.holdout)
    else:
        parts = {"train": np.flatnonzero(~is_held), "val": np.flatnonzero(is_held)}
        prepared = {name: Subset(splits["train"], rows) for name, rows in parts.items()}
        prepared |= {name: source for name, source in splits.items() if name != "train"}
    train = prepared["train"]
    trained = labels[train.indices] if isinstance(train, Subset) and train is not splits["train"] else labels
    counts, before = class_counts(trained, len(classes)), class_counts(labels, len(classes))
    if len(trained) < len(labels):
        _warn_of_absent_classes(classes, counts, before - counts)
    _warn_of_imbalance(config, classes, counts)
    if config.train.balance == "sampling":
        rarest = rarest_classes(trained)
        prepared["train"] = Weighted(train, 1 / np.bincount(rarest)[rarest])
    return prepared, {"class_counts": counts.tolist(), "labelled": len(trained)}


def _validation_rows(
    config: ConfigDict, splits: Mapping[str, Source], labels: np.ndarray, groups: np.ndarray | None
) -> np.ndarray | None:
    """Booleans [N], or None if there is no hold-out, or a plain random one."""
    options = config.data
    fraction = options.holdout or (_DEFAULT_HOLDOUT if len(splits) == 1 else 0)
    if options.folds:
        if "val" in splits:
            raise UserError("data.folds makes a validation split, but the data has one. Set data.folds=0.")
        is_held = in_fold(labels, groups, options.folds, options.fold)
    elif fraction and "val" not in splits and (options.stratify or groups is not None):
        is_held = held_out(labels, groups, fraction)
    else:
        return None
    if is_held.all() or not is_held.any():
        units = f"{len(labels)} examples" if groups is None else f"{len(np.unique(groups))} groups"
        raise UserError(f"The training set's {units} are too few to hold some out. Give it a val split.")
    return is_held


def _warn_of_absent_classes(classes: Sequence[str], trained: np.ndarray, held: np.ndarray) -> None:
    for part, own, other in (("training", trained, held), ("validation", held, trained)):
        if absent := [classes[label] for label in np.flatnonzero((own == 0) & (other > 0)).tolist()]:
            _log.warning("The hold-out leaves no %s example of %s. See data.stratify.", part, abridge(absent))


def _warn_of_imbalance(config: ConfigDict, classes: Sequence[str], counts: np.ndarray) -> None:
    present = np.flatnonzero(counts)
    if len(present) == 0 or config.train.balance != "none":
        return
    rare, common = int(present[counts[present].argmin()]), int(counts.argmax())
    if counts[common] >= _STRONG_IMBALANCE * counts[rare]:
        _log.warning(
            "The classes are imbalanced: %s has %d training examples, and %s has %d. Read "
            "macro_f1 or balanced_top1 rather than top1, and consider eval.best and train.balance.",
            *(classes[common], counts[common], classes[rare], counts[rare]),
        )


def class_weights(config: ConfigDict, spec: Spec) -> Tensor | None:
    """[C] for `training_terms` under `train.balance=weights`, and otherwise None.

    With n_c of N examples in class c, that is N / (C · n_c), scikit-learn's "balanced". With several labels
    to an example, it is (N − n_c) / n_c, so that a class's positives weigh as much as its negatives.
    """
    if config.train.balance != "weights" or "class_counts" not in spec:
        return None
    counts, total = torch.tensor(spec["class_counts"]), spec["labelled"]
    if spec.get("multi_label"):
        return (total - counts).clamp(min=1) / counts.clamp(min=1)
    return torch.where(counts > 0, total / (counts.count_nonzero() * counts.clamp(min=1)), 1.0)
