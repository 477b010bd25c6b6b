"""Parses the cells of a table of labels."""

import collections
import json
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from core.data.folders import composed
from core.errors import UserError

_log = logging.getLogger(__name__)

_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_NAMED_SEPARATORS = {"space": " ", "comma": ",", "none": None}
_PLURAL_COLUMNS = ("labels", "classes", "tags")
_PYTHON_LIST_ENTRY = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s]+)""")


class Record(NamedTuple):
    """A table's row: its file and line, for errors, and its non-empty cells (text or JSON) by column key."""

    origin: str
    cells: dict[str, Any]


class LabelColumn(NamedTuple):
    """Each row's labels, or None if its cell is empty; and whether a row may have several."""

    labels: list[list[str] | None]
    multi_label: bool


def as_flag(cell: object) -> bool | None:
    """The truth value of a cell such as 1, 0.0 or True, or None if it is anything else."""
    return _FLAGS.get(str(cell).lower())


def required_flag(record: Record, key: str, name: str) -> bool:
    """The truth value in a row's column `key`, which an error calls `name`."""
    cell = record.cells.get(key, "")
    flag = as_flag(cell)
    if flag is None:
        raise UserError(f"{record.origin}: {name} is {cell!r}, but must be 0 or 1.")
    return flag


def read_flag_columns(records: Sequence[Record], classes: dict[str, str]) -> LabelColumn:
    """Reads a 0/1 column for each class. `classes` has the class names, by those columns' keys."""
    labels: list[list[str] | None] = []
    for record in records:
        if classes.keys().isdisjoint(record.cells):
            labels.append(None)
        else:
            labels.append([name for key, name in classes.items() if required_flag(record, key, name)])
    return LabelColumn(labels, any(row is not None and len(row) != 1 for row in labels))


def read_label_column(path: Path, records: Sequence[Record], key: str, separator_name: str) -> LabelColumn:
    """Reads a column whose cells each have a label, a bracketed list, or labels between separators.

    Args:
        separator_name: `data.label_separator`: a character, "space", "comma", "none", or "" to detect it.
    """
    cells = [record.cells.get(key) for record in records]
    texts = {str(cell) for cell in cells if cell is not None}
    are_bracketed = all(text.startswith("[") and text.endswith("]") for text in texts)
    are_lists = bool(texts) and are_bracketed and separator_name != "none"
    if separator_name:
        separator = _NAMED_SEPARATORS.get(separator_name, separator_name)
    else:
        separator = _detect_separator(path, key, texts)

    def labels_in(cell: object) -> list[str] | None:
        if cell is None:
            return None
        if isinstance(cell, list):
            parts = [str(part) for part in cell]
        elif are_lists:
            parts = _list_entries(str(cell))
        elif separator:
            parts = str(cell).split(separator)
        else:
            parts = [str(cell)]
        return list(dict.fromkeys(composed(part.strip()) for part in parts if part.strip()))

    return LabelColumn([labels_in(cell) for cell in cells], are_lists or separator is not None)


def _list_entries(text: str) -> list[str]:
    """The entries of a list as JSON or Python prints it."""
    try:
        return [str(entry) for entry in json.loads(text)]
    except (ValueError, RecursionError):
        return ["".join(groups) for groups in _PYTHON_LIST_ENTRY.findall(text[1:-1])]


def _detect_separator(path: Path, key: str, texts: Collection[str]) -> str | None:
    """What stands between a cell's labels, if anything. A space or a comma may instead be part of a name."""
    if any(text.startswith("[") for text in texts):
        return None
    for mark in "|;":
        if any(mark in text for text in texts):
            _warn_of_separator(path, repr(mark))
            return mark
    for name, mark in (("comma", ","), ("space", " ")):
        combinations = _combinations(texts, mark)
        if combinations and key in _PLURAL_COLUMNS:
            _warn_of_separator(path, name)
            return mark
        ambiguous = combinations
        if not ambiguous and mark == ",":
            ambiguous = [text for text in texts if mark in text]
        if ambiguous:
            raise UserError(
                f"In {path}, {min(ambiguous)!r} may be one label or several. Set data.label_separator to "
                f"{name} for several, or to none for one."
            )
    return None


def _combinations(texts: Collection[str], mark: str) -> list[str]:
    """The texts with several parts between `mark`s, each of which is also a part of another text.

    "cat dog" beside "cat" and "dog" is one. "golden retriever" beside "poodle" is not.
    """
    parts_of = {}
    uses = collections.Counter[str]()
    for text in texts:
        parts_of[text] = [part.strip() for part in text.split(mark)]
        uses.update(set(parts_of[text]))
    found = []
    for text, parts in parts_of.items():
        if len(parts) > 1 and all(uses[part] > 1 for part in parts):
            found.append(text)
    return found


def _warn_of_separator(path: Path, name: str) -> None:
    _log.warning("%s: each %s separates two labels. If not, set data.label_separator=none.", path, name)
