"""MATLAB's level-5 files, through SciPy."""

import math
from pathlib import Path

import numpy as np

from core.errors import CorruptFile
from core.limits import check_expansion

_NUMERIC_CLASSES = ("double", "single", "int", "uint")
_BYTES_PER_DOUBLE = 8


def read_variables(path: Path, *names: str) -> list[np.ndarray]:
    """The numeric arrays of these names, each read whole. Raises `CorruptFile` if one is missing."""
    import scipy.io

    try:
        variables = scipy.io.whosmat(path)
        shapes = {name: shape for name, shape, kind in variables if kind.startswith(_NUMERIC_CLASSES)}
        for name in names:
            if name not in shapes:
                raise ValueError(f"it has no array of numbers named {name}")
            check_expansion(path, _BYTES_PER_DOUBLE * math.prod(shapes[name]), "it")
        content = scipy.io.loadmat(path, variable_names=names)
        return [content[name] for name in names]
    except Exception as error:  # SciPy raises whatever a damaged file leads to.
        reason = str(error).rstrip(".")
        raise CorruptFile(f"Cannot read {path} as a MATLAB level-5 file: {reason}.") from error
