"""Text files and tables as people save them: in UTF-8 or UTF-16, with any line ends and separators.

A byte-order mark says which encoding a file has, and without one it is UTF-8. Nothing is guessed: a short
table in a legacy code page has several readings, so it is refused with its line.
"""

import csv
import functools
import io
import itertools
import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import webencodings

from core.data.packed import open_file
from core.errors import UserError
from core.storage.atomic import read_json

__all__ = [
    "column_key",
    "columns",
    "decode",
    "encoding_of",
    "fields",
    "is_whole",
    "lines",
    "number",
    "raw_lines",
    "records",
]

_CHUNK_BYTES = 2**16
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # As "surrogateescape" marks one.
# Words and numbers with decimal commas between spaces, perhaps after a file's name.
_SPACED_NUMBERS = re.compile(r"(?:[^\s,]+\.\w+ +)?(?:[-+]?\w+(?:,\d+)?(?:[eE][-+]\d+)?(?: +|$))++")
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_DELIMITERS = ",;\t|"
_LINES_SEARCHED_FOR_HEADER = 10
_INT64_DIGITS = 18


def decode(content: bytes, errors: str = "strict") -> str:
    """The text of a file's bytes, without any byte-order mark. `errors` is as in `bytes.decode`."""
    return webencodings.decode(content, "utf-8", errors)[0]


def encoding_of(path: Path) -> str:
    """The `encoding` with which `open` reads a file as `decode` does: "utf-16" or "utf-8-sig"."""
    _, encoding = webencodings.iter_decode(_chunks(path), "utf-8")
    return "utf-8-sig" if encoding.name == "utf-8" else "utf-16"


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with open_file(path) as file:
            yield from iter(functools.partial(file.read, _CHUNK_BYTES), b"")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def raw_lines(path: Path, errors: str = "strict") -> Iterator[str]:
    """Every line of a file with its line end, read a piece at a time. `errors` is as in `bytes.decode`."""
    texts, _ = webencodings.iter_decode(_chunks(path), "utf-8", errors)
    pending: list[str] = []
    for text in texts:
        pending.append(text)
        if "\n" in text or "\r" in text:
            # The last line may go on in the next piece, if only with the "\n" of a "\r\n".
            *complete, last = io.StringIO("".join(pending), newline="")
            yield from complete
            pending = [last]
    yield from io.StringIO("".join(pending), newline="")


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number from 1."""
    try:
        for line_number, line in enumerate(raw_lines(path, "surrogateescape"), 1):
            if not line.isascii() and _UNDECODED_BYTE.search(line):
                raise UserError(
                    f"{path}, line {line_number}: this is not UTF-8 text. Save the file as UTF-8."
                )
            text = line.strip()
            if text:
                yield line_number, text
    except UnicodeError as error:
        raise UserError(f"{path} starts as UTF-16 text, but is damaged or cut short.") from error


def fields(line: str) -> list[str]:
    """The non-empty cells of a line, between tabs, semicolons or commas, or else between spaces.

    Commas are decimal ones, and do not separate, where spaces do: "1,5 2,5" has two cells.
    """
    delimiter = _delimiter_of(line)
    if delimiter is None and '"' not in line:
        return line.split()
    cells = [part.strip(' "') for part in line.split(delimiter)]
    return [cell for cell in cells if cell]


def _delimiter_of(line: str) -> str | None:
    """None stands for white space, as in `str.split`."""
    if "\t" in line:
        return "\t"
    if ";" in line:
        return ";"
    if "," not in line:
        return None
    has_decimal_commas = " " in line and _SPACED_NUMBERS.fullmatch(line) is not None
    return None if has_decimal_commas else ","


def is_whole(cell: str) -> bool:
    """Whether a cell is digits alone, and few enough of them to fit an int64."""
    return cell.isdecimal() and len(cell) <= _INT64_DIGITS


def number(cell: Any) -> float:
    """A finite number, written with a decimal point or comma. Raises ValueError otherwise."""
    value = float(str(cell).replace(",", "."))
    if not math.isfinite(value):
        raise ValueError(f"{cell} is not finite")
    return value


def column_key(name: str) -> str:
    """The form of a column's name that `records` gives: lower case, with "_" for spaces."""
    return name.strip().lower().replace(" ", "_")


def records(path: Path, landmarks: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of a delimited table, a JSON Lines file or a JSON list.

    Args:
        path: The file. Its suffix tells JSON from a delimited table.
        landmarks: Column names of which a table's header has at least one. Lines above it are titles.

    Yields:
        Where the row is, for error messages; and its non-empty cells by `column_key`.
    """
    if path.suffix.lower() not in _JSON_SUFFIXES:
        yield from _delimited_rows(path, landmarks)
        return
    for origin, row in _json_rows(path):
        if not isinstance(row, dict):
            raise UserError(f"{origin}: expected a JSON object.")
        yield origin, {column_key(name): cell for name, cell in row.items() if cell not in (None, "")}


def columns(path: Path, landmarks: Collection[str]) -> dict[str, str]:
    """The names of the columns as they are written, by their keys in `records`."""
    names: list[str] = []
    if path.suffix.lower() in _JSON_SUFFIXES:
        for _, row in _json_rows(path):
            if isinstance(row, dict):
                names.extend(row)
    else:
        header = _find_header(path, landmarks)
        names = next(csv.reader([header.text], delimiter=header.delimiter, skipinitialspace=True))
    return {column_key(name): name.strip() for name in names if name.strip()}


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    first_number, first_text = next(lines(path), (0, ""))
    if first_text.startswith("["):
        for record_number, row in enumerate(read_json(path, list), 1):
            yield f"{path}, record {record_number}", row
        return
    for line_number, text in lines(path):
        is_title = line_number == first_number and not re.search(r"[{}]", text)
        if is_title:
            continue
        origin = f"{path}, line {line_number}"
        try:
            yield origin, json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{origin}: expected a JSON object.") from error


class _Header(NamedTuple):
    line_number: int
    text: str
    delimiter: str


def _find_header(path: Path, landmarks: Collection[str]) -> _Header:
    first_lines = list(itertools.islice(lines(path), _LINES_SEARCHED_FOR_HEADER))
    for line_number, text in first_lines:
        for delimiter in _DELIMITERS:
            names = [column_key(cell.strip('" ')) for cell in text.split(delimiter)]
            if len(names) < 2 or set(names).isdisjoint(landmarks):
                continue
            repeated = [name for name in names if name and names.count(name) > 1]
            if repeated:
                raise UserError(f"{path}, line {line_number}: there are two columns named {repeated[0]}.")
            return _Header(line_number, text, delimiter)
    raise UserError(f"{path} has no header line with any of the columns {', '.join(landmarks)}.")


def _delimited_rows(path: Path, landmarks: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    header = _find_header(path, landmarks)
    title_lines = header.line_number - 1
    last_line = max(line_number for line_number, _ in lines(path))
    # The lines as they stand, since a cell may span lines or be empty at either end of one.
    table = itertools.islice(raw_lines(path), title_lines, None)
    reader = csv.reader(table, delimiter=header.delimiter, skipinitialspace=True)
    try:
        names = [column_key(cell) for cell in next(reader)]
        for cells in reader:
            line_number = title_lines + reader.line_num
            _check_cells(cells, names, header.delimiter, is_last=line_number == last_line)
            row = dict(zip(names, map(str.strip, cells), strict=False))
            if any(row.values()):
                yield f"{path}, line {line_number}", {name: cell for name, cell in row.items() if cell}
    except csv.Error as error:
        raise UserError(f"{path}, line {title_lines + reader.line_num}: {error}.") from error


def _check_cells(cells: list[str], names: list[str], delimiter: str, *, is_last: bool) -> None:
    """Raises `csv.Error` for a row that is damaged, or that has two readings."""
    for cell in cells:
        swallows_a_row = "\n" in cell and cell.count(delimiter) >= len(names) - 1
        if swallows_a_row:
            raise csv.Error(f"the quote before {cell[:20]!r} is not closed on its own line")
    if any(cells[len(names) :]):
        raise csv.Error(f"{len(cells)} cells under {len(names)} columns. Quote any text with a {delimiter!r}")
    if is_last and any(cells) and any(names[len(cells) :]):
        raise csv.Error("the last row lacks cells. The file may be cut short")
    if delimiter == ",":
        for cell in map(str.strip, cells):
            if _THOUSANDS_OR_DECIMALS.fullmatch(cell):
                raise csv.Error(f"the comma in {cell} may mark thousands or decimals. Use a decimal point")
