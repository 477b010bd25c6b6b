"""Converts files that cannot be read at random into memory-mapped arrays, once.

A folder in this cache appears whole or not at all, and is checked each time that it is used.
"""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from core import paths
from core.errors import RunError, UserError
from core.files import sync

_VERSION = 1
_SMALLEST_READ_BYTES = 64  # Below this, a system call for each row costs more than it saves.

_log = logging.getLogger(__name__)
_MANIFEST = ".manifest.json"
_LOCK = ".lock"
_DRAFT_PREFIX = ".partial-"
_SECONDS_UNTIL_ABANDONED = 3600


class _Mapped(np.memmap):
    """A whole mapped file that is pickled as its path, so that a worker's copy costs nothing."""

    @property
    def is_whole(self) -> bool:
        return self.filename is not None and not isinstance(self.base, np.ndarray)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.is_whole:
            return np.asarray(self).__reduce_ex__(protocol)
        return mapped, (self.filename, self.dtype, self.shape)


def mapped(path: Path | str, dtype: DTypeLike, shape: Sequence[int]) -> np.ndarray:
    """A read-only memory map of a file that holds raw values in row-major order."""
    if 0 in shape:  # An empty file cannot be mapped.
        return np.empty(shape, dtype)
    return _Mapped(path, dtype, "r", shape=tuple(shape))


def take_rows(array: np.ndarray, indices: np.ndarray, run: int = 1) -> np.ndarray:
    """Copies rows out of an array. A whole `mapped` file is read directly, so that no pages stay resident.

    Args:
        array: [N, ...].
        indices: [n], the first row of each run.
        run: The number of consecutive rows to take from each index on.

    Returns:
        [n · run, ...].
    """
    row_bytes = array.strides[0]
    if not (isinstance(array, _Mapped) and array.is_whole) or row_bytes * run < _SMALLEST_READ_BYTES:
        return np.asarray(array[(indices[:, None] + np.arange(run)).ravel() if run > 1 else indices])
    with Path(str(array.filename)).open("rb", buffering=0) as file:
        parts = [os.pread(file.fileno(), row_bytes * run, row_bytes * index) for index in indices.tolist()]
    return np.frombuffer(bytearray().join(parts), array.dtype).reshape(-1, *array.shape[1:])


def blocks_of(array: np.ndarray, rows: int, step: int = 1) -> Iterator[np.ndarray]:
    """Cuts an array into blocks of so many rows, and copies every `step`-th one out with `take_rows`."""
    for start in range(0, len(array), rows * step):
        yield take_rows(array, np.array([start]), min(rows, len(array) - start))


def cache_folder(configured: str) -> Path:
    """`data.cache_dir`, or the user's cache folder if that is empty."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return paths.user_path(configured or Path(user_cache, "purestep"))


def stamp(files: Iterable[Path], settings: str = "") -> str:
    """A short hash that changes with the settings, and when any of the files is moved or modified.

    It goes by the change time, since `cp -p`, `rsync -a` and `tar` keep a file's modification time.
    """
    digest = hashlib.sha256(bytes([_VERSION]) + settings.encode())
    for path in files:
        digest.update(os.fsencode(os.path.realpath(path)))
        with contextlib.suppress(OSError):  # Its reader will say what is wrong with it.
            status = path.stat()
            digest.update(f":{status.st_ino}:{status.st_size}:{status.st_ctime_ns}:".encode())
    return digest.hexdigest()[:16]


def cached_arrays(
    cache_dir: str,
    name: str,
    inputs: Iterable[Path],
    chunks: Callable[[], Iterable[Mapping[str, np.ndarray]]],
) -> dict[str, np.ndarray]:
    """Memory-mapped arrays in `data.cache_dir`, built on first use and again when an input file changes.

    Args:
        name: What the arrays are. It must cover every setting that `chunks` depends on.
        inputs: The files that `chunks` reads.
        chunks: Yields rows to append to the named arrays, so that nothing need fit in memory.
    """
    folder = cached_folder(cache_dir, f"{name}-{stamp(inputs)}", lambda draft: _write_arrays(draft, chunks()))
    layout = json.loads((folder / "arrays.json").read_text())
    return {name: mapped(folder / f"{name}.bin", dtype, shape) for name, (dtype, shape) in layout.items()}


def cached_folder(cache_dir: str, name: str, write: Callable[[Path], None]) -> Path:
    """The cache's folder `name`, which `write(folder)` fills on first use, and again if it is damaged."""
    folder = cache_folder(cache_dir) / name
    _remove_abandoned(folder.parent)
    if _is_whole(folder):
        return folder
    try:
        _build(folder, write)
    except OSError as error:
        if not _is_whole(folder):  # Otherwise another node finished the same work first.
            kind = UserError if error.errno in paths.MISTAKES else RunError
            raise kind(
                f"Cannot write the data cache in {folder.parent}: {error.strerror or error}. "
                "Set data.cache_dir to a writable folder with free space."
            ) from error
    return folder


def _write_arrays(folder: Path, chunks: Iterable[Mapping[str, np.ndarray]]) -> None:
    """Writes each array as <name>.bin, and their types and shapes as arrays.json."""
    layout: dict[str, tuple[str, list[int]]] = {}
    with contextlib.ExitStack() as stack:
        files: dict[str, BinaryIO] = {}
        for chunk in chunks:
            for name, rows in chunk.items():
                if name not in files:
                    files[name] = stack.enter_context((folder / f"{name}.bin").open("wb"))
                dtype, shape = layout.setdefault(name, (rows.dtype.str, [0, *rows.shape[1:]]))
                if list(rows.shape[1:]) != shape[1:]:
                    raise ValueError(f"Rows of {name!r} changed shape from {shape[1:]} to {rows.shape[1:]}.")
                files[name].write(np.ascontiguousarray(rows, dtype).tobytes())
                shape[0] += len(rows)
    (folder / "arrays.json").write_text(json.dumps(layout))


def checksum_of(path: Path) -> int:
    """A file's CRC-32."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _visible_files(folder: Path) -> dict[str, Path]:
    """The files at any depth, by their relative paths."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {str(path.relative_to(folder)): path for path in paths if not path.name.startswith(".")}


def _matches(path: Path, size: int, checksum: int, changed_ns: int) -> bool:
    """Whether a file is as the manifest says. `changed_ns` is its ctime, which no program can set back."""
    status = path.stat()
    return status.st_size == size and (status.st_ctime_ns == changed_ns or checksum_of(path) == checksum)


def _is_whole(folder: Path) -> bool:
    """Whether the folder has exactly the files that it was built with."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        files = _visible_files(folder)
        if files.keys() != manifest.keys():
            return False
        return all(_matches(path, *manifest[name]) for name, path in files.items())
    except (OSError, ValueError, TypeError, LookupError, AttributeError):  # The manifest may be damaged too.
        return False


def _build(folder: Path, write: Callable[[Path], None]) -> None:
    """Has `write` fill a draft folder, which then takes the place of `folder`."""
    if (folder / _MANIFEST).exists():
        _log.warning("Files of the cache entry %s are missing or damaged, so it is built again.", folder)
    with _workspace(folder.parent) as workspace:
        draft = workspace / folder.name
        draft.mkdir()
        write(draft)
        manifest = {
            name: (path.stat().st_size, checksum_of(path), path.stat().st_ctime_ns)
            for name, path in _visible_files(draft).items()
        }
        (draft / _MANIFEST).write_text(json.dumps(manifest))
        for path in draft.rglob("*"):
            sync(path)
        if _is_whole(folder):  # Another process has finished the same work first.
            return
        with contextlib.suppress(FileNotFoundError):
            folder.rename(workspace / "damaged")
        draft.rename(folder)


@contextlib.contextmanager
def _workspace(cache: Path) -> Iterator[Path]:
    """A temporary folder, locked for as long as its process lives."""
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, prefix=_DRAFT_PREFIX) as temporary:
        # The lock file gets its name once it is held, so that no one finds it free in between.
        new_lock = Path(temporary, f"{_LOCK}.new")
        with new_lock.open("w") as lock:
            with contextlib.suppress(OSError):  # Without locks, the folder is judged by its age.
                fcntl.flock(lock, fcntl.LOCK_EX)
                new_lock.rename(Path(temporary, _LOCK))
            yield Path(temporary)


def _remove_abandoned(cache: Path) -> None:
    """Removes the drafts of processes that were killed."""
    for workspace in cache.glob(f"{_DRAFT_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is in use, or someone else's.
            if (workspace / _LOCK).exists():
                with (workspace / _LOCK).open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(workspace)
                continue
            last_write = max(path.lstat().st_mtime for path in (workspace, *workspace.rglob("*")))
            if time.time() - last_write > _SECONDS_UNTIL_ABANDONED:
                shutil.rmtree(workspace)
