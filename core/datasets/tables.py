"""Text files and tables as people save them: in UTF-8, UTF-16 or Windows-1252, with any separators."""

import csv
import dataclasses
import io
import itertools
import json
import logging
import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from core.data.packed import open_file, read_bytes
from core.errors import UserError, suggest

_log = logging.getLogger(__name__)
_USUAL_ENCODINGS = ("utf-8", "windows-1252")
# Words and numbers with decimal commas between spaces, perhaps after a file's name.
_SPACED_NUMBERS = re.compile(r"(?:[^\s,]+\.\w+ +)?(?:[-+]?\w+(?:,\d+)?(?:[eE][-+]\d+)?(?: +|$))++")
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_DELIMITERS = ",;\t|"
_LINES_SEARCHED_FOR_HEADER = 10
_INT64_DIGITS = 18


class NoHeader(UserError):
    """A text file has none of the columns that were looked for."""


def read_text(path: Path, encoding: str = "") -> tuple[str, str]:
    """A file's text, and the encoding that it was read in. `encoding` is `data.encoding`."""
    from bs4 import UnicodeDammit

    try:
        content = read_bytes(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    given = [encoding.lower()] if encoding else []
    decoded = UnicodeDammit(content, known_definite_encodings=given, user_encodings=list(_USUAL_ENCODINGS))
    text, used = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    is_expected = used in given if given else used in _USUAL_ENCODINGS or used.startswith("utf-")
    if content and (not is_expected or decoded.contains_replacement_characters or "\0" in text):
        raise UserError(
            f"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}, or it is damaged. "
            "Save it as UTF-8, or name its encoding in data.encoding."
        )
    if not used.startswith("utf-"):
        _log.info("%s is read as %s. data.encoding names another encoding.", path, used)
    return text, used


def lines(path: Path, encoding: str = "") -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number from 1."""
    return _lines_of(read_text(path, encoding)[0])


def _lines_of(text: str) -> Iterator[tuple[int, str]]:
    for line_number, line in enumerate(io.StringIO(text, newline=""), 1):
        if line.strip():
            yield line_number, line.strip()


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
    """The form in which a column's name is compared: lower case, with "_" for spaces."""
    return "_".join(name.lower().split())


@dataclasses.dataclass
class Table:
    """A table's cells, by the columns' keys. Only a column that is asked for can cause an error.

    Attributes:
        unit: What `places` count: "line", "record" or "row".
        names: The columns' names, as they are written.
        places: Where each row is in the file.
    """

    path: Path
    unit: str
    encoding: str = "utf-8"
    delimiter: str = ""
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    places: list[int] = dataclasses.field(default_factory=list)
    _cells: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    _repeated: set[str] = dataclasses.field(default_factory=set)

    def __len__(self) -> int:
        return len(self.places)

    def column(self, name: str) -> list[Any]:
        """A column's cells: text, JSON values, or None where one is empty."""
        key = column_key(name)
        if key not in self.names:
            raise UserError(f"{self.path} has no column {name!r}.{suggest(name, self.names.values())}")
        if key in self._repeated:
            raise UserError(f"{self.path} has two columns named {self.names[key]}.")
        return self._cells[key]

    def peek(self, key: str) -> list[Any]:
        """The same, to see whether a column is of use. Of two with one name, it is the first."""
        return self._cells[key]

    def where(self, row: int, key: str = "") -> str:
        """A row's or a cell's place, for errors."""
        column = f", column {self.names[key]}" if key else ""
        return f"{self.path}, {self.unit} {self.places[row]}{column}"

    def number(self, row: int, key: str) -> float:
        """A cell as a finite number, with a decimal point or comma."""
        cell = self.column(key)[row]
        if self.delimiter == "," and _THOUSANDS_OR_DECIMALS.fullmatch(str(cell)):
            raise UserError(f"{self.where(row, key)}: the comma in {cell} may mark thousands or decimals.")
        try:
            return number(cell)
        except ValueError as error:
            raise UserError(f"{self.where(row, key)}: expected a number, not {cell!r}.") from error

    def _add_column(self, name: str) -> list[Any]:
        """The list that takes its cells."""
        key = column_key(name)
        if key in self.names:
            self._repeated.add(key)
        elif key:
            self.names[key] = name.strip()
            return self._cells.setdefault(key, [None] * len(self))
        return []


def read_table(path: Path, landmarks: Collection[str], encoding: str = "") -> Table:
    """A delimited table, a JSON Lines file, a JSON list of objects, or a Parquet file, by its suffix.

    Args:
        landmarks: Column keys of which a header has at least one. Lines above it are titles.
        encoding: `data.encoding`.
    """
    if path.suffix.lower() == ".parquet":
        try:
            return _from_objects(Table(path, "row"), enumerate(open_parquet(path).read().to_pylist(), 1))
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {path}: {error}") from error
    text, encoding = read_text(path, encoding)
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return _delimited(Table(path, "line", encoding), text, landmarks)
    if text.lstrip().startswith("["):
        return _from_objects(Table(path, "record", encoding), enumerate(_parsed(text, str(path)), 1))
    numbered = list(_lines_of(text))
    if numbered and not re.search(r"[{}]", numbered[0][1]):  # A title.
        del numbered[0]
    objects = ((place, _parsed(line, f"{path}, line {place}")) for place, line in numbered)
    return _from_objects(Table(path, "line", encoding), objects)


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place}: expected JSON: {error}.") from error


def _from_objects(table: Table, objects: Iterable[tuple[int, Any]]) -> Table:
    for place, row in objects:
        if not isinstance(row, dict):
            raise UserError(f"{table.path}, {table.unit} {place}: expected a JSON object.")
        for name in row:
            if column_key(name) not in table.names:
                table._add_column(name)
        cells = {column_key(name): cell for name, cell in row.items() if cell != ""}
        for key, column in table._cells.items():
            column.append(cells.get(key))
        table.places.append(place)
    return table


def open_parquet(path: Path) -> Any:
    """pyarrow's `ParquetFile`."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"{path} needs pyarrow. Install it with: pip install 'purestep[parquet]'") from error
    try:
        return pyarrow.parquet.ParquetFile(open_file(path))
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _find_header(path: Path, text: str, landmarks: Collection[str]) -> tuple[int, str]:
    """The header's line number and the delimiter."""
    first_lines = list(itertools.islice(_lines_of(text), _LINES_SEARCHED_FOR_HEADER))
    for fewest_columns in (2, 1):
        for (line_number, line), delimiter in itertools.product(first_lines, _DELIMITERS):
            names = [column_key(cell.strip('" ')) for cell in line.split(delimiter)]
            if len(names) >= fewest_columns and not set(names).isdisjoint(landmarks):
                return line_number, delimiter
    raise NoHeader(f"{path} has no header line with any of the columns {', '.join(landmarks)}.")


def _delimited(table: Table, text: str, landmarks: Collection[str]) -> Table:
    header_line, table.delimiter = _find_header(table.path, text, landmarks)
    # The lines as they stand, since a cell may span lines or be empty at either end of one.
    rest = itertools.islice(io.StringIO(text, newline=""), header_line - 1, None)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # An unused cell may hold a whole mask.
    reader = csv.reader(rest, delimiter=table.delimiter, skipinitialspace=True)
    is_last_row_short = False
    try:
        names = next(reader)
        columns = [table._add_column(name) for name in names]
        for cells in reader:
            _check_cells(cells, len(names), table.delimiter)
            if any(map(str.strip, cells)):
                for column, cell in itertools.zip_longest(columns, cells[: len(names)], fillvalue=""):
                    column.append(cell.strip() or None)  # type: ignore[union-attr]
                table.places.append(header_line - 1 + reader.line_num)
                is_last_row_short = any(names[len(cells) :])
    except csv.Error as error:
        raise UserError(f"{table.path}, line {header_line - 1 + reader.line_num}: {error}.") from error
    if is_last_row_short and not text.endswith(("\n", "\r")):
        raise UserError(f"{table.where(-1)}: the last row lacks cells. The file may be cut short.")
    return table


def _check_cells(cells: list[str], count: int, delimiter: str) -> None:
    """Raises `csv.Error` for a row that is damaged."""
    for cell in cells:
        if "\n" in cell and cell.count(delimiter) >= count - 1:
            raise csv.Error(f"the quote before {cell[:20]!r} is not closed on its own line")
    if any(cells[count:]):
        raise csv.Error(f"{len(cells)} cells under {count} columns. Quote any text with a {delimiter!r}")
