"""The config keys that every classifier has."""

from typing import Any

from ml_collections import ConfigDict

from core.config import Key, at_least, one_of, require
from core.data import class_folders
from core.task import Best

_SINGLE_LABEL = ("top1", "balanced_top1", "macro_f1", "top5", "loss")
_MULTI_LABEL = ("map", "macro_f1", "micro_f1", "loss")


def options() -> dict[str, Any]:
    """Sections for `core.config.extended`. The project supplies `data.holdout`."""
    return {
        "data": class_folders.options()["data"]
        | {
            "stratify": Key(False, "A hold-out takes its share of each class, and at least one example."),
            "folds": Key(
                0, "Cuts the training set into so many stratified folds, of which one is val. 0: off."
            ),
            "fold": Key(0, "That fold, counted from 0. Sweep over it for cross-validation."),
        },
        "train": {"balance": Key("none", "Against class imbalance: none, weights in the loss, or sampling.")},
        "eval": {
            "best": Key("", "The metric that picks the best weights. Empty: top1, or map for several labels.")
        },
    }


def check_options(config: ConfigDict) -> None:
    """Refuses values of those keys that make no sense."""
    one_of(config, "train.balance", ("none", "weights", "sampling"))
    if config.eval.best:
        one_of(config, "eval.best", tuple(dict.fromkeys(_SINGLE_LABEL + _MULTI_LABEL)))
    at_least(config, 0, "data.folds", "data.fold", "data.label_level")
    require(config, "data.folds", config.data.folds != 1, "0, or at least 2")
    require(config, "data.fold", config.data.fold < max(1, config.data.folds), "below data.folds")


def best_metric(config: ConfigDict, multi_label: bool | None = False) -> Best:
    """For `Task.best`. `multi_label` is None if that is not known, since no data has been read."""
    known = _MULTI_LABEL if multi_label else _SINGLE_LABEL
    if config.eval.best and multi_label is not None:
        one_of(config, "eval.best", known)
    return Best(config.eval.best or known[0], higher_is_better=config.eval.best != "loss")
