"""Clouds as text, a point a line: .txt, .xyz and .pts."""

import io
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from core.data import tables
from core.data.packed import open_file
from core.errors import UserError
from projects.vipformer.formats.shape import MOST_CHANNELS, from_columns, points_first

_COMMENTS = ("#", "//")
_FEWEST_ROWS, _MOST_TITLES = 8, 4
_CAMERA_POSES = "rendering_metadata.txt"
"""ShapeNet's renderings come with this table, whose rows would pass for points."""


def _opened(path: Path) -> io.TextIOWrapper:
    # Comments come in any encoding, and only the numbers matter.
    return io.TextIOWrapper(open_file(path), tables.encoding_of(path), "replace")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with _opened(path) as file:
        for number, line in enumerate(file, 1):
            if text := line.strip():
                yield number, text


def _numbers(line: str) -> list[float] | None:
    try:
        return [float(cell.replace(",", ".")) for cell in tables.fields(line)]
    except ValueError:
        return None


def is_cloud_text(path: Path) -> bool:
    """Whether a .txt file starts as coordinates do, and not as notes, a list or a camera's matrix."""
    if path.name == _CAMERA_POSES:
        return False
    lines = (line for _, line in _lines(path) if not line.startswith(_COMMENTS))
    try:
        rows = [_numbers(line) for line in itertools.islice(lines, _FEWEST_ROWS + _MOST_TITLES)]
    except (UserError, UnicodeError):
        return False
    widths = [len(row) for row in rows if row is not None and len(row) >= 3]
    has_a_line_for_each_axis = len(widths) >= 3 and min(widths) > MOST_CHANNELS
    return len(widths) >= _FEWEST_ROWS or has_a_line_for_each_axis


def read_text(path: Path) -> np.ndarray:
    """[V, C], after any comments and header of names. A lone number counts the points that follow it."""
    lines = _lines(path)
    names: list[str] = []
    counts: list[float] = []
    for number, line in lines:
        row = _numbers(line)
        if row is None:
            names = [name.lower() for name in tables.fields(line.lstrip("#/ "))]
        elif len(row) >= 3:
            break
        elif len(row) == 1:
            counts = row
        else:
            raise ValueError(f"line {number} has {len(row)} numbers, and a point has three or more")
    else:
        raise ValueError("it has no line of three or more numbers")
    points = _quickly(path, number - 1, line, len(row))
    if points is None:
        points = np.array([row, *_further_rows(lines, len(row), counts)])
    if counts and sum(counts) != len(points):
        raise ValueError(f"it promises {sum(counts):g} points, but has {len(points)}")
    return _in_order(points, names)


def _quickly(path: Path, skipped: int, first: str, width: int) -> np.ndarray | None:
    """numpy's parser is far faster, for the files that it can read."""
    separator = "," if first.count(",") == width - 1 else None
    try:
        with _opened(path) as file, warnings.catch_warnings(action="ignore"):
            points = np.loadtxt(file, delimiter=separator, skiprows=skipped, ndmin=2)
    except ValueError:
        return None
    return points if points.shape[1] == width else None


def _further_rows(lines: Iterator[tuple[int, str]], width: int, counts: list[float]) -> Iterator[list[float]]:
    """Adds to `counts`, since a .pts file of several scans has one before each."""
    for number, line in lines:
        if line.startswith(_COMMENTS):
            continue
        row = _numbers(line) or []
        if len(row) == width:
            yield row
        elif len(row) == 1 and counts:
            counts += row
        else:
            raise ValueError(f"line {number} does not have {width} numbers, as those before it do")


def _in_order(points: np.ndarray, names: list[str]) -> np.ndarray:
    """Puts the coordinates first. Surveys and data frames start each line with its number, which goes last."""
    has_names = {"x", "y", "z"} <= set(names)
    if has_names and len(set(names)) == len(names) == points.shape[1]:
        return from_columns(dict(zip(names, points.T, strict=True)))
    if has_names and len(set(names)) == len(names) == points.shape[1] - 1 and _is_numbered(points):
        return from_columns(dict(zip(["", *names], points.T, strict=True)))
    points = points_first(points)
    return np.roll(points, -1, 1) if _is_numbered(points) else points


def _is_numbered(points: np.ndarray) -> bool:
    """Whether the first of four or more columns is a whole number that rises on every line."""
    first = points[:, 0]
    if points.shape[1] < 4 or len(points) < _FEWEST_ROWS:
        return False
    return bool((first == np.floor(first)).all() and (first[1:] > first[:-1]).all())
