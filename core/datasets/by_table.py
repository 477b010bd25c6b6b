"""Finds and reads tables of labels: each example's file and labels, and maybe its split and its group."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from core.data import history
from core.data.split_names import split_in_name, split_named
from core.datasets import cells, columns
from core.datasets.columns import CLASS_ORDER, FOLD, SPLIT_FLAGS, Columns
from core.datasets.manifest import Row
from core.datasets.scanning import TEXT_TABLE_SUFFIXES
from core.datasets.tables import NoHeader, Table, read_table
from core.errors import UserError
from core.paths import user_path

SUFFIXES = (*TEXT_TABLE_SUFFIXES, ".parquet")


@dataclasses.dataclass
class Listing:
    """The rows of one or more tables.

    Attributes:
        files: Each row's, as its table gives it.
        class_order: The classes, if the tables list them or have a column for each.
        is_manifest: Whether --mode=inspect wrote them, so that their labels need no guesses.
    """

    files: list[str] = dataclasses.field(default_factory=list)
    rows: list[Row] = dataclasses.field(default_factory=list)
    multi_label: bool = False
    class_order: list[str] = dataclasses.field(default_factory=list)
    is_manifest: bool = False


def named_tables(root: Path, names: str) -> list[Path]:
    """The files that `data.table` names, each under the root or else from here. Empty if one is missing."""

    def located(name: str) -> Path:
        return root / name if os.path.isfile(root / name) else user_path(name)

    for paths in ([located(names)], [located(name) for name in names.split(",")]):
        if all(map(os.path.isfile, paths)):
            return paths
    return []


def find_tables(root: Path, names: Sequence[str], options: ConfigDict) -> list[Table]:
    """Those of `data.table`, or else the tables with a column of files in `root`, or else in its splits.

    Args:
        names: The relative paths of the files that may be tables.
    """
    keys = columns.file_keys(options)
    if options.table:
        paths = named_tables(root, options.table)
        if not paths:
            raise UserError(f"data.table: there is no {options.table} here or in {root}.")
        return [read_table(path, [*keys, CLASS_ORDER], options.encoding) for path in paths]
    paths = [Path(name) for name in names if name.lower().endswith(SUFFIXES)]
    # The labels in a competition's sample submission are placeholders.
    paths = [path for path in paths if "submission" not in str(path).lower()]
    in_root = [path for path in paths if len(path.parts) == 1]
    in_splits = [path for path in paths if len(path.parts) == 2 and split_in_name(path.parts[0])]
    for candidates in (in_root, in_splits):
        tables = [table for path in candidates if (table := _with_file_column(root / path, keys, options))]
        if tables:
            return tables
    return []


def _with_file_column(path: Path, keys: Sequence[str], options: ConfigDict) -> Table | None:
    try:
        table = read_table(path, keys, options.encoding)
    except NoHeader:
        return None
    except UserError as error:
        history.refuse(f"{error}\nIf the file is no table of labels, set data.ignore={path.name}.")
        return None
    was_read = table.encoding.startswith("utf-") and len(table.names) > 1 and table.unit != "row"
    if history.current().is_legacy and not was_read:
        return None
    return table if any(key in table.names for key in keys) else None


def split_of(root: Path, table: Table) -> str:
    """The split that a table or its folder is named for, or ""."""
    folder = table.path.parent.name if table.path.parent.parent == root else ""
    return split_in_name(table.path.stem) or split_in_name(folder) or ""


def read_tables(
    root: Path, tables: Sequence[Table], options: ConfigDict, *, labelled: bool = True
) -> Listing:
    """Reads one table, or joins a table for each split. Unless `labelled`, any labels are not read."""
    by_split = {split_of(root, table): table for table in tables}
    if len(tables) > 1 and (len(by_split) < len(tables) or ("" in by_split and not options.table)):
        names = " and ".join(os.path.relpath(table.path, root) for table in tables)
        raise UserError(f"{root} has {names}. Choose one, or one for each split, with data.table.")
    listing = Listing()
    training = by_split.pop("train", None)
    label_keys: list[str] | None = None if labelled else []
    if training:
        found = columns.find_columns(training, options, label_keys)
        _add(listing, training, found, "train", options)
        label_keys = found.labels
    for split, table in by_split.items():
        own_keys = _label_keys_like(table, training, label_keys) if training and label_keys else label_keys
        _add(listing, table, columns.find_columns(table, options, own_keys), split, options)
    if options.multi_label is not None:
        listing.multi_label = options.multi_label
    return listing


def _label_keys_like(table: Table, training: Table, label_keys: list[str]) -> list[str] | None:
    """The training table's label columns that another table has, or None if it has columns of its own."""
    shared = [key for key in label_keys if key in table.names]
    if shared and shared != label_keys:
        missing = next(key for key in label_keys if key not in shared)
        raise UserError(f"{table.path} has no column {missing!r}, which is a class in {training.path}.")
    # A competition's test.csv has the columns of its train.csv, without the labels.
    return shared if shared or table.names.keys() <= training.names.keys() else None


def _add(listing: Listing, table: Table, found: Columns, split: str, options: ConfigDict) -> None:
    """Appends a table's rows. `split` is that of any that name none."""
    is_manifest = CLASS_ORDER in table.names
    listing.is_manifest |= is_manifest
    listing.files += map(cells.text_of, table.column(found.file))
    for row, names in enumerate(_labels(listing, table, found, options)):
        for key in (found.file, found.split, "" if is_manifest else found.group):
            if key and table.column(key)[row] is None:
                raise UserError(f"{table.where(row, key)} is empty.")
        group = table.column(found.group)[row] if found.group and options.group_column != "none" else None
        group = cells.text_of(group) if history.current().is_legacy else cells.plain(group)
        own_split = split_of_row(table, row, found) or split
        if is_manifest and options.get("folds") and FOLD in table.names and table.column(FOLD)[row]:
            own_split = "train"
        environment = cells.text_of(table.column(found.environment)[row]).strip() if found.environment else ""
        environment = "" if cells.plain(environment) in cells.MISSING else environment
        origin = table.where(row, next(iter(found.labels), ""))
        listing.rows.append(Row(names, own_split, group, origin, environment))


def _labels(listing: Listing, table: Table, found: Columns, options: ConfigDict) -> cells.Labels:
    """Each row's. What they show of the classes is noted in the listing."""
    if not found.labels:
        return [None] * len(table)
    if len(found.labels) > 1:
        labels = cells.read_flag_columns(table, found.labels, options.uncertain_labels)
        if options.uncertain_labels and any(names is not None for names in labels):
            labels = [names or () for names in labels]
        listing.class_order = listing.class_order or [table.names[key] for key in found.labels]
        listing.multi_label |= any(names is not None and len(names) != 1 for names in labels)
        return labels
    separator = options.label_separator or ("none" if options.multi_label is False else "")
    if CLASS_ORDER in table.names:
        listing.class_order = cells.list_entries(str(next(filter(None, table.column(CLASS_ORDER)), "[]")))
        # The classes are always listed if a name starts with a bracket, so any other such cell is a list.
        is_list = [str(x).startswith("[") and x not in listing.class_order for x in table.column("label")]
        separator = "" if any(is_list) else "none"
        if any(is_list) and not all(is_list):
            raise UserError(
                f"{table.where(is_list.index(True), 'label')} is a list of labels, but "
                f"{table.where(is_list.index(False))} has none. Write a list in every row, or in no row."
            )
    labels, may_be_several = cells.read_label_column(table, found.labels[0], separator)
    listing.multi_label |= may_be_several
    return labels


def split_of_row(table: Table, row: int, found: Columns) -> str:
    """The split that a row's cells give, or "" if the table has no such column."""
    if found.split:
        cell = table.column(found.split)[row]
        split = split_named(str(cell))
        if split is None:
            raise UserError(
                f"{table.where(row, found.split)}: the split {cell!r} is neither train, val nor test. "
                "If the column has no splits, set data.split_column=none."
            )
        return split
    if not found.split_flags:
        return ""
    flagged = [key for key in found.split_flags if cells.flag(table, row, key)]
    if len(flagged) > 1:
        first, second = (table.names[key] for key in flagged[:2])
        raise UserError(f"{table.where(row)} has both {first} and {second}.")
    if flagged:
        return SPLIT_FLAGS[flagged[0]]
    covered = {SPLIT_FLAGS[key] for key in found.split_flags}
    for split in ("train", "test", "val"):
        if split not in covered:  # A row without a flag is in the split that has no column.
            return split
    raise UserError(f"{table.where(row)} is in no split.")
