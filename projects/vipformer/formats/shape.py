"""What every parser gives."""

from typing import NamedTuple

import numpy as np

MOST_CHANNELS = 12
_NORMALS = ("nx", "ny", "nz", "normal_x", "normal_y", "normal_z")


class Shape(NamedTuple):
    """The file's points or vertices [V, 3 + further channels] in its order, and a mesh's surface.

    Attributes:
        triangles: Their corners [F, 3, 3]. A cloud has none.
    """

    vertices: np.ndarray
    triangles: np.ndarray = np.empty((0, 3, 3))


def from_columns(columns: dict[str, np.ndarray]) -> np.ndarray:
    """float64 [V, C] from named columns: x, y and z, then any normal, then the others in their order."""
    columns = {name.lower(): x for name, x in columns.items()}
    if not {"x", "y", "z"} <= columns.keys():
        raise ValueError(f"it has the fields {', '.join(columns)}, and not x, y and z")
    first = [columns.pop(name) for name in ("x", "y", "z", *_NORMALS) if name in columns]
    with np.errstate(invalid="ignore"):  # Unused fields may hold any bits, those of a signalling NaN too.
        return np.column_stack([*first, *columns.values()]).astype(np.float64)


def points_first(array: np.ndarray) -> np.ndarray:
    """float64 [V, C] from that, from [C, V] or from a batch of one."""
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim == 2 and 3 <= len(array) <= MOST_CHANNELS and array.shape[1] > max(9, len(array)):
        array = array.T
    is_table = array.ndim == 2 and 3 <= array.shape[1] <= max(MOST_CHANNELS, len(array) - 1)
    if not is_table or array.dtype.kind not in "fiu":
        raise ValueError(f"it is {array.dtype} {list(array.shape)}, not numbers [N, 3] or [3, N]")
    return np.array(array, np.float64)
