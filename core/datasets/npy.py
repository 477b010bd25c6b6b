"""NumPy's .npy files, read with bounds on what a damaged one can claim."""

import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from core.data.packed import read_bytes

_LARGEST_ROW_BYTES = 2**28


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the values are in column-major order, and their type."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def read_npy(path: Path) -> np.ndarray:
    """The array, which may lie in an archive. Raises ValueError for pickles, or if the file is too short."""
    content = read_bytes(path)
    file = io.BytesIO(content)
    shape, _, dtype = _header(file)
    # Otherwise numpy would first allocate whatever a damaged header claims.
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > len(content) - file.tell():
        raise ValueError(f"it is too short for the shape {list(shape)}")
    return np.load(io.BytesIO(content))


def read_rows(file: IO[bytes]) -> Iterator[np.ndarray]:
    """A stream's entries along axis 0, one at a time. Raises ValueError unless they are numbers."""
    shape, is_column_major, dtype = _header(file)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if dtype.kind not in "biuf" or not shape or not 0 < row_bytes <= _LARGEST_ROW_BYTES:
        raise ValueError(f"it holds an array of {dtype} with the shape {shape}")
    if is_column_major:  # Its rows are not stored one after another.
        yield from np.frombuffer(file.read(), dtype).reshape(shape, order="F")
        return
    for _ in range(shape[0]):
        yield np.frombuffer(file.read(row_bytes), dtype).reshape(shape[1:])
