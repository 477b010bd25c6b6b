"""Labels from folders' names, with checks for the layouts that have two readings."""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.config import Key
from core.data.folders import label_by_folders
from core.data.split_names import split_in_name, split_named, splits_among, words_of
from core.errors import UserError, abridge

__all__ = ["HARMLESS_KEYS", "LabelRules", "check_names", "labelled", "options", "warn_of_deeper_level"]

_log = logging.getLogger(__name__)
HARMLESS_KEYS = ("data.any_class_name",)
"""For `Project.harmless_keys`."""


def options() -> dict[str, dict[str, Key]]:
    """The config keys that settle those readings, as a section for `core.config.extended`."""
    return {
        "data": {
            "label_level": Key(
                0, "Which level of folders has the labels, from 1. 0: the first, with a check."
            ),
            "any_class_name": Key(False, "A folder named like a split, such as test, may be a class."),
        }
    }


@dataclasses.dataclass(frozen=True)
class LabelRules:
    """The values of those keys.

    Attributes:
        label_level: Which level of folders has the labels, from 1. 0 takes the first, with a check.
        any_class_name: Whether a folder that is named like a split may be a class.
    """

    label_level: int = 0
    any_class_name: bool = False

    @staticmethod
    def from_config(config: ConfigDict) -> "LabelRules":
        return LabelRules(config.data.label_level, config.data.any_class_name)

    @property
    def level(self) -> int:
        """The level of the class folders, from 1."""
        return max(1, self.label_level)


def _as_rules(rules: LabelRules | ConfigDict) -> LabelRules:
    return rules if isinstance(rules, LabelRules) else LabelRules.from_config(rules)


def check_names(
    rules: LabelRules | ConfigDict, root: Path, names: Iterable[str], kind: str = "classes"
) -> None:
    """Refuses split folders that would be taken for classes, unless `data.any_class_name` is set.

    Names that may well be classes only get a warning: a lone "train", which may be the vehicle, or unrelated
    names such as "bullet train" and "test tube" among other classes.

    Args:
        rules: What the user has settled.
        root: The folder that holds the classes, for messages.
        names: The class names. One that is a relative path is checked at every level.
        kind: What the messages call them, such as "identities".
    """
    folders = {folder for name in names for folder in name.split("/")}
    suspects = sorted(splits_among(folders))
    if not suspects or _as_rules(rules).any_class_name:
        return
    listed = abridge(suspects)
    if not _may_be_classes(suspects, len(folders)):
        raise UserError(
            f"{root} has {listed} in place of {kind}. Those name splits, so the labels are missing.\n"
            f"Give each split a folder for each of its {kind}. If these are {kind}, set data.any_class_name."
        )
    _log.warning("The %s in %s include %s. If that is right, set data.any_class_name.", kind, root, listed)


def _may_be_classes(suspects: Sequence[str], folder_count: int) -> bool:
    exact = [split_named(name) for name in suspects if split_named(name)]
    if exact not in ([], ["train"]):
        return False
    if len(suspects) == 1:
        return True
    # train_images and test_images differ only in their split, as bullet_train and test_tube do not.
    are_unrelated = len({_other_words(name) for name in suspects}) == len(suspects)
    return are_unrelated and len(suspects) < folder_count


def _other_words(name: str) -> tuple[str, ...]:
    """The words that name no split, such as "images" in train_images."""
    return tuple(word for word in words_of(name) if not split_in_name(word))


def warn_of_deeper_level(
    rules: LabelRules | ConfigDict, root: Path, folders: Iterable[str], kind: str = "classes"
) -> None:
    """Warns if the class folders hold only more folders, as in <group>/<identity>/, and no level is set.

    Args:
        rules: What the user has settled.
        root: The folder that holds the classes, for the message.
        folders: The folders that have examples, each as a path that starts with its class's folder.
        kind: What the message calls the classes.
    """
    if _as_rules(rules).label_level:
        return
    children: dict[str, set[str]] = collections.defaultdict(set)
    for folder in folders:
        class_folder, _, below = folder.partition("/")
        if not below:  # Some examples lie directly in their class's folder.
            return
        children[class_folder].add(below.partition("/")[0])
    child_count = sum(len(names) for names in children.values())
    if child_count > len(children):
        _log.warning(
            f"The {len(children)} folders of {root} are taken for the {kind}, but they hold {child_count} "
            f"more. If those are the {kind}, set data.label_level=2; if not, data.label_level=1."
        )


def labelled(
    rules: LabelRules | ConfigDict, root: Path, names: Sequence[str], classes: Sequence[str] = ()
) -> tuple[dict[str, np.ndarray], np.ndarray, list[str]]:
    """`core.data.folders.label_by_folders` at the rules' level, with both of the checks above."""
    splits, labels, found = label_by_folders(root, names, classes, level=_as_rules(rules).level)
    check_names(rules, root, found)
    folders = set()
    for label, name in zip(labels.tolist(), names, strict=True):
        if label >= 0:
            folders.add(f"{found[label]}/{_below_class(found[label], name)}")
    warn_of_deeper_level(rules, root, folders)
    return splits, labels, found


def _below_class(class_name: str, file: str) -> str:
    """The folders between a file and its class's folder, other than splits."""
    folders = file.split("/")[:-1]
    if class_name not in folders:
        return ""
    below = folders[folders.index(class_name) + 1 :]
    return "/".join(folder for folder in below if not split_named(folder))
