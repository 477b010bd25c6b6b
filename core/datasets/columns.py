"""Works out which columns of a table have the files, labels, splits and groups.

A column goes by its key: see `core.datasets.tables.column_key`. `options` are the config's `data`.
"""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from core.data import history
from core.data.environments import ENVIRONMENT
from core.data.images import IMAGE_SUFFIXES
from core.data.split_names import group_fields, split_named, words_of
from core.datasets.cells import FLAGS, UNCERTAIN, plain
from core.datasets.tables import Table, column_key
from core.errors import UserError, abridge, suggest

_log = logging.getLogger(__name__)

# The usual names. Of the files' columns, the first that a table has is taken.
_FILE_COLUMNS = (
    "file filename file_name filepath filepaths file_path path image image_path image_name image_id imageid "
    "image_index img img_path img_name fname image_file image_filename img_file id id_code name"
).split()
_LABEL_COLUMNS = "label labels class classes class_name category tags target".split()
_CLASS_NUMBER_COLUMNS = ("class_id", "classid", "label_id", "category_id")
# Under these names, one cell such as train is enough to show a column of splits.
_SPLIT_COLUMNS = ("set", "subset", "partition", "phase", "usage", "stage", "fold", "dataset")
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
CLASS_ORDER = "class_order"
"""The column that marks a manifest.csv. One cell lists the classes, unless they are the labels, sorted."""
FOLD = "fold"
"""The column in which a manifest.csv marks the rows that are val only by `data.folds`."""


class Columns(NamedTuple):
    """The keys of a table's columns. Those that it lacks are empty.

    Attributes:
        labels: One column of labels, or a 0/1 column for each class.
        split_flags: Those of `SPLIT_FLAGS`, in place of `split`.
    """

    file: str
    labels: list[str]
    split: str
    split_flags: list[str]
    group: str
    environment: str = ""


def file_keys(options: ConfigDict) -> list[str]:
    """The keys that the column of files may have. They also identify a table's header line."""
    return [column_key(options.file_column)] if options.file_column else _FILE_COLUMNS


def usual_label_columns(keys: Sequence[str]) -> list[str]:
    """Those with a name such as label. Class names are preferred to class numbers."""
    named = [key for key in _LABEL_COLUMNS if key in keys]
    return named or [key for key in _CLASS_NUMBER_COLUMNS if key in keys]


def find_columns(table: Table, options: ConfigDict, labels: list[str] | None = None) -> Columns:
    """Finds the columns, or raises a `UserError` that names the key to set.

    Args:
        labels: The keys of the label columns, if those are settled.
    """
    if CLASS_ORDER in table.names:
        group = _in_manifest(table, options.group_column, _group_column(table, list(table.names)))
        environment = ENVIRONMENT if ENVIRONMENT in table.names else ""
        environment = _in_manifest(table, options.get("environment_column", ""), environment)
        return Columns("file", ["label"], "split", [], group, environment)
    file = next((key for key in file_keys(options) if key in table.names), "")
    if not file:
        raise UserError(f"{table.path} has no column of files with a usual name. Set data.file_column.")
    if file in ("id", "name") and not options.file_column and not _has_file_names(table, file):
        for key in filter(functools.partial(_has_file_names, table), table.names):
            history.refuse(
                f"In {table.path}, either {table.names[file]} or {table.names[key]} may give the files. "
                "Set data.file_column."
            )
    if labels is None and options.label_columns:
        labels = [_given(table, str(name)) for name in options.label_columns]
    environment = _given(table, options.get("environment_column") or "none")
    free = [key for key in table.names if key not in (file, environment, *(labels or ()))]
    split = _given(table, options.split_column) if options.split_column else _split_column(table, free)
    split_flags = [] if split or options.split_column else [key for key in SPLIT_FLAGS if key in free]
    # pandas calls its row number "Unnamed: 0".
    free = [key for key in free if key not in (split, *split_flags) and not key.startswith("unnamed")]
    groupers = [*free, environment] if environment else free  # A patient may be an environment too.
    group = _given(table, options.group_column) if options.group_column else _group_column(table, groupers)
    if labels is None:
        labels = _label_columns(table, [key for key in free if key != group], options)
    uses = {"files": [file], "labels": labels, "splits": [split, *split_flags], "groups": [group]}
    uses["environments"] = [environment]
    found = [
        f"{use} from {abridge([table.names[key] for key in keys if key], 8)}"
        for use, keys in uses.items()
        if any(keys)
    ]
    _log.info("%s, in %s: %s.", table.path, table.encoding, "; ".join(found))
    return Columns(file, labels, split, split_flags, group, environment)


def has_other_columns(table: Table, found: Columns) -> bool:
    """Whether any column is left that may have labels."""
    taken = {found.split, found.group, found.environment, *found.split_flags, *_FILE_COLUMNS}
    return any(key not in taken and not key.startswith("unnamed") for key in table.names)


def _has_file_names(table: Table, key: str) -> bool:
    """Whether a column starts with a picture's file name. One that does not may be a mere row number."""
    first = str(next(filter(None, table.peek(key)), "")).lower()
    return "://" not in first and first.endswith(tuple(IMAGE_SUFFIXES))


def _given(table: Table, name: str) -> str:
    if name == "none":
        return ""
    table.column(name)
    return column_key(name)


def _in_manifest(table: Table, name: str, usual: str) -> str:
    """A key may still name a column of the table that the manifest was made from, which is now `usual`."""
    is_misspelt = suggest(column_key(name), table.names.keys() - {usual, "file", "label", "split"})
    is_renamed = usual and name != "none" and column_key(name) not in table.names and not is_misspelt
    return usual if not name or is_renamed else _given(table, name)


def _split_column(table: Table, keys: Sequence[str]) -> str:
    """The column named split, or else one whose cells name splits, or ""."""
    if "split" in keys:
        return "split"
    usual = ("set", "subset") if history.current().is_legacy else _SPLIT_COLUMNS
    for key in sorted(keys, key=lambda key: key not in usual):
        named = {split_named(cell) for cell in set(map(str, table.peek(key)))}
        # With two splits named, any other cell is an error to report, rather than a sign of another column.
        fewest = 1 if key in usual or None not in named else 2
        if key not in _LABEL_COLUMNS and len(named - {None}) >= fewest:
            return key
    for key in keys:
        # Without a column of labels, a 0/1 column named train is a class.
        is_flag = split_named(key) and usual_label_columns(list(table.names)) and _has_flags(table, key)
        if (is_flag or "split" in words_of(key)) and SPLIT_FLAGS.keys().isdisjoint(keys):
            history.refuse(
                f"In {table.path}, column {table.names[key]} may give the splits. If so, write train, val or "
                "test in it. If not, set data.split_column=none."
            )
    return ""


def _has_flags(table: Table, key: str) -> bool:
    cells = set(map(plain, table.peek(key)))
    return cells <= {*FLAGS, *UNCERTAIN} and cells != {""}


def _group_column(table: Table, keys: Sequence[str]) -> str:
    """The column that names the widest kind of group, or "". It is refused if another one is wider."""
    if history.current().is_legacy:
        return next((key for key in ("group", "group_id") if key in keys), "")
    found = group_fields(keys)
    if not usual_label_columns(list(table.names)):  # Among 0/1 columns, person is a class.
        found = [key for key in found if not (key.isalpha() and _has_flags(table, key))]
    for other in found[1:]:
        pairs = set(zip(map(plain, table.peek(found[0])), map(plain, table.peek(other)), strict=True))
        if 1 < len({wide for _, wide in pairs} - {""}) < len({own for own, _ in pairs}) == len(pairs):
            raise UserError(
                f"In {table.path}, each {table.names[other]} has several of {table.names[found[0]]}. Name "
                "the column whose examples must stay on one side in data.group_column."
            )
    return found[0] if found else ""


def _label_columns(table: Table, keys: Sequence[str], options: ConfigDict) -> list[str]:
    """The one column with a usual name, or else the only candidate, or else those of 0 and 1."""
    usual = usual_label_columns(keys)
    candidates = [key for key in keys if key not in (*_FILE_COLUMNS, FOLD)]
    if len(usual) == 1 or len(candidates) < 2:
        return usual or candidates
    flags = [key for key in candidates if _has_flags(table, key)]
    has_uncertain = any(plain(cell) in UNCERTAIN for key in flags for cell in table.peek(key))
    # Such columns need data.uncertain_labels, and so are not taken for the labels unless the user agrees.
    if flags == candidates or (len(flags) > 1 and not usual and (has_uncertain or options.uncertain_labels)):
        return flags
    names = abridge(list(table.names.values()), 12)
    raise UserError(
        f"It is not clear which column of {table.path} has the labels: {names}.\n"
        "Set data.label_columns to that one or, for a 0/1 column for each class, to all of those."
    )
