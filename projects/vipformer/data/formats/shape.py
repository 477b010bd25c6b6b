"""What every parser returns, and how a table of numbers becomes points."""

import codecs
from typing import NamedTuple

import numpy as np

from projects.vipformer.configs import MAX_CHANNELS

_LEADING_COLUMNS = ("x", "y", "z", "nx", "ny", "nz", "normal_x", "normal_y", "normal_z")
_USUAL_CHANNELS = 9
"""Coordinates, a normal and a colour. An array with no more columns than this is never transposed."""


class Shape(NamedTuple):
    """A cloud or a mesh.

    Attributes:
        vertices: The file's points [V, C] in its order: x, y and z, and then any further channels.
        triangles: A mesh's surface, as the corners [F, 3, 3] of its triangles. A cloud has none.
    """

    vertices: np.ndarray
    triangles: np.ndarray = np.empty((0, 3, 3))


def text_encoding(start: bytes) -> str:
    """That of a file of numbers, from its first bytes. Comments come in any encoding, and do not matter."""
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def from_columns(columns: dict[str, np.ndarray]) -> np.ndarray:
    """float64 [V, C] from named columns: x, y and z, then any normal, then the others in their order."""
    others = {name.lower(): column for name, column in columns.items()}
    if not {"x", "y", "z"} <= others.keys():
        raise ValueError(f"it has the fields {', '.join(others)}, and not x, y and z")
    leading = [others.pop(name) for name in _LEADING_COLUMNS if name in others]
    with np.errstate(invalid="ignore"):  # Unused fields may hold any bits, those of a signalling NaN too.
        return np.column_stack([*leading, *others.values()]).astype(np.float64)


def points_first(array: np.ndarray) -> np.ndarray:
    """float64 [V, C] from an array [V, C] or [C, V], or from a batch of one such."""
    problem = f"it is {array.dtype} {list(array.shape)}, not numbers [N, 3] or [3, N]"
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        raise ValueError(problem)
    rows, columns = array.shape
    if 3 <= rows <= MAX_CHANNELS and columns > max(_USUAL_CHANNELS, rows):
        return np.array(array.T, np.float64)
    # A table that is both wide and no taller than that is a picture or a batch, and not a cloud.
    if columns < 3 or (columns > MAX_CHANNELS and columns >= rows):
        raise ValueError(problem)
    return np.array(array, np.float64)
