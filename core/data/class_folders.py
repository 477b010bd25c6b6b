"""Labels from folders' names, with the doubts that such a layout can raise."""

import collections
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from core.config import Key
from core.data.folders import label_by_folders, split_in_name, split_named, splits_among
from core.errors import UserError, abridge

__all__ = ["HARMLESS_KEYS", "check_names", "labelled", "options", "warn_of_deeper_level"]

_log = logging.getLogger(__name__)
HARMLESS_KEYS = ("data.any_class_name",)
"""For `Project.harmless_keys`."""


def options() -> dict[str, Any]:
    """The section for `core.config.extended` with the keys that settle those doubts."""
    return {
        "data": {
            "label_level": Key(
                0, "Which level of folders has the labels, from 1. 0: the first, with a check."
            ),
            "any_class_name": Key(False, "A folder named like a split, such as test, may be a class."),
        }
    }


def check_names(config: ConfigDict, root: Path, names: Iterable[str], kind: str = "classes") -> None:
    """Refuses splits that would be taken for classes.

    It only warns of a lone "train", which may be the vehicle, and of unlike names such as "bullet train" and
    "test tube" among other classes.
    """
    parts = {part for name in names for part in name.split("/")}
    marked = splits_among(parts)
    if not marked or config.data.any_class_name:
        return
    listed = abridge(sorted(marked))
    exact = [split for split in map(split_named, marked) if split]
    are_unlike = len(set(map(_other_words, marked))) == len(marked) < len(parts)
    if exact in ([], ["train"]) and (len(marked) == 1 or are_unlike):
        _log.warning(
            "The %s in %s include %s. If that is right, set data.any_class_name.", kind, root, listed
        )
        return
    raise UserError(
        f"{root} has {listed} in place of {kind}. Those name splits, so the labels are missing.\n"
        f"Give each split a folder for each of its {kind}. If these are {kind}, set data.any_class_name."
    )


def _other_words(name: str) -> tuple[str, ...]:
    """Those that name no split, such as "images" in train_images."""
    return tuple(word for word in re.findall(r"[a-z]+", name.lower()) if not split_in_name(word))


def warn_of_deeper_level(
    config: ConfigDict, root: Path, folders: Iterable[str], kind: str = "classes"
) -> None:
    """Speaks up if the labelled folders only hold more folders, as in <group>/<identity>/.

    Args:
        folders: Those that have examples, each from its labelled folder down.
    """
    if config.data.label_level:
        return
    inner: dict[str, set[str]] = collections.defaultdict(set)
    for folder in folders:
        outer, _, rest = folder.partition("/")
        inner[outer].add(rest.partition("/")[0])
    count = sum(map(len, inner.values()))
    if count > len(inner) and not any("" in names for names in inner.values()):
        _log.warning(
            "The %d folders of %s are taken for the %s, but they hold %d more. If those are the %s, set "
            "data.label_level=2; if not, data.label_level=1.",
            *(len(inner), root, kind, count, kind),
        )


def labelled(
    config: ConfigDict, root: Path, names: Sequence[str], classes: Sequence[str] = ()
) -> tuple[dict[str, np.ndarray], np.ndarray, list[str]]:
    """`label_by_folders` at the config's level, with both checks."""
    level = max(1, config.data.label_level)
    splits, labels, found = label_by_folders(root, names, classes, level=level)
    check_names(config, root, found)
    places = {(found[label], name) for label, name in zip(labels.tolist(), names, strict=True) if label >= 0}
    below = {f"{label}/{_below(label, name)}" for label, name in places}
    warn_of_deeper_level(config, root, below)
    return splits, labels, found


def _below(label: str, name: str) -> str:
    """The folders between a file and its class's folder, other than splits."""
    folders = name.split("/")[:-1]
    inner = folders[folders.index(label) + 1 :] if label in folders else []
    return "/".join(folder for folder in inner if not split_named(folder))
