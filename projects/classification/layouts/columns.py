"""Works out which columns of a table have the files, labels, splits and groups.

A column goes by its key (`core.data.tables.column_key`), and by its name as written in messages.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from core.data import tables
from core.data.folders import split_named
from core.errors import UserError, abridge, suggest
from projects.classification.layouts.cells import Record, as_flag
from projects.classification.layouts.listing import TableOptions

_log = logging.getLogger(__name__)

# The usual names. Of the files' columns, the first that a table has is taken.
_FILE_COLUMNS = (
    "file filename file_name filepath filepaths file_path path image image_path image_name image_id imageid "
    "image_index img img_path img_name fname id id_code name"
).split()
_LABEL_COLUMNS = "label labels class classes class_name category tags target".split()
_CLASS_NUMBER_COLUMNS = ("class_id", "classid", "label_id", "category_id")
_SPLIT_COLUMNS = ("split", "set", "subset")
_GROUP_COLUMNS = ("group", "group_id")
_POSSIBLE_GROUPS = ("patient", "subject", "person", "lesion", "video", "study", "slide")
SPLIT_FLAGS = {
    "is_train": "train",
    "is_training": "train",
    "is_training_image": "train",
    "is_val": "val",
    "is_valid": "val",
    "is_validation": "val",
    "is_test": "test",
}
"""The 0/1 columns that put a row into a split."""


class Columns(NamedTuple):
    """The keys of a table's columns. Those that it lacks are empty.

    Attributes:
        labels: One column of labels, or a 0/1 column for each class.
        split: A column that names each row's split.
        split_flags: Those of `SPLIT_FLAGS`, in place of that.
    """

    file: str
    labels: list[str]
    split: str
    split_flags: list[str]
    group: str


def file_keys(options: TableOptions) -> list[str]:
    """The keys that the column of files may have. They also identify a table's header line."""
    return [tables.column_key(options.file_column)] if options.file_column else _FILE_COLUMNS


def has_usual_label_column(options: TableOptions, path: Path) -> bool:
    """Whether a table has a column with a name such as label or class."""
    return bool(_usual_label_columns(list(tables.columns(path, file_keys(options)))))


def find_columns(
    options: TableOptions,
    path: Path,
    names: Mapping[str, str],
    records: Sequence[Record],
    labels: list[str] | None,
    needs_labels: bool,
) -> Columns:
    """Finds the columns of the table at `path`, or raises a `UserError` that names the key to set.

    Args:
        names: Its columns' names, by their keys.
        labels: The keys of its label columns, if another table has settled them.
        needs_labels: False allows a table that only lists files.
    """
    file = _given_or_usual(path, names, options.file_column, _FILE_COLUMNS)
    if not file:
        raise UserError(f"{path} has no column of files with a usual name. Set data.file_column.")
    group = _given_or_usual(path, names, options.group_column, _GROUP_COLUMNS)
    given_labels = [tables.column_key(name) for name in options.label_columns]
    split = _split_column([key for key in names if key not in given_labels], records)
    split_flags = [] if split else [key for key in SPLIT_FLAGS if key in names and key not in given_labels]

    taken = {file, group, split, *split_flags}
    # pandas calls its row number "Unnamed: 0".
    others = [key for key in names if key not in taken and not key.startswith("unnamed")]
    if labels is None and not others and not needs_labels:
        labels = []
    elif labels is None and options.label_columns:
        labels = [_given(path, names, name) for name in options.label_columns]
    elif labels is None:
        labels = _label_columns(path, names, others, records)

    unused = [key for key in others if key not in labels]
    _log.info(
        "%s: files from the column %s, labels from %s.%s",
        path,
        names[file],
        abridge([names[key] for key in labels], 8) or "nowhere",
        f" Not used: {abridge([names[key] for key in unused], 8)}." if unused else "",
    )
    if needs_labels and not (group or split or split_flags):
        _warn_of_unused_groups(path, names, unused, records)
    return Columns(file, labels, split, split_flags, group)


def _given(path: Path, names: Mapping[str, str], name: str) -> str:
    key = tables.column_key(name)
    if key not in names:
        raise UserError(f"{path} has no column {name!r}.{suggest(name, names.values())}")
    return key


def _given_or_usual(path: Path, names: Mapping[str, str], given: str, usual: Sequence[str]) -> str:
    if given:
        return _given(path, names, given)
    return next((key for key in usual if key in names), "")


def _split_column(keys: Sequence[str], records: Sequence[Record]) -> str:
    """A column with a usual name, or else one whose cells name splits, or ""."""
    for key in _SPLIT_COLUMNS:
        if key in keys:
            return key
    for key in keys:
        if key in _LABEL_COLUMNS or not records:
            continue
        named = {split_named(cell) for cell in {str(record.cells.get(key)) for record in records}}
        # With two splits named, any other cell is an error to report, rather than a sign of another column.
        if None not in named or len(named - {None}) > 1:
            return key
    return ""


def _usual_label_columns(keys: Sequence[str]) -> list[str]:
    """Class names are preferred to class numbers."""
    named = [key for key in _LABEL_COLUMNS if key in keys]
    return named or [key for key in _CLASS_NUMBER_COLUMNS if key in keys]


def _label_columns(
    path: Path, names: Mapping[str, str], candidates: Sequence[str], records: Sequence[Record]
) -> list[str]:
    """The one column with a usual name, or else the only candidate, or else all of them if all are 0/1."""
    usual = _usual_label_columns(candidates)
    if len(usual) == 1:
        return usual
    candidates = [key for key in candidates if key not in _FILE_COLUMNS]
    are_flags = all(_holds_flags(key, records) for key in candidates)
    if len(candidates) == 1 or (candidates and are_flags):
        return candidates
    raise UserError(
        f"It is not clear which column of {path} has the labels: {abridge(list(names.values()), 12)}.\n"
        "Set data.label_columns to that one or, for a 0/1 column for each class, to all of those."
    )


def _holds_flags(key: str, records: Sequence[Record]) -> bool:
    return all(as_flag(record.cells[key]) is not None for record in records if key in record.cells)


def _warn_of_unused_groups(
    path: Path, names: Mapping[str, str], unused: Sequence[str], records: Sequence[Record]
) -> None:
    """A hold-out that divides one patient's images between training and validation flatters the model."""
    for key in unused:
        if key.removesuffix("id").removesuffix("_") not in _POSSIBLE_GROUPS:
            continue
        cells = [str(record.cells[key]) for record in records if key in record.cells]
        if len(set(cells)) < len(cells):
            _log.warning(
                "%s: some images share a %s. To keep them on one side of a hold-out, set data.group_column.",
                path,
                names[key],
            )
            return
