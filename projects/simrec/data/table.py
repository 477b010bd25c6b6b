"""Reads a user's own table of expressions, or one table for each split. Each row is an example."""

import collections
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from core.data.folders import files_in, split_in_name, split_named, subfolders
from core.errors import UserError, abridge
from projects.simrec.data import doubts
from projects.simrec.data.referents import Annotations, ImageIndex, Referent
from projects.simrec.data.rows import EXPRESSION_COLUMNS, IMAGE_COLUMNS, Row, naming_errors, read_rows

_log = logging.getLogger(__name__)

LAYOUT = """\
  FOLDER/expressions.csv (or .jsonl), with image, expression, x, y, w, h, and optionally mask and split
  FOLDER/**/*.jpg"""
_TABLE_PATTERNS = ("*.csv", "*.tsv", "*.jsonl", "*.ndjson")


class _Table(NamedTuple):
    """A table's file.

    Attributes:
        split: The split that its name or its folder stands for, or "".
        folder: The split's folder under the root, if the table lies in one, and names files relative to it.
    """

    path: Path
    split: str
    folder: str = ""


class _Entry(NamedTuple):
    """A row's referent, with its split or "" if nothing states that."""

    split: str
    referent: Referent


def _split_of_word(word: str) -> str:
    """The split that a cell or a folder's name stands for: train, val, a name such as testA, or ""."""
    split = split_named(word)
    if split:
        return split
    if word.lower().startswith("test"):
        return "test" + word[len("test") :]
    return ""


def _split_of_file(path: Path) -> str:
    """The split in a name such as train.csv, refcoco_val.jsonl or refcoco_testA.json, or ""."""
    last_word = path.stem.rpartition("_")[2]
    if last_word in ("testA", "testB"):
        return last_word
    return split_in_name(path.stem) or ""


def _table_files(folder: Path, name: str) -> list[Path]:
    if name:
        return [folder / name] if (folder / name).is_file() else []
    # A .json file is as often something else, so it counts only where there is no other table.
    return files_in(folder, *_TABLE_PATTERNS) or files_in(folder, "*.json")


def tables_in(folder: Path, name: str = "") -> list[_Table]:
    """The tables in a folder, or else those in two or more of its split folders, such as train/metadata.csv.

    Args:
        name: The only file name that counts; empty for any.
    """
    paths = _table_files(folder, name)
    if len(paths) == 1:
        # A lone table may have a word such as "test" in its name for any reason.
        return [_Table(paths[0], split_named(paths[0].stem) or "")]
    if paths:
        return [_Table(path, _split_of_file(path)) for path in paths]

    found = []
    for subfolder in subfolders(folder):
        split = _split_of_word(subfolder)
        if split:
            found += [_Table(path, split, subfolder) for path in _table_files(folder / subfolder, name)]
    return found if len({table.folder for table in found}) > 1 else []


def _chosen_tables(root: Path, name: str) -> list[_Table]:
    """The only table, or one for each split, with the training one first."""
    found = tables_in(root, name)
    if not found:
        raise UserError(f"{root} has no {name or 'table of expressions'}. Lay it out as\n{LAYOUT}")
    splits = {table.split for table in found if table.split}
    if len(found) > 1 and len(splits) < len(found):
        names = " and ".join(str(table.path.relative_to(root)) for table in found)
        raise UserError(f"{root} has {names}. Choose one with data.table.")
    return sorted(found, key=lambda table: table.split != "train")


def _split_column(path: Path, rows: Sequence[Row]) -> str:
    """The column named split; or else one such as "set" that holds only names of splits; or else ""."""
    columns = dict.fromkeys(column for row in rows for column in row.cells)
    if "split" in columns:
        return "split"
    for column in columns:
        if column in (*IMAGE_COLUMNS, *EXPRESSION_COLUMNS, "mask"):
            continue
        splits = {_split_of_word(str(row.cells[column])) for row in rows if column in row.cells}
        if "" not in splits and "train" in splits and len(splits) > 1:
            _log.info("%s has no column named split. Taking its column %s for that.", path, column)
            return column
    return ""


def _stated_split(row: Row, column: str) -> str:
    """The split in a row's cell, or "" if that is empty."""
    if column not in row.cells:
        return ""
    word = str(row.cells[column])
    split = _split_of_word(word)
    if not split:
        raise UserError(
            f"{row.origin}: the split {word!r} is neither train, val, nor a name that starts with test."
        )
    return split


def _width_is_the_images(path: Path, rows: Sequence[Row], box_format: str) -> bool:
    """Whether the columns named width and height are the image's size, as opposed to the box's."""
    for row in rows:
        with naming_errors(row.origin):
            if row.has_other_width_than_box(box_format):
                _log.info("The width and height in %s are not the boxes', so they are the images'.", path)
                return True
    return False


def _read_entries(table: _Table, images: ImageIndex, box_format: str) -> list[_Entry]:
    rows = read_rows(table.path)
    split_column = _split_column(table.path, rows)
    width_is_the_images = _width_is_the_images(table.path, rows, box_format)
    if not box_format:
        listed = [row.numbers for row in rows if not row.named_format]
        in_columns = [row.numbers for row in rows if row.named_format == "xywh"]
        doubts.warn_of_box_format(table.path, listed, in_columns)

    entries = []
    for row in rows:
        split = _stated_split(row, split_column) if split_column else ""
        split = split or table.split
        with naming_errors(row.origin):
            names = [f"{table.folder}/{row.image()}", row.image()] if table.folder else [row.image()]
            referent = Referent(
                image=images.find(row.origin, *names, split=split),
                box=row.box(box_format),
                size=row.image_size(width_is_the_images),
                sentences=row.sentences(),
                mask=row.mask(images.root / table.folder),
                origin=row.origin,
            )
        entries.append(_Entry(split, referent))
    return entries


def _split_of_image(image: str) -> str:
    """The split that the nearest such folder above an image is named for, or ""."""
    for folder in Path(image).parents:
        split = split_named(folder.name)
        if split:
            return split
    return ""


def _with_splits_of_folders(entries: list[_Entry]) -> list[_Entry]:
    """Takes the splits from the images' folders, if those name both the training split and another."""
    by_folder = [_Entry(_split_of_image(entry.referent.image), entry.referent) for entry in entries]
    splits = {entry.split for entry in by_folder if entry.split}
    if "train" not in splits or len(splits) < 2:
        return entries
    _log.info("The table has no split column, so the images' folders give the splits.")
    return by_folder


def _warn_of_rows_without_split(entries: Sequence[_Entry]) -> None:
    unstated = [entry.referent.origin for entry in entries if not entry.split]
    if 0 < len(unstated) < len(entries):
        _log.warning("%d rows have no split, and are trained on: %s.", len(unstated), abridge(unstated))


def _unused_images(images: ImageIndex, entries: Sequence[_Entry]) -> list[str]:
    used = set()
    for _, referent in entries:
        used.add(os.path.normpath(images.root / referent.image))
        if isinstance(referent.mask, Path):
            used.add(os.path.normpath(referent.mask))
    return [name for name in images.paths if os.path.normpath(images.root / name) not in used]


def _unread_tables(root: Path, chosen: Sequence[_Table]) -> list[str]:
    """The files beside the chosen tables that are named for a split, such as test.json beside train.csv."""
    read_paths = {table.path for table in chosen}
    candidates = files_in(root, *_TABLE_PATTERNS, "*.json")
    return [path.name for path in candidates if path not in read_paths and _split_of_file(path)]


def read(root: Path, name: str = "", box_format: str = "") -> Annotations:
    """Reads the tables in `root`. A row whose split nothing states is for training.

    Args:
        name: The table's file. Empty: the only one, or one for each split.
        box_format: One of `BOX_FORMATS`. Empty: by the columns' names, and "xywh" for a list in one cell.
    """
    chosen = _chosen_tables(root, name)
    images = ImageIndex(root)
    entries = [entry for table in chosen for entry in _read_entries(table, images, box_format)]
    if not any(entry.split for entry in entries):
        entries = _with_splits_of_folders(entries)
    _warn_of_rows_without_split(entries)

    splits = collections.defaultdict(list)
    for split, referent in entries:
        splits[split or "train"].append(referent)
    names = ", ".join(str(Path(table.folder, table.path.name)) for table in chosen)
    passed_over = {
        "images that no row names": _unused_images(images, entries),
        "other tables": _unread_tables(root, chosen),
    }
    return Annotations(root, dict(splits), f"the table {names} in {root}", passed_over)
