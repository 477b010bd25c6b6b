"""Finds and reads tables of labels: each image's file, its label or labels, and maybe a split and a group."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from core.data import tables
from core.data.folders import composed, files_in, split_in_name, split_named, splits_among, subfolders
from core.errors import UserError
from projects.classification.layouts import cells
from projects.classification.layouts.cells import LabelColumn, Record
from projects.classification.layouts.columns import SPLIT_FLAGS, Columns, file_keys, find_columns
from projects.classification.layouts.listing import TableOptions
from third_party import imagenet


class Row(NamedTuple):
    """An image in a table.

    Attributes:
        origin: The table and line, for errors.
        file: As the table gives it.
        labels: None if the table gives none.
        split, group: Empty if the table gives none.
    """

    origin: str
    file: str
    labels: list[str] | None
    split: str
    group: str = ""


class Table(NamedTuple):
    """The rows of one or more tables.

    Attributes:
        multi_label: Whether an image may have several labels.
        classes: The class names, if each has a 0/1 column. Otherwise empty.
        label_keys: The keys of the columns that the labels came from.
    """

    rows: list[Row]
    multi_label: bool = False
    classes: Sequence[str] = ()
    label_keys: Sequence[str] = ()


def find_tables(options: TableOptions, root: Path) -> list[Path]:
    """Those of `data.table`, or else the tables with a column of files in `root`, or else in its splits."""
    if options.table:
        if (root / options.table).is_file():
            return [root / options.table]
        paths = [root / name for name in options.table.split(",")]
        return paths if all(path.is_file() for path in paths) else []
    found = _tables_in(options, root)
    if not found:
        for name in splits_among(subfolders(root)):
            found += _tables_in(options, root / name)
    return found


def _tables_in(options: TableOptions, folder: Path) -> list[Path]:
    found = []
    for path in files_in(folder, "*.csv", "*.tsv", "*.jsonl", "*.ndjson"):
        # The labels in a competition's sample submission are placeholders.
        is_foreign = "submission" in path.name.lower() or path.name in imagenet.TABLES
        if not is_foreign and _has_file_column(options, path):
            found.append(path)
    return found


def _has_file_column(options: TableOptions, path: Path) -> bool:
    keys = file_keys(options)
    try:
        return any(key in keys for key in tables.columns(path, keys))
    except UserError:
        return False


def split_of(root: Path, table: Path) -> str:
    """The split that a table or its folder is named for, or ""."""
    folder = table.parent.name if table.parent != root else ""
    return split_in_name(table.stem) or split_in_name(folder) or ""


def read_tables(options: TableOptions, root: Path, paths: Sequence[Path]) -> Table:
    """Reads one table, or joins a table for each split."""
    by_split = {split_of(root, path): path for path in paths}
    are_unrelated = len(by_split) < len(paths) or ("" in by_split and not options.table)
    if len(paths) > 1 and are_unrelated:
        names = " and ".join(str(path.relative_to(root)) for path in paths)
        raise UserError(f"{root} has {names}. Choose one, or one for each split, with data.table.")

    read = []
    training_path = by_split.pop("train", None)
    if training_path:
        read.append(_read_table(options, training_path, "train"))
    for split, path in by_split.items():
        label_keys = _label_keys_like(options, path, training_path, read[0]) if training_path else None
        read.append(_read_table(options, path, split, label_keys))

    rows: list[Row] = []
    classes: list[str] = []
    for table in read:
        rows += table.rows
        classes += table.classes
    multi_label = options.multi_label
    if multi_label is None:
        multi_label = any(table.multi_label for table in read)
    return Table(rows, multi_label, list(dict.fromkeys(classes)))


def _label_keys_like(
    options: TableOptions, path: Path, training_path: Path, training: Table
) -> list[str] | None:
    """The training table's label columns that another table has, or None if it has columns of its own."""
    keys = tables.columns(path, file_keys(options)).keys()
    shared = [key for key in training.label_keys if key in keys]
    if shared and len(shared) < len(training.label_keys):
        missing = next(key for key in training.label_keys if key not in keys)
        raise UserError(f"{path} has no column {missing!r}, which is a class in {training_path}.")
    # A competition's test.csv has the columns of its train.csv, without the labels.
    if shared or keys <= tables.columns(training_path, file_keys(options)).keys():
        return shared
    return None


def _read_table(
    options: TableOptions, path: Path, default_split: str, label_keys: list[str] | None = None
) -> Table:
    names = tables.columns(path, file_keys(options))
    records = [Record(origin, row) for origin, row in tables.records(path, file_keys(options))]
    needs_labels = default_split not in ("val", "test")
    columns = find_columns(options, path, names, records, label_keys, needs_labels)

    classes = {}
    if len(columns.labels) > 1:
        classes = {key: composed(names[key]) for key in columns.labels}
        labels = cells.read_flag_columns(records, classes)
    elif columns.labels:
        separator = options.label_separator
        if not separator and options.multi_label is False:
            separator = "none"
        labels = cells.read_label_column(path, records, columns.labels[0], separator)
    else:
        labels = LabelColumn([None] * len(records), multi_label=False)

    rows = []
    for record, row_labels in zip(records, labels.labels, strict=True):
        for key in (columns.file, columns.group, columns.split):
            if key and key not in record.cells:
                raise UserError(f"{record.origin} has no {names[key]}.")
        file = str(record.cells[columns.file])
        group = str(record.cells[columns.group]) if columns.group else ""
        split = _split_of_record(record, columns, names) or default_split
        rows.append(Row(record.origin, file, row_labels, split, group))
    return Table(rows, labels.multi_label, list(classes.values()), columns.labels)


def _split_of_record(record: Record, columns: Columns, names: Mapping[str, str]) -> str:
    """The split that a row's cells give, or "" if the table has no such column."""
    if columns.split:
        cell = record.cells[columns.split]
        split = split_named(str(cell))
        if split is None:
            raise UserError(f"{record.origin}: the split {cell!r} is neither train, val nor test.")
        return split
    if not columns.split_flags:
        return ""
    flagged = [key for key in columns.split_flags if cells.required_flag(record, key, names[key])]
    if len(flagged) > 1:
        raise UserError(f"{record.origin} has both {names[flagged[0]]} and {names[flagged[1]]}.")
    if flagged:
        return SPLIT_FLAGS[flagged[0]]
    # A row without a flag is in the split that has no column.
    covered = {SPLIT_FLAGS[key] for key in columns.split_flags}
    for split in ("train", "test", "val"):
        if split not in covered:
            return split
    raise UserError(f"{record.origin} is in no split.")
