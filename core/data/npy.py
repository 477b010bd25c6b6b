"""NumPy's .npy files, each of one example."""

import io
import math
from pathlib import Path

import numpy as np

from core.data.packed import read_bytes

__all__ = ["read_npy"]


def read_npy(path: Path) -> np.ndarray:
    """The array, which may lie in an archive. Raises ValueError for pickles, or if the file is too short."""
    content = read_bytes(path)
    file = io.BytesIO(content)
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read_header = (
        np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    )
    shape, _, dtype = read_header(file)
    # Otherwise numpy would first allocate whatever a damaged header claims.
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > len(content) - file.tell():
        raise ValueError(f"it is too short for the shape {list(shape)}")
    return np.load(io.BytesIO(content))
