"""Token files that are too large for memory, as a source of packed windows."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike

from core.data.source import Batch, Content, Draw
from core.errors import UserError, first_line

PathLike = str | os.PathLike[str]
_HEADERS = (b"\x93NUMPY", b"PK\x03\x04")  # Those of np.save, and of np.savez and torch.save.


class TokenWindows:
    """Reads "tokens" [B, length + 1], in int64, from memory maps of files of token ids.

    The inputs are `tokens[:, :-1]` and the targets `tokens[:, 1:]`. Neighbouring windows share one token, so
    that an epoch predicts each token once. A window never spans two files, and the end of a file that does
    not fill one is left out.

    Args:
        paths: One file or several, each with its documents end to end: a .npy of one axis, or raw values.
        dtype: That of raw files, such as "uint16".
    """

    def __init__(
        self, paths: PathLike | Sequence[PathLike], length: int, dtype: DTypeLike | None = None
    ) -> None:
        self._paths = [Path(x) for x in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        self._length = length
        self._dtype = None if dtype is None else np.dtype(dtype)
        sizes = [len(self._mapped(path)) for path in self._paths]
        if length < 1 or max(sizes, default=0) <= length:
            raise UserError(f"No file has the {length + 1:,} tokens of a window of length {length}.")
        self._starts = np.cumsum([0, *(max(0, size - 1) // length for size in sizes)])

    def _mapped(self, path: Path) -> np.ndarray:
        """A new map for each read, so that the pages that were read do not stay in the process's memory."""
        is_raw = path.suffix.lower() != ".npy"
        if is_raw and self._dtype is None:
            raise UserError(f'{path} does not say the type of its tokens. Give it, as in dtype="uint16".')
        try:
            if is_raw and _has_header(path):
                raise ValueError("they follow a header. Write them with tofile, or to a file named .npy.")
            tokens = np.memmap(path, str(self._dtype), "r") if is_raw else np.load(path, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"Cannot read the tokens of {path}: {first_line(error)}") from error
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise UserError(f"{path} holds {tokens.dtype} {list(tokens.shape)}, and not one row of integers.")
        return tokens

    def _locate(self, index: int) -> tuple[Path, int]:
        number = int(self._starts.searchsorted(index, "right")) - 1
        return self._paths[number], (index - int(self._starts[number])) * self._length

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        places = list(map(self._locate, indices.tolist()))
        maps = {path: self._mapped(path) for path in dict(places)}
        windows = [maps[path][start : start + self._length + 1] for path, start in places]
        return {"tokens": torch.from_numpy(np.array(windows, np.int64))}

    def name(self, index: int) -> str:
        path, start = self._locate(index)
        return f"{path}, from token {start}"

    def identity(self) -> bytes:
        return f"{self._length}:{self._dtype}:{self._starts.tolist()}".encode()

    def contents(self) -> list[Content]:
        return [self.identity(), *self._paths]


def _has_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HEADERS[0])).startswith(_HEADERS)
