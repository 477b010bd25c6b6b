"""Finds leakage: examples that are in the training split and also in a split that is scored.

A source takes part through its optional `inputs()`: each example's file, or an array with a row for each.
"""

import collections
import hashlib
import logging
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np

from core.data import packed
from core.data.cache import take_rows
from core.data.file_list import FileList
from core.data.sampling import base_rows
from core.data.source import Data, Source, name_of
from core.data.split_names import split_in_name
from core.errors import abridge

_log = logging.getLogger(__name__)
_MOST_FILES = 200_000
_MOST_BYTES = 2**31
_ROWS_AT_ONCE = 1024
_NAMED_IN_WARNING = 8


def warn_of_overlaps(data: Data) -> dict[str, int]:
    """Logs any overlaps, and returns for each scored split how many of its examples are in "train" too."""
    if "train" not in data.splits or data.generated:
        return {}
    train_inputs, train_rows = _inputs_of(data.splits["train"])
    counts = {}
    for split in data.reported:
        source = data.splits[split]
        inputs, rows = _inputs_of(source)
        namesakes: list[int] = []
        if isinstance(train_inputs, FileList) and isinstance(inputs, FileList):
            scored_files = list(_paths(inputs, rows))
            train_files = _files_to_compare(train_inputs, train_rows, scored_files)
            copies = _with_same_content(train_files, scored_files)
            namesakes = sorted(set(_with_same_name(train_files, scored_files)) - set(copies))
        elif isinstance(train_inputs, np.ndarray) and isinstance(inputs, np.ndarray):
            copies = _equal_rows(train_inputs, train_rows, inputs, rows)
        else:
            continue
        _warn(source, split, copies, "are also in the training split, which flatters its scores")
        _warn(
            source,
            split,
            namesakes,
            "have a training file's folder and name, with other content. They may be copies",
        )
        counts[split] = len(copies)
    return counts


def _inputs_of(source: Source) -> tuple[FileList | np.ndarray | None, np.ndarray]:
    """The inputs of the source under any subsets, if it gives them, and each example's index in those."""
    base, rows = base_rows(source)
    inputs = base.inputs() if hasattr(base, "inputs") else None
    return inputs, rows


def _warn(source: Source, split: str, indices: list[int], finding: str) -> None:
    if indices:
        names = abridge([name_of(source, index) for index in indices], _NAMED_IN_WARNING)
        _log.warning("%d of the %d %s examples %s: %s.", len(indices), len(source), split, finding, names)


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()


def _row_digests(array: np.ndarray, rows: np.ndarray) -> Iterator[bytes]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        for row in take_rows(array, rows[start : start + _ROWS_AT_ONCE]):
            yield _digest(row.tobytes())


def _equal_rows(
    train: np.ndarray, train_rows: np.ndarray, scored: np.ndarray, scored_rows: np.ndarray
) -> list[int]:
    """The indices of the scored examples that equal a training example."""
    if len(train_rows) * train[:1].nbytes > _MOST_BYTES:
        _log.info("The training split is too large to look for copies of scored examples in it.")
        return []
    trained = set(_row_digests(train, train_rows))
    return [index for index, digest in enumerate(_row_digests(scored, scored_rows)) if digest in trained]


def _paths(files: FileList, rows: np.ndarray) -> Iterator[str]:
    return (str(files[row]) for row in rows.tolist())


def _short_name(file: str) -> tuple[str, str] | None:
    """A file's folder, other than its split's, and its stem. None for a number, which splits count anew."""
    path = PurePath(file)
    if not any(character.isalpha() for character in path.stem):
        return None
    folder = path.parent.parent if split_in_name(path.parent.name) else path.parent
    return folder.name, path.stem


def _files_to_compare(train: FileList, rows: np.ndarray, scored_files: list[str]) -> list[str]:
    """All training files or, of very many, those that are named like a scored one."""
    if len(rows) <= _MOST_FILES:
        return list(_paths(train, rows))
    _log.info("In so large a training split, only files of one name are compared with the scored ones.")
    short_names = {_short_name(file) for file in scored_files} - {None}
    file_names = {file.rpartition("/")[2] for file in scored_files}
    chosen = []
    for file in _paths(train, rows):
        if file.rpartition("/")[2] in file_names or _short_name(file) in short_names:
            chosen.append(file)
    return chosen[:_MOST_FILES]


def _with_same_name(train_files: list[str], scored_files: list[str]) -> list[int]:
    """The indices of the scored files that have a training file's `_short_name`."""
    train_names = {_short_name(file) for file in train_files} - {None}
    return [index for index, file in enumerate(scored_files) if _short_name(file) in train_names]


def _with_same_content(train_files: list[str], scored_files: list[str]) -> list[int]:
    """The indices of the scored files that have a training file's bytes. Only equal sizes are read."""
    train_by_size = collections.defaultdict(list)
    for file in dict.fromkeys(train_files):
        train_by_size[packed.size_or_missing(file)].append(file)
    scored_sizes = [packed.size_or_missing(file) for file in scored_files]
    shared_sizes = train_by_size.keys() & scored_sizes
    trained = {_content_of(file) for size in shared_sizes for file in train_by_size[size]}
    return [
        index
        for index, file in enumerate(scored_files)
        if scored_sizes[index] in shared_sizes and _content_of(file) in trained
    ]


def _content_of(file: str) -> bytes | str:
    """A hash of the file. One that cannot be read is left to its reader, and only equals itself."""
    try:
        return _digest(packed.read_bytes(file))
    except OSError:
        return file
