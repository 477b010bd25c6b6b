"""A short hash of a data set, which tells whether a run is resumed on the data that it began with.

Reading a million images at every start would take hours, so large data is covered by every name, label and
file size, and by the content of an evenly spaced sample.
"""

import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from core.data import packed
from core.data.cache import take_rows
from core.data.folders import FileList
from core.data.source import Content, Data, Source, contents_of

WHOLE_BYTES, WHOLE_FILES = 2**28, 20_000
"""An array, a file or a list of files that is within both limits is read in full."""
_SAMPLES, _SAMPLE_BYTES = 1024, 2**16
_THREADS, _AT_ONCE = 8, 4096
# Each lists what labels or tokens mean. The rest of a spec follows from the data or from the config.
_NAMED_IN_SPEC = ("classes", "probe_classes", "roster", "vocabulary", "parts", "given_partitions")


def fingerprint(data: Data) -> str:
    """Covers each split's examples, labels and content, and the names of the classes, wherever they lie."""
    digest = hashlib.sha256(repr([data.spec.get(key) for key in _NAMED_IN_SPEC]).encode())
    known: dict[int, tuple[Content, bytes]] = {}  # Splits often share their files.
    for name, source in sorted(data.splits.items()):
        digest.update(f"{name}:{len(source)}:{data.generated}:".encode())
        for content in () if data.generated else contents_of(source):
            if id(content) not in known:
                known[id(content)] = (content, digest_of(content))
            digest.update(known[id(content)][1])
    return digest.hexdigest()[:16]


def first_fingerprint(splits: Mapping[str, Source]) -> str:
    """What files without a "fingerprint_version" have: a hash of the sources' `identity()` alone."""
    parts = (f"{name}:{len(source)}:".encode() + source.identity() for name, source in sorted(splits.items()))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def renamed(earlier: Mapping[str, object], spec: Mapping[str, object]) -> list[str]:
    """The lists of names in which two specs differ."""
    return [key for key in _NAMED_IN_SPEC if key in earlier and key in spec and earlier[key] != spec[key]]


def digest_of(content: Content) -> bytes:
    """A hash of an array, or of files without their names."""
    digest = hashlib.sha256()
    if isinstance(content, bytes):
        parts: Iterable[bytes] = [content]
    elif isinstance(content, np.ndarray):
        parts = _of_array(content)
    elif isinstance(content, Path):
        parts = _of_large_file(content)
    else:
        parts = _of_files(content)
    for part in parts:
        digest.update(part)
    return digest.digest()


def _spaced(count: int) -> range:
    return range(0, count, max(1, count // _SAMPLES))


def _of_array(array: np.ndarray) -> Iterable[bytes]:
    yield f"{array.dtype.str}{array.shape}".encode()
    if array.size == 0:
        return
    rows_at_once = max(1, _SAMPLE_BYTES * len(array) // array.nbytes)
    starts = range(0, len(array), rows_at_once)
    for number in range(len(starts)) if array.nbytes <= WHOLE_BYTES else _spaced(len(starts)):
        count = min(rows_at_once, len(array) - starts[number])
        yield take_rows(array, np.array([starts[number]]), count).tobytes()


def _of_large_file(path: Path) -> Iterable[bytes]:
    size = path.stat().st_size
    yield str(size).encode()
    blocks = -(-size // _SAMPLE_BYTES)
    with path.open("rb") as file:
        for block in range(blocks) if size <= WHOLE_BYTES else _spaced(blocks):
            file.seek(block * _SAMPLE_BYTES)
            yield file.read(_SAMPLE_BYTES)


def _sizes(root: bytes, names: Sequence[bytes]) -> list[int]:
    sizes = []
    for name in names:
        try:
            sizes.append(packed.size_of(os.fsdecode(os.path.join(root, name))))  # noqa: PTH118
        except OSError:  # Its reader will say what is wrong with it.
            sizes.append(-1)
    return sizes


def _head(path: Path, limit: int) -> bytes:
    try:
        with packed.open_file(path) as file:
            return hashlib.sha256(file.read(limit)).digest()
    except OSError:
        return b""


def _of_files(files: FileList) -> Iterable[bytes]:
    """Every file's size, and the content of all or of some. Threads hide a network disk's latency."""
    root, total = os.fsencode(files.root), 0
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(files), _THREADS * _AT_ONCE):
            starts = range(start, min(len(files), start + _THREADS * _AT_ONCE), _AT_ONCE)
            groups = (files.encoded(first, first + _AT_ONCE) for first in starts)
            for sizes in pool.map(_sizes, itertools.repeat(root), groups):
                total += sum(sizes)
                yield np.array(sizes, "<i8").tobytes()
        whole = len(files) <= WHOLE_FILES and total <= WHOLE_BYTES
        chosen = (files[index] for index in (range(len(files)) if whole else _spaced(len(files))))
        yield from pool.map(_head, chosen, itertools.repeat(-1 if whole else 4 * _SAMPLE_BYTES))
