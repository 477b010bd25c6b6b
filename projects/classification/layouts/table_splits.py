"""The splits of a data set whose labels are in tables."""

import collections
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from core.data import Screen
from core.data.folders import FileList, split_in_name, splits_among
from core.data.images import IMAGE_SUFFIXES
from core.data.lookup import FileIndex
from core.errors import UserError, abridge
from projects.classification.layouts.class_names import warn_of_odd_labels
from projects.classification.layouts.listing import LabelledFiles, Listing, TableOptions
from projects.classification.layouts.tables import Row, Table, find_tables, read_tables, split_of
from projects.classification.layouts.unsplit import as_training_or_test
from projects.classification.spec import ImageSpec
from third_party import imagenet

_log = logging.getLogger(__name__)


def read_listed(
    options: TableOptions, paths: Sequence[Path], index: FileIndex, spec: ImageSpec | None, screen: Screen
) -> Listing:
    """Labels the images of `index` from the tables at `paths`. See `read_layout` for `spec` and `screen`."""
    root = index.root
    screen.layout = f"images in {root}, labelled by {' and '.join(path.name for path in paths)}"
    table = read_tables(options, root, paths)
    if spec:
        table = table._replace(multi_label=spec.get("multi_label", False))
    rows = _one_row_per_image(table, index, screen)
    rows_by_split = {split: [row for row in rows if row.split == split] for split in ("train", "val", "test")}

    if spec and spec.get("classes"):
        classes = list(spec["classes"])
    else:
        classes = list(table.classes) or _sorted_labels(rows_by_split["train"])
        warn_of_odd_labels(classes, len(rows_by_split["train"]))
    splits = {}
    for split, own_rows in rows_by_split.items():
        if own_rows:
            splits[split] = _labelled_files(root, own_rows, classes, table.multi_label)
    if list(splits) != ["train"]:
        _warn_of_placeholder_labels(rows_by_split["test"])
        return Listing(splits, classes, _training_groups(rows))

    signature = hashlib.sha256(splits["train"].files.packed.data).hexdigest()[:16]
    return as_training_or_test(Listing(splits, classes, _training_groups(rows)), signature, spec)


def read_flat_split(
    options: TableOptions, root: Path, folder: Path, classes: Sequence[str], screen: Screen
) -> LabelledFiles | None:
    """A flat val/ or test/ beside class folders, if a table labels it: ImageNet's, or one named for it."""
    table = _table_of_flat_split(options, root, folder)
    if all(row.labels is None for row in table.rows):
        return None
    # The files are looked up inside `folder`, and the table may give their paths from the root.
    inside = [row._replace(file=_after_folder(folder.name, row.file)) for row in table.rows]
    rows = _one_row_per_image(Table(inside), FileIndex(folder, IMAGE_SUFFIXES, "image"), screen)
    _warn_of_placeholder_labels(rows)
    return _labelled_files(folder, rows, classes, multi_label=False)


def _table_of_flat_split(options: TableOptions, root: Path, folder: Path) -> Table:
    split = split_in_name(folder.relative_to(root).parts[0])
    imagenet_table = imagenet.find_validation_table(folder) if split == "val" else None
    if imagenet_table:
        annotations = imagenet.read_labels(imagenet_table)
        return Table([Row(origin, image, [label], "val") for origin, image, label in annotations])
    paths = [path for path in find_tables(options, root) if split_of(root, path) == split]
    return read_tables(options, root, paths)


def _after_folder(name: str, path: str) -> str:
    """The part of `path` after the last folder called `name`, or all of it."""
    rooted = "/" + path.replace("\\", "/")
    return rooted.rpartition(f"/{name}/")[2] if f"/{name}/" in rooted else path


def _one_row_per_image(table: Table, index: FileIndex, screen: Screen) -> list[Row]:
    """The rows with their files' real paths, sorted by those. A split without any label is left out."""
    rows = _with_splits(table.rows, index)
    labelled_splits = {"train"} | {row.split for row in rows if row.labels is not None}
    by_file: dict[str, Row] = {}
    repeated = []
    for row in rows:
        if row.split not in labelled_splits:
            continue
        if not table.multi_label:
            _check_single_label(row)
        file = index.find(row.origin, row.file, split=row.split)
        row = row._replace(file=file, labels=row.labels or [])
        if file in by_file:
            if row.labels == by_file[file].labels:
                repeated.append(row.origin)
            row = _merged(by_file[file], row, table.multi_label)
        by_file[file] = row
    screen.pass_over("rows that repeat an earlier one", repeated)
    unlisted = (f"{index.root}/{path}" for path in index.paths if path not in by_file)
    screen.pass_over("images without a label in a table", unlisted, "--mode=predict can label them.")
    return [by_file[file] for file in sorted(by_file)]


def _check_single_label(row: Row) -> None:
    if not row.labels:
        raise UserError(f"{row.origin} has no label. Give it one, or remove it.")
    if len(row.labels) > 1:
        raise UserError(f"{row.origin} has several labels. Set data.multi_label.")


def _merged(earlier: Row, row: Row, multi_label: bool) -> Row:
    """One row for two of the same image, with the labels of both."""
    if (earlier.split, earlier.group) != (row.split, row.group):
        raise UserError(f"{row.origin}: {row.file} is in another split or group on {earlier.origin}.")
    if earlier.labels == row.labels:
        return earlier
    if not multi_label:
        raise UserError(
            f"{row.origin}: {row.file} has another label on {earlier.origin}. If an image has a row "
            "for each of its labels, set data.multi_label."
        )
    return row._replace(labels=(earlier.labels or []) + (row.labels or []))


def _with_splits(rows: Sequence[Row], index: FileIndex) -> list[Row]:
    """Where a table gives no split, a folder such as test/ around the image does. Otherwise it is train."""
    folder_names: set[str] = set()
    for path in index.paths:
        folder_names.update(path.split("/")[:-1])
    split_folders = splits_among(folder_names)

    def split_by_folder(row: Row) -> str:
        folders = index.find(row.origin, row.file, split="train").split("/")[:-1]
        return next((split_folders[folder] for folder in folders if folder in split_folders), "train")

    return [row if row.split else row._replace(split=split_by_folder(row)) for row in rows]


def _sorted_labels(rows: Sequence[Row]) -> list[str]:
    """The labels that occur: by their values if all are whole numbers, and otherwise as text."""
    found: set[str] = set()
    for row in rows:
        found.update(row.labels or ())
    names = sorted(found)
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    return names


def _labelled_files(
    root: Path, rows: Sequence[Row], classes: Sequence[str], multi_label: bool
) -> LabelledFiles:
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = np.zeros((len(rows), len(classes)), np.uint8) if multi_label else np.zeros(len(rows), np.int64)
    for position, row in enumerate(rows):
        for name in row.labels or ():
            if name not in class_indices:
                raise UserError(
                    f"{row.origin}: {name!r} is not among the training classes, {abridge(classes, 10)}."
                )
            if multi_label:
                labels[position, class_indices[name]] = 1
            else:
                labels[position] = class_indices[name]
    return LabelledFiles(FileList(root, (row.file for row in rows)), labels)


def _warn_of_placeholder_labels(rows: Sequence[Row]) -> None:
    """Competitions often fill their test table's label column with one value."""
    if len(rows) > 1 and all(row.labels == rows[0].labels for row in rows):
        _log.warning(
            "All %d images that are scored have the same label as %s. If that is a placeholder, their "
            "scores mean nothing: leave their table out with data.table.",
            len(rows),
            rows[0].origin,
        )


def _training_groups(rows: Sequence[Row]) -> np.ndarray | None:
    """Each training row's group, if there are any. Warns of groups that are in another split too."""
    splits_of_group = collections.defaultdict(set)
    for row in rows:
        if row.group:
            splits_of_group[row.group].add(row.split)
    leaked = [group for group, splits in splits_of_group.items() if "train" in splits and len(splits) > 1]
    if leaked:
        _log.warning("%d groups are both trained on and scored: %s.", len(leaked), abridge(leaked))
    groups = [row.group for row in rows if row.split == "train"]
    return np.array(groups) if any(groups) else None
