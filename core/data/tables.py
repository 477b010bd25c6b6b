"""Text files as people save them: in any common encoding, with any line ends."""

import codecs
import csv
import json
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from core.errors import UserError

__all__ = ["encoding_of", "lines", "number", "records"]


def encoding_of(path: Path) -> str:
    """UTF-16 if the file starts with its mark, else UTF-8 with or without one."""
    try:
        with path.open("rb") as file:
            return "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number from 1."""
    number = 0
    try:
        with path.open(encoding=encoding_of(path)) as file:
            for number, line in enumerate(file, 1):
                if text := line.strip():
                    yield number, text
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text, after line {number}. Save it as UTF-8.") from error


def _column(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def records(path: Path, landmarks: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The rows of a JSON Lines file or a delimited table, each with its line's number.

    Column names are lower-cased, with "_" for spaces, and empty cells are left out.

    Args:
        landmarks: Column names of which the header has at least one. Lines above it are titles.
    """
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        yield from _delimited(path, landmarks)
        return
    for line, text in lines(path):
        try:
            yield line, {_column(name): x for name, x in json.loads(text).items() if x not in (None, "")}
        except (ValueError, AttributeError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: expected a JSON object.") from error


def _delimited(path: Path, landmarks: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    numbered = list(lines(path))
    headers = (
        (place, mark, names)
        for place, (_, text) in enumerate(numbered[:10])
        for mark in ",;\t|"
        if len(names := [_column(x.strip('" ')) for x in text.split(mark)]) > 1
        and set(names) & set(landmarks)
    )
    if (header := next(headers, None)) is None:
        raise UserError(f"{path} has no header line with any of the columns {', '.join(landmarks)}.")
    place, mark, names = header
    # Read again as it stands, since a cell may span lines or be empty at a line's end.
    with path.open(encoding=encoding_of(path), newline="") as file:
        for _ in range(skipped := numbered[place][0]):
            next(file)
        reader = csv.reader(file, delimiter=mark, skipinitialspace=True)
        try:
            for cells in reader:
                if any(cells[len(names) :]):
                    raise csv.Error(
                        f"{len(cells)} cells under {len(names)} columns. Quote any text with a {mark!r}"
                    )
                if row := {
                    name: cell.strip() for name, cell in zip(names, cells, strict=False) if cell.strip()
                }:
                    yield skipped + reader.line_num, row
        except csv.Error as error:
            raise UserError(f"{path}, line {skipped + reader.line_num}: {error}.") from error


def number(cell: Any) -> float:
    """A finite number, written with a decimal point or comma. Raises ValueError otherwise."""
    value = float(str(cell).replace(",", "."))
    if not math.isfinite(value):
        raise ValueError(f"{cell} is not finite")
    return value
