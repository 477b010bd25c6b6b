"""Parses the cells of a table of labels. A row's labels are their names, or None if it has none."""

import collections
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from core.data import history
from core.datasets.tables import Table
from core.errors import UserError, abridge

FLAGS = {"1": True, "true": True, "0": False, "false": False}
UNCERTAIN = ("", "-1")
MISSING = ("n/a", "#n/a", "nan", "null")  # "NA" may be North America.
_NAMED_SEPARATORS = {"space": " ", "comma": ",", "none": None}
_PLURAL_COLUMNS = ("labels", "classes", "tags")
_PYTHON_LIST_ENTRY = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s]+)""")
_GUARDED_FORMULA = re.compile(r"'\s*[-=+@]")

Labels = list[tuple[str, ...] | None]


def text_of(cell: Any) -> str:
    """A cell's text, without the apostrophe that keeps a spreadsheet from running it."""
    text = "" if cell is None else str(cell)
    return text[1:] if _GUARDED_FORMULA.match(text) else text


def plain(cell: Any) -> str:
    """The form in which flags and groups are compared: 1.0 is 1, and True is true."""
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", " ".join(text_of(cell).casefold().split()))


def flag(table: Table, row: int, key: str) -> bool:
    """The truth value of a cell such as 1, 0.0 or True."""
    cell = table.column(key)[row]
    if plain(cell) not in FLAGS:
        raise UserError(f"{table.where(row, key)}: expected 0 or 1, not {text_of(cell)!r}.")
    return FLAGS[plain(cell)]


def read_flag_columns(table: Table, keys: Sequence[str], uncertain: str) -> Labels:
    """Reads a 0/1 column for each class. `uncertain` is `data.uncertain_labels`."""
    names = [table.names[key] for key in keys]

    def is_positive(row: int, key: str) -> bool:
        cell = plain(table.column(key)[row])
        if cell not in UNCERTAIN:
            return flag(table, row, key)
        if not uncertain:
            raise UserError(
                f"{table.where(row, key)} is {cell or 'empty'}. If {abridge(names, 8)} are the classes, set "
                "data.uncertain_labels to negative or positive: that is what −1 then means, and an empty "
                "cell is negative. If they are not, set data.label_columns."
            )
        return cell == "-1" and uncertain == "positive"

    return [
        tuple(table.names[key] for key in keys if is_positive(row, key))
        if any(table.column(key)[row] is not None for key in keys)
        else None
        for row in range(len(table))
    ]


def read_label_column(table: Table, key: str, separator_name: str) -> tuple[Labels, bool]:
    """Reads cells that each have a label, a bracketed list, or labels between separators.

    Args:
        separator_name: `data.label_separator`: a character, "space", "comma", "none", or "" to detect it.

    Returns:
        The labels, and whether the cells are of a form that may hold several.
    """
    cells = table.column(key)
    texts = {text_of(cell) for cell in cells if cell is not None}
    are_bracketed = all(text.startswith("[") and text.endswith("]") for text in texts)
    are_lists = bool(texts) and are_bracketed and separator_name != "none"
    if separator_name:
        separator = _NAMED_SEPARATORS.get(separator_name, separator_name)
    else:
        separator = _detect_separator(table, key, texts)

    def labels_in(cell: object) -> tuple[str, ...] | None:
        if cell is None:
            return None
        if isinstance(cell, list):
            parts = [str(part) for part in cell]
        elif are_lists:
            parts = list_entries(str(cell))
        else:
            parts = text_of(cell).split(separator) if separator else [text_of(cell)]
        return tuple(dict.fromkeys(part.strip() for part in parts if part.strip()))

    has_lists = are_lists or any(isinstance(cell, list) for cell in cells)
    return [labels_in(cell) for cell in cells], has_lists or separator is not None


def list_entries(text: str) -> list[str]:
    """The entries of a list as JSON or Python prints it."""
    try:
        return [str(entry) for entry in json.loads(text)]
    except (ValueError, TypeError, RecursionError):
        return ["".join(groups) for groups in _PYTHON_LIST_ENTRY.findall(text[1:-1])]


def _detect_separator(table: Table, key: str, texts: Collection[str]) -> str | None:
    """What stands between a cell's labels, if anything. A mark may instead be part of a name."""
    if any(text.startswith("[") for text in texts):
        return None
    for name, mark in (("'|'", "|"), ("';'", ";"), ("comma", ","), ("space", " ")):
        parts_of = {text: [part.strip() for part in text.split(mark)] for text in texts}
        uses = collections.Counter(part for parts in parts_of.values() for part in set(parts))
        marked = {text: parts for text, parts in parts_of.items() if len(parts) > 1}
        # "cat dog" beside "cat" and "dog" combines two labels. "golden retriever" beside "poodle" does not.
        recurs = any if mark in "|;" else all
        combined = [text for text, parts in marked.items() if recurs(uses[part] > 1 for part in parts)]
        if combined and (mark in "|;" or key in _PLURAL_COLUMNS):
            return mark
        unclear = combined if mark == " " else marked
        if unclear:
            history.refuse(
                f"In {table.path}, column {table.names[key]}, {min(unclear)!r} may be one label or several. "
                f"Set data.label_separator to {name} for several, or to none for one."
            )
            return mark
    return None
