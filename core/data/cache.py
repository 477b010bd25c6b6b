"""Converts files that cannot be read at random into memory-mapped arrays, once."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from core import paths
from core.data import entries
from core.errors import RunError, UserError

__all__ = ["cached_arrays", "cached_folder", "mapped", "stamp", "take_rows"]

_VERSION = 1
_SMALLEST_READ = 64


class _Mapped(np.memmap):
    """A whole mapped file that is pickled as its path, so that a worker's copy costs nothing."""

    @property
    def is_whole(self) -> bool:
        return self.filename is not None and not isinstance(self.base, np.ndarray)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.is_whole:
            return np.asarray(self).__reduce_ex__(protocol)
        return mapped, (self.filename, self.dtype, self.shape)


def mapped(path: Path | str, dtype: Any, shape: Sequence[int]) -> np.ndarray:
    """A read-only view of a raw row-major file."""
    return _Mapped(path, dtype, "r", shape=tuple(shape)) if all(shape) else np.empty(shape, dtype)


def take_rows(array: np.ndarray, indices: np.ndarray, run: int = 1) -> np.ndarray:
    """A copy of the `run` rows that start at each of `indices` [n], as [n · run, ...].

    A whole mapped file is read directly, so that none of its pages stay resident.
    """
    if not (isinstance(array, _Mapped) and array.is_whole) or array.strides[0] * run < _SMALLEST_READ:
        return np.asarray(array[(indices[:, None] + np.arange(run)).ravel()])
    stride = array.strides[0]
    with Path(str(array.filename)).open("rb", buffering=0) as file:
        parts = [os.pread(file.fileno(), stride * run, stride * index) for index in indices.tolist()]
    return np.frombuffer(bytearray().join(parts), array.dtype).reshape(-1, *array.shape[1:])


def cache_folder(configured: str) -> Path:
    """`data.cache_dir`, or the user's cache folder if that is empty."""
    return paths.user_path(configured or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "purestep")


def stamp(files: Iterable[Path]) -> str:
    """A short hash that changes when any of the files is moved or modified."""
    digest = hashlib.sha256(bytes([_VERSION]))
    for path in files:
        digest.update(os.fsencode(os.path.realpath(path)))
        with contextlib.suppress(OSError):  # Its reader will say what is wrong with it.
            digest.update(f":{(facts := path.stat()).st_size}:{facts.st_mtime_ns}:".encode())
    return digest.hexdigest()[:16]


def cached_arrays(
    cache_dir: str,
    name: str,
    inputs: Iterable[Path],
    chunks: Callable[[], Iterable[Mapping[str, np.ndarray]]],
) -> dict[str, np.ndarray]:
    """Memory-mapped arrays, built on first use and again when an input file changes.

    Args:
        name: What the arrays are. It must cover every setting that `chunks` depends on.
        chunks: Yields rows to append to the named arrays, so that nothing need fit in memory.
    """
    label = f"{name}-{stamp(inputs)}"
    return _open(cached_folder(cache_dir, label, lambda draft: _write_arrays(draft, chunks())))


def cached_folder(cache_dir: str, name: str, write: Callable[[Path], None]) -> Path:
    """A folder of the cache, which `write` fills on first use, and again if it has been damaged."""
    folder = cache_folder(cache_dir) / name
    entries.remove_abandoned(folder.parent)
    if entries.is_whole(folder):
        return folder
    try:
        entries.build(folder, write)
    except OSError as error:
        if not entries.is_whole(folder):  # Otherwise another node finished the same work first.
            kind = UserError if error.errno in paths.MISTAKES else RunError
            raise kind(
                f"Cannot write the data cache in {folder.parent}: {error.strerror or error}. "
                "Set data.cache_dir to a writable folder with free space."
            ) from error
    return folder


def _open(folder: Path) -> dict[str, np.ndarray]:
    layout = json.loads((folder / "arrays.json").read_text())
    return {name: mapped(folder / f"{name}.bin", dtype, shape) for name, (dtype, shape) in layout.items()}


def _write_arrays(folder: Path, chunks: Iterable[Mapping[str, np.ndarray]]) -> None:
    layout: dict[str, tuple[str, list[int]]] = {}
    with contextlib.ExitStack() as stack:
        files: dict[str, BinaryIO] = {}
        for chunk in chunks:
            for name, rows in chunk.items():
                if name not in files:
                    files[name] = stack.enter_context((folder / f"{name}.bin").open("wb"))
                    layout[name] = (rows.dtype.str, [0, *rows.shape[1:]])
                dtype, shape = layout[name]
                if list(rows.shape[1:]) != shape[1:]:
                    raise ValueError(f"Rows of {name!r} changed shape from {shape[1:]} to {rows.shape[1:]}.")
                files[name].write(np.ascontiguousarray(rows, dtype).tobytes())
                shape[0] += len(rows)
    (folder / "arrays.json").write_text(json.dumps(layout))
