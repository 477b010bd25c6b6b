"""The config keys that every classifier has, and the builders that read them."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import datasets, robust
from core.classify.groups import check_known, warn_of_small_groups, with_environments
from core.config import Key, at_least, one_of, require
from core.data import Screen, Source, Spec, Subset, class_balanced, history
from core.data.sampling import labels_of
from core.data.splitting import Holdout, class_counts, rarest_classes, with_holdout
from core.errors import UserError, abridge
from core.task import Best

_log = logging.getLogger(__name__)
_STRONG_IMBALANCE = 10  # The ratio of the largest class to the smallest that gets a warning.
_WORST_GROUP = "worst_group_top1"
# The first of each is the default of eval.best.
_SINGLE_LABEL_METRICS = ("top1", "balanced_top1", "macro_f1", "top5", "loss", _WORST_GROUP)
_MULTI_LABEL_METRICS = ("map", "macro_f1", "micro_f1", "loss")
_ALL_METRICS = tuple(dict.fromkeys(_SINGLE_LABEL_METRICS + _MULTI_LABEL_METRICS))


def options() -> dict[str, dict[str, Key]]:
    """Config sections for `core.config.extended`. The project itself declares `data.holdout`."""
    data = {
        "stratify": Key(False, "A hold-out takes at least one example of each class."),
        "folds": Key(0, "Cuts the training set into so many folds, of which one is val. 0: off."),
        "fold": Key(0, "That fold, counted from 0. Sweep over it for cross-validation."),
        "environment_column": Key("", "The table's column of environments, such as hospitals or styles."),
        "environment_level": Key(0, "Or their level of folders: 1 for <environment>/<class>/. 0: none."),
        "test_environment": Key("", "An environment that is held out as the test split."),
    }
    best = Key("", "What picks the best weights. Empty: top1, map, or under robust.method the worst group's.")
    return {
        "data": datasets.options()["data"] | data,
        **robust.options(),
        "train": {"balance": Key("none", "Against class imbalance: none, weights in the loss, or sampling.")},
        "eval": {"best": best},
    }


def check_options(config: ConfigDict) -> None:
    """Raises a `UserError` for an invalid value of any key of `options`."""
    one_of(config, "train.balance", ("none", "weights", "sampling"))
    if config.eval.best:
        one_of(config, "eval.best", _ALL_METRICS)
    at_least(config, 0, "data.folds", "data.fold", "data.environment_level")
    has_both = config.data.environment_column and config.data.environment_level
    require(config, "data.environment_level", not has_both, "0 with a data.environment_column")
    datasets.check_options(config)
    require(config, "data.folds", config.data.folds != 1, "0, or at least 2")
    require(config, "data.fold", config.data.fold < max(1, config.data.folds), "below data.folds")


def prepared_splits(
    config: ConfigDict,
    splits: Mapping[str, Source],
    labels: np.ndarray | None,
    classes: Sequence[str],
    groups: np.ndarray | None = None,
    *,
    by_position: bool = False,
    screen: Screen | None = None,
) -> tuple[dict[str, Source], Spec]:
    """Applies the config's environments, its hold-out or fold, and `train.balance=sampling`.

    Args:
        labels: Those of the "train" split ([N], or multi-hot [N, C]), or None if there is no such split.
        groups: [N]. Examples that share one stay on the same side. By default, the source's `groups()`.
        by_position: For data that never changes, such as a benchmark. See `core.data.splitting.Holdout`.
        screen: The one that `read_manifest` was given, which knows the files' environments.

    Returns:
        The splits, and entries for the spec: the "class_counts" of the "labelled" examples that train, and
        any "fold" and "environments".
    """
    spec = Spec()
    if screen:
        splits, names = with_environments(config.data, splits, screen)
        if names and any(labels_of(source).ndim > 1 for source in splits.values()):
            raise UserError("A group is a class in an environment, so its examples have one label each.")
        if names:
            spec["environments"] = names
        if labels is not None and config.data.test_environment:
            labels = labels_of(splits["train"])
    if labels is None:
        return dict(splits), spec
    data = config.data
    holdout = Holdout(data.holdout, data.stratify, data.folds, data.fold, by_position)
    prepared = with_holdout(splits, holdout, labels, groups)
    check_known(prepared, apart_from="train")
    train = prepared["train"]
    if "environments" in spec and "val" in prepared and best_metric(config, spec).metric == _WORST_GROUP:
        warn_of_small_groups(train, prepared["val"], classes, spec["environments"])
    counts = all_counts = class_counts(labels, len(classes))
    if isinstance(train, Subset) and train is not splits["train"]:  # A part has been held out.
        labels = labels[train.indices]
        counts = class_counts(labels, len(classes))
        _warn_of_absent_classes("training", classes, (counts == 0) & (all_counts > 0))
        _warn_of_absent_classes("validation", classes, (counts == all_counts) & (counts > 0))
    if config.train.balance == "none":
        _warn_of_imbalance(classes, counts)
    elif config.train.balance == "sampling":  # An example with several labels counts as its rarest class.
        prepared["train"] = class_balanced(train, rarest_classes(labels))
    spec |= Spec(class_counts=counts.tolist(), labelled=len(labels))
    if data.folds and not history.current().is_legacy:
        spec["fold"] = data.fold
    return prepared, spec


def _warn_of_absent_classes(part: str, classes: Sequence[str], is_absent: np.ndarray) -> None:
    absent = [classes[index] for index in np.flatnonzero(is_absent).tolist()]
    if absent:
        _log.warning("The hold-out leaves no %s example of %s. See data.stratify.", part, abridge(absent))


def _warn_of_imbalance(classes: Sequence[str], counts: np.ndarray) -> None:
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


def class_weights(config: ConfigDict, spec: Spec) -> Tensor | None:
    """The class weights [C] of `train.balance=weights`. None without that, or before any data is read.

    With n_c of the N examples in the class c, its weight is N / (C · n_c), which scikit-learn calls
    "balanced". An empty class has weight 1, and C omits it. For multi-hot labels the weight is
    (N − n_c) / n_c, so that a class's positives weigh as much as its negatives.
    """
    if config.train.balance != "weights" or "class_counts" not in spec:
        return None
    counts = torch.tensor(spec["class_counts"])
    if spec.get("multi_label"):
        return (spec["labelled"] - counts).clamp(min=1) / counts.clamp(min=1)
    weights = spec["labelled"] / (counts.count_nonzero() * counts.clamp(min=1))
    return torch.where(counts > 0, weights, 1.0)


def best_metric(config: ConfigDict, spec: Spec) -> Best:
    """The metric of `eval.best`, for `Task.best`. It is checked against the labels once they are read."""
    available = _MULTI_LABEL_METRICS if spec.get("multi_label") else _SINGLE_LABEL_METRICS
    metric = config.eval.best
    if not metric:
        is_robust = "environments" in spec and config.get("robust", {}).get("method", "none") != "none"
        return Best(_WORST_GROUP if is_robust else available[0])
    if "class_counts" in spec:
        if metric == _WORST_GROUP and "environments" not in spec:
            raise UserError(f"eval.best={metric} needs data.environment_column or data.environment_level.")
        one_of(config, "eval.best", available)
    return Best(metric, higher_is_better=metric != "loss")
