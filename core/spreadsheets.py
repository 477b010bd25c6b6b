"""CSV files in which users' text stays text."""

import csv
import io
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from core.files import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _cell(value: Any) -> Any:
    """A spreadsheet takes a leading apostrophe to mean text, and would otherwise run a formula."""
    is_risky = isinstance(value, str) and (
        value.startswith(_FORMULA_STARTS) or value.lstrip().startswith("=")
    )
    return f"'{value}" if is_risky else value


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """The content of a CSV file."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _columns(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A list of names is one cell. Any other list or object has a column for each entry."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        yield name, "|".join(value)
    elif isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _columns(f"{name}_{number}", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _columns(f"{name}_{key}", item)
    else:
        yield name, value


def saving_csv(records: Iterable[dict[str, Any]], path: Path) -> Iterator[dict[str, Any]]:
    """Passes JSON objects on, and then writes them as a table. They wait on disk until the end."""
    header: dict[str, None] = {}
    with replacing(path) as draft, tempfile.TemporaryFile("w+", dir=draft.parent) as waiting:
        for record in records:
            row = dict(column for name, value in record.items() for column in _columns(name, value))
            header |= dict.fromkeys(row)
            waiting.write(json.dumps(row) + "\n")
            yield record
        waiting.seek(0)
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(csv_text([header]))
            for row in map(json.loads, waiting):
                file.write(csv_text([[row.get(name, "") for name in header]]))
