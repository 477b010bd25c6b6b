"""The config keys that every classifier has, and the builders that read them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core.classify.loss import inverse_frequency_weights, positive_weights
from core.classify.splits import Holdout, warn_of_imbalance, with_balanced_sampling, with_holdout
from core.config import Key, at_least, one_of, require
from core.data import Source, Spec, class_folders
from core.data.stratifying import class_counts
from core.task import Best

# The first of each is the default of eval.best.
_SINGLE_LABEL_METRICS = ("top1", "balanced_top1", "macro_f1", "top5", "loss")
_MULTI_LABEL_METRICS = ("map", "macro_f1", "micro_f1", "loss")
_ALL_METRICS = tuple(dict.fromkeys(_SINGLE_LABEL_METRICS + _MULTI_LABEL_METRICS))


def options() -> dict[str, dict[str, Key]]:
    """Config sections for `core.config.extended`. The project itself declares `data.holdout`."""
    data = {
        "stratify": Key(False, "A hold-out takes its share of each class, and at least one example."),
        "folds": Key(0, "Cuts the training set into so many stratified folds, of which one is val. 0: off."),
        "fold": Key(0, "That fold, counted from 0. Sweep over it for cross-validation."),
    }
    return {
        "data": class_folders.options()["data"] | data,
        "train": {"balance": Key("none", "Against class imbalance: none, weights in the loss, or sampling.")},
        "eval": {
            "best": Key("", "The metric that picks the best weights. Empty: top1, or map for several labels.")
        },
    }


def check_options(config: ConfigDict) -> None:
    """Raises a `UserError` for an invalid value of any key of `options`."""
    one_of(config, "train.balance", ("none", "weights", "sampling"))
    if config.eval.best:
        one_of(config, "eval.best", _ALL_METRICS)
    at_least(config, 0, "data.folds", "data.fold", "data.label_level")
    require(config, "data.folds", config.data.folds != 1, "0, or at least 2")
    require(config, "data.fold", config.data.fold < max(1, config.data.folds), "below data.folds")


def prepared_splits(
    config: ConfigDict,
    splits: Mapping[str, Source],
    labels: np.ndarray | None,
    classes: Sequence[str],
    groups: np.ndarray | None = None,
) -> tuple[dict[str, Source], Spec]:
    """Applies the config's hold-out or fold, and `train.balance=sampling`.

    Args:
        labels: Those of the "train" split ([N], or multi-hot [N, C]), or None if there is no such split.
        groups: [N] numbers. Examples that share one stay on the same side of the hold-out.

    Returns:
        The splits, and entries for the spec: the "class_counts" of the "labelled" examples that train.
    """
    if labels is None:
        return dict(splits), {}
    holdout = Holdout(config.data.holdout, config.data.stratify, config.data.folds, config.data.fold)
    prepared, train_labels = with_holdout(splits, labels, classes, groups, holdout)
    counts = class_counts(train_labels, len(classes))
    if config.train.balance == "none":
        warn_of_imbalance(classes, counts)
    elif config.train.balance == "sampling":
        prepared["train"] = with_balanced_sampling(prepared["train"], train_labels)
    return prepared, {"class_counts": counts.tolist(), "labelled": len(train_labels)}


def class_weights(config: ConfigDict, spec: Spec) -> Tensor | None:
    """The class weights [C] of `train.balance=weights`. None without that, or before any data is read."""
    if config.train.balance != "weights" or "class_counts" not in spec:
        return None
    weights_of = positive_weights if spec.get("multi_label") else inverse_frequency_weights
    return weights_of(torch.tensor(spec["class_counts"]), spec["labelled"])


def best_metric(config: ConfigDict, spec: Spec | None = None) -> Best:
    """The metric of `eval.best`, for `Task.best`. It is checked against the labels once they are read."""
    spec = spec or Spec()
    available = _MULTI_LABEL_METRICS if spec.get("multi_label") else _SINGLE_LABEL_METRICS
    if not config.eval.best:
        return Best(available[0])
    if "class_counts" in spec:
        one_of(config, "eval.best", available)
    return Best(config.eval.best, higher_is_better=config.eval.best != "loss")
