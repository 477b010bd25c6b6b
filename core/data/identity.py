"""An example's identity: a 64-bit hash of its content, whatever its name, label or place in the data.

Identities decide which side of a hold-out an example is on, and show its copies. They are uint64 [N].
"""

import contextlib
import hashlib
import io
import logging
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from core.data import packed
from core.data.cache import blocks_of, cache_folder
from core.data.file_list import FileList
from core.data.sampling import base_rows
from core.data.source import ArraySource, Source
from core.errors import RunError
from core.files import replacing

_log = logging.getLogger(__name__)
_ROWS_AT_ONCE = 1024
_LARGEST_HASHED_ARRAY_BYTES = 2**31
# Files within both limits are quickly read again, and leave nothing in the cache.
_MOST_UNCACHED_FILES = 2000
_MOST_UNCACHED_BYTES = 2**26


def of_contents(contents: Iterable[bytes]) -> np.ndarray:
    """The identities that files with these bytes would have."""
    digests = bytearray()
    for content in contents:
        digests += hashlib.sha256(content).digest()[:8]
    return np.frombuffer(digests, "<u8")


def of_names(names: Iterable[str]) -> np.ndarray:
    """The identities of groups or people, by their names."""
    return of_contents(b"name:" + name.encode(errors="backslashreplace") for name in names)


def of_rows(array: np.ndarray) -> np.ndarray:
    """The identities of an array's rows."""
    return of_contents(row.tobytes() for block in blocks_of(array, _ROWS_AT_ONCE) for row in block)


def of_files(files: FileList, cache_dir: str = "") -> np.ndarray:
    """The identities of files. In a large set, a file is read once, and again only when it has changed."""
    if files.identities is None:
        files.identities = _read_or_recall(files, cache_dir)
    return files.identities


def _read_or_recall(files: FileList, cache_dir: str) -> np.ndarray:
    is_few = len(files) <= _MOST_UNCACHED_FILES
    if is_few and sum(map(packed.size_or_missing, files.paths())) <= _MOST_UNCACHED_BYTES:
        return of_contents(map(_content, files.paths()))

    root_name = of_contents([os.fsencode(files.root.resolve())])[0]
    path = cache_folder(cache_dir) / f"identities-{root_name:016x}.npz"
    known_stamps = known = np.zeros(0, np.uint64)
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        saved = np.load(io.BytesIO(path.read_bytes()))
        known_stamps, known = saved["stamps"], saved["identities"]
    stamps = of_contents(map(_stamp, files.paths()))
    is_new = ~np.isin(stamps, known_stamps)
    if is_new.any():
        _log.info("Reading %s files once, to tell them apart.", f"{is_new.sum():,}")
        known_stamps, first = np.unique(np.concatenate([known_stamps, stamps[is_new]]), return_index=True)
        known = np.concatenate([known, of_contents(map(_content, files.where(is_new).paths()))])[first]
        # If they cannot be saved, they are read again next time.
        with contextlib.suppress(RunError), replacing(path) as draft, draft.open("wb") as file:
            np.savez(file, stamps=known_stamps, identities=known)
    return known[known_stamps.searchsorted(stamps)]


def _stamp(path: str) -> bytes:
    """Bytes that change with a file. One in an archive has the archive's own stamp in its path."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return os.fsencode(path)
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_ctime_ns}".encode()


def _content(path: str) -> bytes:
    try:
        return packed.read_bytes(path)
    except OSError:  # Its reader will say what is wrong with it.
        return os.fsencode(Path(path).name)


def of_inputs(inputs: FileList | np.ndarray, cache_dir: str = "") -> np.ndarray:
    """The identities of files, or of an array's rows."""
    return of_files(inputs, cache_dir) if isinstance(inputs, FileList) else of_rows(inputs)


def of_source(source: Source, cache_dir: str = "") -> np.ndarray | None:
    """The identities of a source's `inputs()`, or of an `ArraySource`'s widest array. Otherwise None."""
    base, rows = base_rows(source)
    if hasattr(base, "inputs"):
        return of_inputs(base.inputs(), cache_dir)[rows]
    if isinstance(base, ArraySource):
        widest = max(base.columns.values(), key=lambda column: column.size)
        if widest.ndim > 1 and widest.nbytes <= _LARGEST_HASHED_ARRAY_BYTES:
            return of_rows(widest)[rows]
    return None


def groups_of(source: Source) -> np.ndarray | None:
    """The names [N] from a source's optional `groups()`. An example in no group has the name ""."""
    base, rows = base_rows(source)
    groups = base.groups() if hasattr(base, "groups") else None
    return None if groups is None else groups[rows]
