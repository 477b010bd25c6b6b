"""MATLAB's level-5 files, through SciPy."""

import math
from pathlib import Path

import numpy as np

from core.errors import CorruptFile
from core.limits import check_expansion

__all__ = ["read_variables"]


def read_variables(path: Path, *names: str) -> list[np.ndarray]:
    """The named arrays of real numbers. The format allows no reading in parts."""
    import scipy.io

    try:
        found = {name: (shape, kind) for name, shape, kind in scipy.io.whosmat(path)}
        for name in names:
            if name not in found or not found[name][1].startswith(("double", "single", "int", "uint")):
                raise ValueError(f"it has no array of numbers named {name}")
            check_expansion(path, 8 * math.prod(found[name][0]), "it")
        content = scipy.io.loadmat(path, variable_names=names)
        return [content[name] for name in names]
    except Exception as error:  # SciPy raises whatever a damaged file leads to.
        raise CorruptFile(
            f"Cannot read {path} as a MATLAB level-5 file: {str(error).rstrip('.')}."
        ) from error
