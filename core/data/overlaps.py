"""Finds examples that are both trained on and scored.

A source takes part through its optional `inputs()`: each example's file, or an array with a row for each.
"""

import collections
import contextlib
import hashlib
import logging
import os
from collections.abc import Hashable, Iterator, Sequence
from pathlib import PurePath

import numpy as np

from core.data import packed
from core.data.cache import take_rows
from core.data.folders import FileList, split_in_name
from core.data.sampling import base_rows
from core.data.source import Data, name_of
from core.errors import abridge

_log = logging.getLogger(__name__)
_MOST_FILES, _MOST_BYTES, _ROWS_AT_ONCE = 200_000, 2**31, 1024


class _Split:
    """A split's inputs, if it gives them."""

    def __init__(self, data: Data, name: str) -> None:
        self.source = data.splits[name]
        base, self.rows = base_rows(self.source)
        self.inputs = base.inputs() if hasattr(base, "inputs") else None

    def files(self) -> Iterator[str]:
        assert isinstance(self.inputs, FileList)
        return (str(self.inputs[row]) for row in self.rows.tolist())

    def row_digests(self) -> Iterator[bytes]:
        assert isinstance(self.inputs, np.ndarray)
        for rows in np.array_split(self.rows, 1 + len(self.rows) // _ROWS_AT_ONCE):
            yield from (_digest(row.tobytes()) for row in take_rows(self.inputs, rows))


def warn_of_overlaps(data: Data) -> dict[str, int]:
    """Logs them, and returns for each scored split how many of its examples are in "train" too."""
    if "train" not in data.splits or data.generated:
        return {}
    train, counts = _Split(data, "train"), {}
    for name in data.reported:
        scored = _Split(data, name)
        if isinstance(train.inputs, FileList) and isinstance(scored.inputs, FileList):
            same, namesakes = _shared_files(train, scored)
        elif isinstance(train.inputs, np.ndarray) and isinstance(scored.inputs, np.ndarray):
            same, namesakes = _shared_rows(train, scored), []
        else:
            continue
        for places, words in (
            (same, "are also in the training split, which flatters its scores"),
            (namesakes, "have a training file's folder and name, with other content. They may be copies"),
        ):
            if places:
                names = abridge([name_of(scored.source, place) for place in places[:1000]], 8)
                _log.warning(
                    "%d of the %d %s examples %s: %s.", len(places), len(scored.rows), name, words, names
                )
        counts[name] = len(same)
    return counts


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()


def _shared_rows(train: _Split, scored: _Split) -> list[int]:
    assert isinstance(train.inputs, np.ndarray)
    if len(train.rows) * train.inputs[:1].nbytes > _MOST_BYTES:
        _log.info("The training split is too large to look for copies of scored examples in it.")
        return []
    trained = set(train.row_digests())
    return [place for place, digest in enumerate(scored.row_digests()) if digest in trained]


def _name(file: str) -> Hashable:
    """A file's folder, other than its split's, and its stem. None for a number, which splits count anew."""
    path = PurePath(file)
    if not any(map(str.isalpha, path.stem)):
        return None
    folder = path.parent.parent if split_in_name(path.parent.name) else path.parent
    return folder.name, path.stem


def _size(file: str) -> int:
    with contextlib.suppress(OSError):  # Its reader will say what is wrong with it.
        return packed.size_of(file)
    return -1


def _contents(files: Sequence[str]) -> Iterator[bytes | str]:
    for file in files:
        try:
            yield _digest(packed.read_bytes(file))
        except OSError:
            yield file


def _shared_files(train: _Split, scored: _Split) -> tuple[list[int], list[int]]:
    """The scored examples that have a training file's content, and the others that have one's name.

    Only files of equal size are read. In a large set, they must have the same name too.
    """
    own = list(scored.files())
    names = set(map(_name, own)) - {None}
    if len(train.rows) > _MOST_FILES:
        _log.info("In so large a training split, only files of one name are compared with the scored ones.")
        basenames = set(map(os.path.basename, own))
        trained = [x for x in train.files() if _name(x) in names or os.path.basename(x) in basenames]  # noqa: PTH119
        trained = trained[:_MOST_FILES]
    else:
        trained = list(train.files())
    by_size = collections.defaultdict(list)
    for file in dict.fromkeys(trained):
        by_size[_size(file)].append(file)
    sizes = list(map(_size, own))
    candidates = [place for place, size in enumerate(sizes) if size in by_size]
    known = set(_contents([file for size in set(sizes) for file in by_size.get(size, ())]))
    contents = _contents([own[place] for place in candidates])
    same = [place for place, content in zip(candidates, contents, strict=True) if content in known]
    shared_names, copies = names & set(map(_name, trained)), set(same)
    return same, [
        place for place, file in enumerate(own) if _name(file) in shared_names and place not in copies
    ]
