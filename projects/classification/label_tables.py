"""Labels from tables: each image's file, its label or labels, and maybe a split and a group."""

import collections
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from core.data import tables
from core.data.folders import composed, files_in, split_in_name, split_named, splits_among, subfolders
from core.errors import UserError, abridge, suggest
from third_party import imagenet

_log = logging.getLogger(__name__)
_FILE_COLUMNS = (
    *("file", "filename", "file_name", "filepath", "file_path", "path", "image", "image_path", "image_name"),
    *("image_id", "imageid", "img", "img_name", "fname", "id", "id_code", "name"),
)
_LABEL_COLUMNS = ("label", "labels", "class", "classes", "class_name", "category", "tags", "target")
_LIST_COLUMNS = ("labels", "classes", "tags")
_SPLIT_COLUMNS = ("split", "set", "subset")
_SPLIT_FLAGS = {"is_valid": "val", "is_val": "val", "is_test": "test"}
_GROUP_COLUMNS = ("group", "group_id")
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_SEPARATORS = {"space": " ", "comma": ",", "none": None}


class Row(NamedTuple):
    """An image of a table, whose line is `origin`. Where that is silent, `labels` is None and `split` ""."""

    origin: str
    file: str
    labels: list[str] | None
    split: str
    group: str


class Table(NamedTuple):
    """The rows, and whether an image may have several labels.

    Attributes:
        columns: The classes, if columns name them.
        sources: The keys of the columns that the labels came from.
    """

    rows: list[Row]
    multi_label: bool
    columns: list[str]
    sources: Sequence[str] = ()


def find_tables(config: ConfigDict, root: Path) -> list[Path]:
    """`data.table`, or else the tables with a column of files: the root's, or else its split folders'."""
    if config.data.table:
        return [path for path in [root / config.data.table] if path.is_file()]
    if found := _tables_in(config, root):
        return found
    return [path for name in splits_among(subfolders(root)) for path in _tables_in(config, root / name)]


def _tables_in(config: ConfigDict, folder: Path) -> list[Path]:
    found = files_in(folder, "*.csv", "*.tsv", "*.jsonl", "*.ndjson")
    found = [x for x in found if "submission" not in x.name.lower() and x.name not in imagenet.TABLES]
    return [path for path in found if _names_files(config, path)]


def split_of(root: Path, table: Path) -> str:
    """The split that a table or its folder is named for, or ""."""
    folder = table.parent.name if table.parent != root else ""
    return split_in_name(table.stem) or split_in_name(folder) or ""


def _landmarks(config: ConfigDict) -> Sequence[str]:
    return [tables.column_key(config.data.file_column)] if config.data.file_column else _FILE_COLUMNS


def _names_files(config: ConfigDict, path: Path) -> bool:
    try:
        return any(key in _landmarks(config) for key in tables.columns(path, _landmarks(config)))
    except UserError:
        return False


def read_tables(config: ConfigDict, root: Path, paths: Sequence[Path]) -> Table:
    """One table, or one for each split."""
    by_split = {split_of(root, path): path for path in paths}
    if len(paths) > 1 and ("" in by_split or len(by_split) < len(paths)):
        names = " and ".join(str(path.relative_to(root)) for path in paths)
        raise UserError(f"{root} has {names}. Choose one with data.table.")
    training = by_split.get("train")
    known = tables.columns(training, _landmarks(config)) if training else {}
    read = [_read(config, by_split.pop("train"), "train")] if training else []
    for split, path in by_split.items():
        # A competition's test.csv has the columns of its train.csv, less the labels.
        own = tables.columns(path, _landmarks(config))
        shared = [key for key in read[0].sources if key in own] if training else None
        read.append(_read(config, path, split, shared if own.keys() <= known.keys() or shared else None))
    rows = [row for table in read for row in table.rows]
    columns = list(dict.fromkeys(name for table in read for name in table.columns))
    multi_label = any(table.multi_label for table in read)
    if config.data.multi_label is not None:
        multi_label = config.data.multi_label
    return Table(rows, multi_label, columns)


def _read(config: ConfigDict, path: Path, default_split: str, chosen: list[str] | None = None) -> Table:
    """One table. `chosen` are the keys of its label columns, if they are known."""
    names = tables.columns(path, _landmarks(config))
    # A column without a name is the row number that pandas writes.
    records = [
        (origin, {k: x for k, x in row.items() if k})
        for origin, row in tables.records(path, _landmarks(config))
    ]
    file = _column(path, names, config.data.file_column, _FILE_COLUMNS)
    group = _column(path, names, config.data.group_column, _GROUP_COLUMNS)
    split = _split_column(config, names, records)
    others = [key for key in names if key not in (file, group, split) and not key.startswith("unnamed")]
    if chosen is None:
        is_unlabelled = default_split in ("val", "test") and not others
        chosen = [] if is_unlabelled else _label_columns(config, path, names, others, records)
    if len(chosen) > 1:
        labels: list[Any] = [_from_flags(origin, record, chosen, names) for origin, record in records]
        multi_label = any(found is not None and len(found) != 1 for found in labels)
    elif chosen:
        labels, multi_label = _from_cells(
            config, path, chosen[0], [record.get(chosen[0]) for _, record in records]
        )
    else:
        labels, multi_label = [None] * len(records), False
    rows = []
    for (origin, record), found in zip(records, labels, strict=True):
        if file not in record or (group and group not in record):
            raise UserError(f"{origin} has no {names[group if file in record else file]}.")
        part = _split_in_cell(split, record[split]) if split in record else default_split
        if part is None:
            raise UserError(f"{origin}: the split {record[split]!r} is neither train, val nor test.")
        rows.append(Row(origin, str(record[file]), found, part, str(record.get(group, ""))))
    used = abridge([names[key] for key in chosen], 8) or "nowhere"
    _log.info("%s: files from the column %s, labels from %s.", path, names[file], used)
    classes = [composed(names[key]) for key in chosen] if len(chosen) > 1 else []
    return Table(rows, multi_label, classes, chosen)


def _split_column(
    config: ConfigDict, names: Mapping[str, str], records: Sequence[tuple[str, Mapping[str, Any]]]
) -> str:
    """The key of a column with a usual name, or else of one whose cells all name splits, or ""."""
    if usual := [key for key in (*_SPLIT_COLUMNS, *_SPLIT_FLAGS) if key in names]:
        return usual[0]
    labels = (*_LABEL_COLUMNS, *(tables.column_key(str(name)) for name in config.data.label_columns))
    for key in names:
        if key not in labels and records and all(split_named(str(row.get(key))) for _, row in records):
            return key
    return ""


def _split_in_cell(column: str, cell: Any) -> str | None:
    text = str(cell).lower()
    if column in _SPLIT_FLAGS and text in _TRUTH:
        return _SPLIT_FLAGS[column] if _TRUTH[text] else "train"
    return split_named(text)


def _column(path: Path, names: Mapping[str, str], given: str, usual: Sequence[str]) -> str:
    """The key of the column that the config gives, or else of the first usual one that there is, or ""."""
    if not given:
        return next((key for key in usual if key in names), "")
    if tables.column_key(given) not in names:
        raise UserError(f"{path} has no column {given!r}.{suggest(given, names.values())}")
    return tables.column_key(given)


def _label_columns(
    config: ConfigDict,
    path: Path,
    names: Mapping[str, str],
    others: Sequence[str],
    records: Sequence[tuple[str, Mapping[str, Any]]],
) -> list[str]:
    if config.data.label_columns:
        return [_column(path, names, str(name), ()) for name in config.data.label_columns]
    usual = [key for key in _LABEL_COLUMNS if key in others]
    if len(usual) == 1:
        return usual
    others = [key for key in others if key not in _FILE_COLUMNS]
    are_flags = all(str(record.get(key, 0)).lower() in _TRUTH for _, record in records for key in others)
    if others and (len(others) == 1 or are_flags):
        return others
    raise UserError(
        f"It is not clear which column of {path} has the labels: {abridge(list(names.values()), 12)}.\n"
        "Set data.label_columns to that one or, for a 0/1 column for each class, to all of those."
    )


def _from_flags(
    origin: str, record: Mapping[str, Any], columns: Sequence[str], names: Mapping[str, str]
) -> list[str] | None:
    if not any(key in record for key in columns):
        return None
    for key in columns:
        if str(record.get(key, "")).lower() not in _TRUTH:
            raise UserError(f"{origin}: {names[key]} is {record.get(key, '')!r}, but must be 0 or 1.")
    return [composed(names[key]) for key in columns if _TRUTH[str(record[key]).lower()]]


def _from_cells(config: ConfigDict, path: Path, column: str, cells: Sequence[Any]) -> tuple[list[Any], bool]:
    """Each cell's labels, and whether the cells are lists."""
    texts = {str(cell) for cell in cells if cell is not None}
    given = config.data.label_separator
    separator = _SEPARATORS.get(given, given) if given else _separator(path, column, texts)
    has_brackets = given != "none" and bool(texts) and all(text[0] + text[-1] == "[]" for text in texts)

    def labels_of(cell: Any) -> list[str] | None:
        if cell is None:
            return None
        if isinstance(cell, list):
            parts = [str(part) for part in cell]
        elif has_brackets:
            parts = _listed(cell)
        else:
            parts = str(cell).split(separator) if separator else [str(cell)]
        return list(dict.fromkeys(composed(part.strip()) for part in parts if part.strip()))

    return list(map(labels_of, cells)), bool(has_brackets or separator)


def _listed(cell: str) -> list[str]:
    """The entries of a list as JSON or Python prints it."""
    try:
        return [str(part) for part in json.loads(cell)]
    except (ValueError, RecursionError):
        return ["".join(match) for match in re.findall(r"""'([^']*)'|"([^"]*)"|([^,\s]+)""", cell[1:-1])]


def _separator(path: Path, column: str, texts: set[str]) -> str | None:
    """What stands between a cell's labels. A space or a comma may instead be part of one name."""
    if any(text.startswith("[") for text in texts):
        return None
    for mark in "|;":
        if any(mark in text for text in texts):
            return mark
    for name, mark in (("comma", ","), ("space", " ")):
        parts = [[part.strip() for part in text.split(mark)] for text in texts]
        uses = collections.Counter(part for each in parts for part in set(each))
        # "cat dog" beside "cat" and "dog" looks like two labels. "golden retriever" beside "poodle" does not.
        recurs = [each for each in parts if len(each) > 1 and all(uses[part] > 1 for part in each)]
        if recurs and column in _LIST_COLUMNS:
            _log.warning(
                "%s: each %s separates two labels. If not, set data.label_separator=none.", path, name
            )
            return mark
        if recurs or (name == "comma" and any(len(each) > 1 for each in parts)):
            example = min(mark.join(each) for each in recurs or parts if len(each) > 1)
            raise UserError(
                f"In {path}, {example!r} may be one label or several. Set data.label_separator to {name} for "
                "several, or to none for one."
            )
    return None
