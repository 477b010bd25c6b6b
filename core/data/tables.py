"""Text files as people save them: in any common encoding, with any line ends."""

import codecs
import csv
import io
import itertools
import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from core.data.packed import open_file
from core.errors import UserError
from core.storage.atomic import read_json

__all__ = ["column_key", "columns", "encoding_of", "fields", "is_whole", "lines", "number", "records"]

_SPACED_NUMBERS = re.compile(r"(?:[-+]?\w+(?:,\d+)?(?:[eE][-+]\d+)?(?: +|$))++")
_UNDECODED = re.compile("[\udc80-\udcff]")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def encoding_of(path: Path) -> str:
    """UTF-16 if the file starts with its mark, else UTF-8 with or without one."""
    try:
        with open_file(path) as file:
            return "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number from 1."""
    try:
        with io.TextIOWrapper(open_file(path), encoding_of(path), "surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if not line.isascii() and _UNDECODED.search(line):
                    raise UserError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
                if text := line.strip():
                    yield number, text
    except UnicodeError as error:
        raise UserError(f"{path} starts as UTF-16 text, but is damaged or cut short.") from error


def fields(line: str) -> list[str]:
    """The non-empty cells of a line, between tabs, semicolons or commas, or else between spaces.

    Commas are decimal ones, and do not separate, where spaces do: "1,5 2,5" has two cells.
    """
    mark = "\t" if "\t" in line else ";" if ";" in line else None
    if mark is None and "," in line and not (" " in line and _SPACED_NUMBERS.fullmatch(line)):
        mark = ","
    if mark is None and '"' not in line:
        return line.split()
    return [cell for part in line.split(mark) if (cell := part.strip(' "'))]


def is_whole(cell: str) -> bool:
    """Whether a cell is digits alone, and few enough of them to fit an int64."""
    return cell.isdecimal() and len(cell) < 19


def column_key(name: str) -> str:
    """The form of a column's name that `records` gives: lower case, with "_" for spaces."""
    return name.strip().lower().replace(" ", "_")


def records(path: Path, landmarks: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of a delimited table, a JSON Lines file or a JSON list, each with where it is, for errors.

    Column names are lower-cased, with "_" for spaces, and empty cells are left out.

    Args:
        landmarks: Column names of which a table's header has at least one. Lines above it are titles.
    """
    if path.suffix.lower() not in _JSON_SUFFIXES:
        yield from _delimited(path, landmarks)
        return
    for origin, row in _json_rows(path):
        if not isinstance(row, dict):
            raise UserError(f"{origin}: expected a JSON object.")
        yield origin, {column_key(name): x for name, x in row.items() if x not in (None, "")}


def columns(path: Path, landmarks: Collection[str]) -> dict[str, str]:
    """The names of the columns as they are written, by their keys in `records`."""
    if path.suffix.lower() in _JSON_SUFFIXES:
        names = [name for _, row in _json_rows(path) if isinstance(row, dict) for name in row]
    else:
        line, mark = _header(path, landmarks)
        header = next(text for number, text in lines(path) if number == line)
        names = next(csv.reader([header], delimiter=mark, skipinitialspace=True))
    return {column_key(name): name.strip() for name in names if name.strip()}


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    if next(lines(path), (0, ""))[1].startswith("["):
        yield from ((f"{path}, record {row}", x) for row, x in enumerate(read_json(path, list), 1))
        return
    for place, (line, text) in enumerate(lines(path)):
        if place > 0 or re.search(r"[{}]", text):  # Otherwise it is a title.
            try:
                yield f"{path}, line {line}", json.loads(text)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, line {line}: expected a JSON object.") from error


def _header(path: Path, landmarks: Collection[str]) -> tuple[int, str]:
    """The header's line, and the mark between its cells."""
    for (line, text), mark in itertools.product(itertools.islice(lines(path), 10), ",;\t|"):
        names = [column_key(cell.strip('" ')) for cell in text.split(mark)]
        if len(names) > 1 and set(names) & set(landmarks):
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise UserError(f"{path}, line {line}: there are two columns named {twice[0]}.")
            return line, mark
    raise UserError(f"{path} has no header line with any of the columns {', '.join(landmarks)}.")


def _delimited(path: Path, landmarks: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    skipped, mark = _header(path, landmarks)
    last = max(line for line, _ in lines(path))
    # Read again as it stands, since a cell may span lines or be empty at either end of one.
    with path.open(encoding=encoding_of(path), newline="") as file:
        reader = csv.reader(itertools.islice(file, skipped - 1, None), delimiter=mark, skipinitialspace=True)
        try:
            names = [column_key(cell) for cell in next(reader)]
            for cells in reader:
                line = skipped - 1 + reader.line_num
                row = dict(zip(names, map(str.strip, cells), strict=False))
                if runaway := next((x for x in cells if "\n" in x and x.count(mark) >= len(names) - 1), None):
                    raise csv.Error(f"the quote before {runaway[:20]!r} is not closed on its own line")
                if any(cells[len(names) :]):
                    raise csv.Error(
                        f"{len(cells)} cells under {len(names)} columns. Quote any text with a {mark!r}"
                    )
                if line == last and any(cells) and any(names[len(cells) :]):
                    raise csv.Error("the last row lacks cells. The file may be cut short")
                if mark == "," and (unclear := next(filter(_THOUSANDS.fullmatch, row.values()), None)):
                    raise csv.Error(
                        f"the comma in {unclear} may mark thousands or decimals. Use a decimal point"
                    )
                if any(row.values()):
                    yield f"{path}, line {line}", {name: cell for name, cell in row.items() if cell}
        except csv.Error as error:
            raise UserError(f"{path}, line {skipped - 1 + reader.line_num}: {error}.") from error


def number(cell: Any) -> float:
    """A finite number, written with a decimal point or comma. Raises ValueError otherwise."""
    value = float(str(cell).replace(",", "."))
    if not math.isfinite(value):
        raise ValueError(f"{cell} is not finite")
    return value
