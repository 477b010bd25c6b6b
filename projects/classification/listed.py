"""The splits of a folder whose labels are in tables."""

import collections
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, Spec
from core.data.folders import FileList, split_in_name, splits_among
from core.data.images import IMAGE_SUFFIXES
from core.data.lookup import FileIndex
from core.errors import UserError, abridge
from projects.classification.label_tables import Row, Table, find_tables, read_tables, split_of
from third_party import imagenet

_log = logging.getLogger(__name__)
_MISSING = ("-1", "?", "n/a", "na", "nan", "null")


class Listed(NamedTuple):
    """Each split's files and their labels, [N] or [N, C]; the classes; and each training image's group."""

    splits: dict[str, tuple[FileList, np.ndarray]]
    classes: list[str]
    groups: np.ndarray | None


def read_listed(
    config: ConfigDict, root: Path, spec: Spec | None, screen: Screen
) -> tuple[Listed, Spec] | None:
    """The splits and what they add to the spec, or None if the labels are the folders' names."""
    paths = find_tables(config, root)
    if not paths:
        if config.data.table:
            raise UserError(f"data.table: {root} has no {config.data.table}.")
        return None
    index = FileIndex(root, IMAGE_SUFFIXES, "image")
    if not config.data.table and _has_class_folders(index.paths):
        if unused := [x.relative_to(root) for x in paths if split_of(root, x) in ("", "train")]:
            _log.warning(
                "The folders of %s name the classes. To use %s instead, set data.table.", root, unused[0]
            )
        return None
    screen.layout = f"images in {root}, labelled by {' and '.join(path.name for path in paths)}"
    table = read_tables(config, root, paths)
    if spec:
        table = table._replace(multi_label=spec.get("multi_label", False))
    rows = _labelled_rows(table, index, screen)
    named = {name for row in rows if row.split == "train" for name in row.labels or ()}
    classes = list((spec or {}).get("classes", ())) or table.columns or _in_order(named)
    _warn_of_odd_labels(classes)
    splits = {}
    for split in ("train", "val", "test"):
        if own := [row for row in rows if row.split == split]:
            splits[split] = (
                FileList(root, (row.file for row in own)),
                _numbers(own, classes, table.multi_label),
            )
    if list(splits) != ["train"]:
        return Listed(splits, classes, _groups(rows)), {}
    # A table without splits is what a run trained on, unless weights are being scored on another one.
    names = hashlib.sha256(splits["train"][0].packed.data).hexdigest()[:16]
    if spec is None or spec.get("unsplit") == names:
        return Listed(splits, classes, _groups(rows)), {"unsplit": names}
    return Listed({"test": splits["train"]}, classes, None), {}


def read_flat_split(
    config: ConfigDict, root: Path, folder: Path, classes: Sequence[str], screen: Screen
) -> tuple[FileList, np.ndarray] | None:
    """A flat val/ or test/ beside class folders, if a table labels it: ImageNet's, or one named for it."""
    split = split_in_name(folder.relative_to(root).parts[0])
    if split == "val" and (path := imagenet.find_validation_table(folder)):
        rows = [Row(origin, file, [label], split, "") for origin, file, label in imagenet.read_labels(path)]
        table = Table(rows, False, [])
    elif paths := [path for path in find_tables(config, root) if split_of(root, path) == split]:
        table = read_tables(config, root, paths)._replace(multi_label=False)
    else:
        return None
    if all(row.labels is None for row in table.rows):
        return None
    rows = _labelled_rows(table, FileIndex(folder, IMAGE_SUFFIXES, "image"), screen)
    return FileList(folder, (row.file for row in rows)), _numbers(rows, classes, multi_label=False)


def _has_class_folders(paths: Sequence[str]) -> bool:
    """Whether the images, leaving aside those that are held out, lie in more than one folder."""
    folders = {path.rpartition("/")[0] for path in paths}
    return sum(not {"val", "test"} & set(map(split_in_name, folder.split("/"))) for folder in folders) > 1


def _labelled_rows(table: Table, index: FileIndex, screen: Screen) -> list[Row]:
    """The rows with their files' paths, sorted by those. A test split may be without any label."""
    rows = _with_splits(table.rows, index)
    has_labels = {row.split for row in rows if row.labels is not None} | {"train"}
    by_file: dict[str, Row] = {}
    for row in (row for row in rows if row.split in has_labels):
        if not table.multi_label and len(row.labels or ()) != 1:
            problem = (
                "several labels. Set data.multi_label"
                if row.labels
                else "no label. Give it one, or remove it"
            )
            raise UserError(f"{row.origin} has {problem}.")
        row = row._replace(file=index.find(row.origin, row.file, split=row.split), labels=row.labels or [])
        earlier = by_file.setdefault(row.file, row)
        if (earlier.split, earlier.group) != (row.split, row.group):
            raise UserError(f"{row.origin}: {row.file} is in another split or group on {earlier.origin}.")
        if earlier.labels != row.labels:
            if not table.multi_label:
                raise UserError(
                    f"{row.origin}: {row.file} has another label on {earlier.origin}. If an image has a row "
                    "for each of its labels, set data.multi_label."
                )
            by_file[row.file] = row._replace(labels=[*(earlier.labels or ()), *(row.labels or ())])
    unlisted = (f"{index.root}/{path}" for path in index.paths if path not in by_file)
    screen.pass_over("images without a label in a table", unlisted, "--mode=predict can label them.")
    return [by_file[file] for file in sorted(by_file)]


def _with_splits(rows: Sequence[Row], index: FileIndex) -> list[Row]:
    """Where a table gives no split, a folder such as test/ around the image does. Otherwise it is train."""
    splits = splits_among({folder for path in index.paths for folder in path.split("/")[:-1]})

    def split_by_folder(row: Row) -> str:
        folders = index.find(row.origin, row.file, split="train").split("/")[:-1]
        return next((splits[folder] for folder in folders if folder in splits), "train")

    return [row if row.split else row._replace(split=split_by_folder(row)) for row in rows]


def _warn_of_odd_labels(classes: Sequence[str]) -> None:
    if missing := [name for name in classes if name.lower() in _MISSING]:
        _log.warning("The classes include %s. If that means no label, remove its rows.", abridge(missing))
    spellings = collections.defaultdict(list)
    for name in classes:
        spellings[name.casefold().removesuffix(".0")].append(name)
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        _log.warning("These are taken for different classes: %s.", abridge(alike))


def _in_order(names: set[str]) -> list[str]:
    """Whole numbers by their values, and anything else as text."""
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else sorted(names)


def _numbers(rows: Sequence[Row], classes: Sequence[str], multi_label: bool) -> np.ndarray:
    numbers = {name: label for label, name in enumerate(classes)}
    flags = np.zeros((len(rows), len(classes) if multi_label else 0), np.uint8)
    labels = np.zeros(len(rows), np.int64)
    for place, row in enumerate(rows):
        for name in row.labels or ():
            if name not in numbers:
                raise UserError(
                    f"{row.origin}: {name!r} is not among the training classes, {abridge(classes, 10)}."
                )
            if multi_label:
                flags[place, numbers[name]] = 1
            labels[place] = numbers[name]
    return flags if multi_label else labels


def _groups(rows: Sequence[Row]) -> np.ndarray | None:
    splits = collections.defaultdict(set)
    for row in rows:
        splits[row.group].add(row.split)
    if divided := [group for group, found in splits.items() if group and "train" in found and len(found) > 1]:
        _log.warning("%d groups are both trained on and scored: %s.", len(divided), abridge(divided))
    trained = [row.group for row in rows if row.split == "train"]
    return np.array(trained) if any(trained) else None
