"""Clouds as text with a point on each line: .txt, .xyz and .pts."""

import io
import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from core.data.packed import open_file
from core.datasets import tables
from projects.vipformer.configs import MAX_CHANNELS
from projects.vipformer.data.formats.shape import from_columns, points_first, text_encoding

_COMMENT_MARKS = ("#", "//")
_TRAILING_COMMENT = re.compile(r"\s+(#|//).*")
_MIN_ROWS = 8
"""Fewer rows of numbers in a .txt file are more likely a camera's matrix than a cloud."""
_MAX_HEADER_LINES = 4
_CAMERA_POSES = "rendering_metadata.txt"
"""ShapeNet's renderings come with this table, whose rows would pass for points."""


def is_cloud_text(path: Path) -> bool:
    """Whether a .txt file starts as coordinates do, and not as notes, a list or a camera's matrix."""
    if path.name == _CAMERA_POSES:
        return False
    lines = (line for _, line in _lines(path) if not line.startswith(_COMMENT_MARKS))
    try:
        rows = [_numbers(line) for line in itertools.islice(lines, _MIN_ROWS + _MAX_HEADER_LINES)]
    except (OSError, UnicodeError):
        return False
    widths = [len(row) for row in rows if len(row) >= 3]
    is_transposed = len(widths) >= 3 and min(widths) > MAX_CHANNELS
    return len(widths) >= _MIN_ROWS or is_transposed


def read_text(path: Path) -> np.ndarray:
    """float64 [V, C], with x, y and z first.

    Numbers are separated by spaces, tabs, commas or semicolons. Comments and a header of names may come
    first. A line with one number counts the points that follow it, as in .pts files.
    """
    names: list[str] = []
    promised = None
    rows: list[list[float]] = []
    table = None
    for number, line in _lines(path):
        row = _numbers(line)
        if rows:
            if len(row) == len(rows[0]):
                rows.append(row)
            elif len(row) == 1 and promised is not None:  # A file of several scans has a count before each.
                promised += row[0]
            elif not line.startswith(_COMMENT_MARKS):
                raise ValueError(f"line {number} does not have {len(rows[0])} numbers, as those before it do")
        elif len(row) >= 3:
            rows.append(row)
            if (table := _plain_table(path, number, line, len(row))) is not None:
                break
        elif len(row) == 2:
            raise ValueError(f"line {number} has 2 numbers, and a point has three or more")
        elif len(row) == 1:
            promised = row[0]
        elif re.match(r"[-+]?\d*\.\d", line):
            raise ValueError(f"line {number} starts as a point does, but is not all numbers")
        else:
            names = [name.lower() for name in tables.fields(line.lstrip("#/ "))]
    if not rows:
        raise ValueError("it has no line of three or more numbers")
    points = np.array(rows) if table is None else table
    if promised is not None and promised != len(points):
        raise ValueError(f"it promises {promised:g} points, but has {len(points)}")
    return _coordinates_first(points, names)


def _open(path: Path) -> io.TextIOWrapper:
    with open_file(path) as file:
        encoding = text_encoding(file.read(2))
    return io.TextIOWrapper(open_file(path), encoding, "replace")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers, and without comments at their ends."""
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            text = _TRAILING_COMMENT.sub("", line.strip())
            if text:
                yield number, text


def _numbers(line: str) -> list[float]:
    """The line's cells if they are all numbers, and otherwise nothing."""
    try:
        return [float(cell.replace(",", ".")) for cell in tables.fields(line)]
    except ValueError:
        return []


def _plain_table(path: Path, number: int, line: str, width: int) -> np.ndarray | None:
    """The points from that line on, if they are a plain table. numpy's parser is far faster than a loop."""
    separator = "," if line.count(",") == width - 1 else None
    try:
        with _open(path) as file, warnings.catch_warnings(action="ignore"):
            # With comments on, it would read Visual C's NaN, "1.#QNAN", as 1.
            points = np.loadtxt(file, delimiter=separator, comments=None, skiprows=number - 1, ndmin=2)
    except ValueError:
        return None
    return points if points.shape[1] == width else None


def _coordinates_first(points: np.ndarray, names: list[str]) -> np.ndarray:
    """Orders the columns by their names. Without any, only a column of row numbers moves, to the end."""
    has_names = {"x", "y", "z"} <= set(names) and len(set(names)) == len(names)
    if has_names and len(names) == points.shape[1] - 1 and _starts_with_row_numbers(points):
        names = ["", *names]  # pandas leaves its index unnamed.
    if has_names and len(names) == points.shape[1]:
        return from_columns(dict(zip(names, points.T, strict=True)))
    points = points_first(points)
    if _starts_with_row_numbers(points):
        return np.roll(points, -1, 1)
    return points


def _starts_with_row_numbers(points: np.ndarray) -> bool:
    """Whether the first of four or more columns is a whole number that rises on every line."""
    if points.shape[1] < 4 or len(points) < _MIN_ROWS:
        return False
    first = points[:, 0]
    return bool((first == np.floor(first)).all() and (first[1:] > first[:-1]).all())
