"""Notices class names that suggest a misread data set."""

import collections
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from core.data.folders import subfolders
from core.errors import UserError, abridge

_log = logging.getLogger(__name__)

_PART_NAME = re.compile(r"(?<![a-z])(part|images?|imgs?|batch|chunk|shard|fold)[ _-]*\d+", re.IGNORECASE)
_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
_ANNOTATION_FOLDERS = {"masks", "mask", "labels", "label", "annotations", "gt", "ground_truth"}
_MISSING_LABELS = {"-1", "?", "n/a", "na", "nan", "null"}
_MIN_ROWS_TO_JUDGE = 20


def are_numbered_parts(folders: Collection[str]) -> bool:
    """Whether the folders are pieces of one set that differ only in a number, as part_1 and part_2 do."""
    without_numbers = {re.sub(r"\d+", "", folder) for folder in folders}
    return len(folders) > 1 and len(without_numbers) == 1 and all(map(_PART_NAME.search, folders))


def check_class_folders(folder: Path, names: Sequence[str]) -> None:
    """Refuses, or warns of, folders in `folder` that are unlikely to be the classes `names`."""
    advice = "If these are the classes, set data.any_class_name."
    lowered = {name.lower() for name in names}
    if lowered & _IMAGE_FOLDERS and lowered & _ANNOTATION_FOLDERS:
        raise UserError(
            f"{folder} has {abridge(names)} in place of classes. Those look like images and their "
            f"annotations, so the labels are missing.\n{advice}"
        )
    present = set(subfolders(folder))
    for name in sorted(present):
        others = present - {name}
        if len(others) > 1 and others <= set(subfolders(folder / name)):
            raise UserError(
                f"{folder / name} has a folder for every other class, so it looks like a second copy of the "
                f"data set. Remove it, or point data.root at it.\n{advice}"
            )
    if are_numbered_parts(names):
        _log.warning(
            "The classes in %s are %s, which look like parts of one set. %s", folder, abridge(names), advice
        )


def warn_of_odd_labels(classes: Sequence[str], examples: int) -> None:
    """Warns of classes that may mean no label, be one class spelt twice, or not be labels at all."""
    missing = [name for name in classes if name.lower() in _MISSING_LABELS]
    if missing:
        _log.warning("The classes include %s. If that means no label, remove its rows.", abridge(missing))

    spellings = collections.defaultdict(list)
    for name in classes:
        spellings[name.casefold().removesuffix(".0")].append(name)
    alike = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    if alike:
        _log.warning("These are taken for different classes: %s.", abridge(alike))

    if examples >= _MIN_ROWS_TO_JUDGE and 2 * len(classes) > examples:
        _log.warning(
            "%d training images have %d different labels, such as %s. If those are captions, measurements "
            "or ids, name the column of classes in data.label_columns.",
            examples,
            len(classes),
            abridge(classes),
        )
