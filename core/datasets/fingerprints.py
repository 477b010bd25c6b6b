"""A short hash of a data set, which tells whether a run is resumed on the data that it began with.

Reading a million images at every start would take hours, so large data is covered by every name, label and
file size, and by the content of an evenly spaced sample.
"""

import hashlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from core.data import packed
from core.data.cache import blocks_of
from core.data.file_list import FileList
from core.data.source import Content, Data, Source, contents_of

# An array, a file or a list of files that is within both limits is read in full.
WHOLE_BYTES = 2**28
WHOLE_FILES = 20_000
# Of anything larger, about so many blocks or files are read.
_SAMPLES = 1024
_BLOCK_BYTES = 2**16
_HEAD_BYTES = 4 * _BLOCK_BYTES
_THREADS = 8
_FILES_PER_TASK = 4096


def _names_in(spec: Mapping[str, object]) -> dict[str, list[str]]:
    """The spec's lists of names, which say what labels or tokens mean. The rest follows from the data."""
    lists = {key: value for key, value in sorted(spec.items()) if isinstance(value, list)}
    return {key: value for key, value in lists.items() if all(isinstance(name, str) for name in value)}


def fingerprint(data: Data) -> str:
    """A hash of each split's examples, labels and content, and of the class names, wherever the data lies."""
    return fingerprint_of(data, _names_in(data.spec))


def fingerprint_of(data: Data, names: object) -> str:
    """The same, with `names` standing for the spec."""
    digest = hashlib.sha256(repr(names).encode())
    # Splits often share their files. Each content is kept too, so that no other object can take its id.
    known: dict[int, tuple[Content, bytes]] = {}
    for name, source in sorted(data.splits.items()):
        digest.update(f"{name}:{len(source)}:{data.generated}:".encode())
        if data.generated:
            continue
        for content in contents_of(source):
            if id(content) not in known:
                known[id(content)] = (content, digest_of(content))
            digest.update(known[id(content)][1])
    return digest.hexdigest()[:16]


def quick_fingerprint(splits: Mapping[str, Source]) -> str:
    """A hash of the sources' `identity()` alone."""
    digest = hashlib.sha256()
    for name, source in sorted(splits.items()):
        digest.update(f"{name}:{len(source)}:".encode() + source.identity())
    return digest.hexdigest()[:16]


def renamed(earlier: Mapping[str, object], spec: Mapping[str, object]) -> list[str]:
    """The keys of the lists of names, such as "classes", in which two specs differ."""
    return [key for key, names in _names_in(earlier).items() if key in spec and names != spec[key]]


def digest_of(content: Content) -> bytes:
    """A hash of bytes, of an array, or of files without their names."""
    if isinstance(content, bytes):
        parts: Iterable[bytes] = [content]
    elif isinstance(content, np.ndarray):
        parts = _parts_of_array(content)
    elif isinstance(content, Path):
        parts = _parts_of_large_file(content)
    else:
        parts = _parts_of_files(content)
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def _step(count: int, is_small: bool) -> int:
    """The spacing of those that are read among `count` blocks or files: all, or a sample."""
    return 1 if is_small else max(1, count // _SAMPLES)


def _parts_of_array(array: np.ndarray) -> Iterator[bytes]:
    yield f"{array.dtype.str}{array.shape}".encode()
    if array.size == 0:
        return
    rows_per_block = max(1, _BLOCK_BYTES * len(array) // array.nbytes)
    step = _step(math.ceil(len(array) / rows_per_block), is_small=array.nbytes <= WHOLE_BYTES)
    yield from (block.tobytes() for block in blocks_of(array, rows_per_block, step))


def _parts_of_large_file(path: Path) -> Iterator[bytes]:
    size = path.stat().st_size
    yield str(size).encode()
    step = _step(math.ceil(size / _BLOCK_BYTES), is_small=size <= WHOLE_BYTES)
    with path.open("rb") as file:
        for start in range(0, size, step * _BLOCK_BYTES):
            file.seek(start)
            yield file.read(_BLOCK_BYTES)


def _parts_of_files(files: FileList) -> Iterator[bytes]:
    """Every file's size, and the content of all or of some. Threads hide a network disk's latency."""
    root = os.fsencode(files.root)

    def sizes_from(start: int) -> np.ndarray:
        names = files.encoded(start, start + _FILES_PER_TASK)
        paths = (os.path.join(root, name) for name in names)  # noqa: PTH118
        return np.array([packed.size_or_missing(os.fsdecode(path)) for path in paths], "<i8")

    total_bytes = 0
    with ThreadPoolExecutor(_THREADS) as pool:
        for sizes in pool.map(sizes_from, range(0, len(files), _FILES_PER_TASK)):
            total_bytes += int(sizes.sum())
            yield sizes.tobytes()
        is_small = len(files) <= WHOLE_FILES and total_bytes <= WHOLE_BYTES
        paths = (files[index] for index in range(0, len(files), _step(len(files), is_small)))
        limit = -1 if is_small else _HEAD_BYTES
        yield from pool.map(_hash_of_head, paths, itertools.repeat(limit))


def _hash_of_head(path: Path, limit: int) -> bytes:
    """A hash of the first `limit` bytes, or of all for −1."""
    try:
        with packed.open_file(path) as file:
            return hashlib.sha256(file.read(limit)).digest()
    except OSError:  # Its reader will say what is wrong with it.
        return b""
