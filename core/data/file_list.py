"""A list of paths that stays small for millions of files."""

import array
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

_NAMES_AT_ONCE = 2**12


class FileList:
    """Paths under a root, packed into two arrays: millions of strings would be copied into each worker.

    Attributes:
        root: The folder that the paths are relative to.
        packed: uint8, the relative paths end to end, each followed by a zero byte.
        identities: Hashes of the files' content, once `core.data.identity.of_files` has read them.
    """

    def __init__(self, root: Path, relative: Iterable[str]) -> None:
        self.root = root
        joined = bytearray()
        ends = array.array("q")
        names = iter(relative)
        while some := list(itertools.islice(names, _NAMES_AT_ONCE)):
            encoded = os.fsencode("\0".join(some)) + b"\0"
            ends.frombytes((np.flatnonzero(np.frombuffer(encoded, np.uint8) == 0) + len(joined)).tobytes())
            joined += encoded
        self.packed = np.frombuffer(joined, np.uint8)
        self._ends = np.frombuffer(ends, np.int64)
        self.identities: np.ndarray | None = None

    @staticmethod
    def grouped(root: Path, groups: Iterable[Sequence[str]]) -> tuple["FileList", np.ndarray]:
        """The paths of all groups, and each group's size [G]. Only one group's strings are held at a time."""
        sizes = []

        def names() -> Iterator[str]:
            for group in groups:
                sizes.append(len(group))
                yield from group

        files = FileList(root, names())
        return files, np.array(sizes, np.int64)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Path:
        return self.root / self._relative(index)

    def __iter__(self) -> Iterator[Path]:
        return (self[index] for index in range(len(self)))

    def _start_of(self, index: int) -> int:
        return self._ends[index - 1] + 1 if index else 0

    def _relative(self, index: int) -> str:
        return os.fsdecode(self.packed[self._start_of(index) : self._ends[index]].tobytes())

    def encoded(self, start: int, stop: int) -> list[bytes]:
        """The relative paths from `start` up to `stop`, in the file system's encoding."""
        last = min(stop, len(self)) - 1
        return self.packed[self._start_of(start) : self._ends[last]].tobytes().split(b"\0")

    def names(self) -> Iterator[str]:
        """The relative paths, as text."""
        for start in range(0, len(self), _NAMES_AT_ONCE):
            yield from map(os.fsdecode, self.encoded(start, start + _NAMES_AT_ONCE))

    def paths(self) -> Iterator[str]:
        """The whole paths as text, which is many times faster than as `Path`s."""
        return (os.path.join(self.root, name) for name in self.names())  # noqa: PTH118

    def take(self, rows: np.ndarray) -> "FileList":
        """The paths at the indices `rows`, in that order."""
        return self._part(map(self._relative, rows.tolist()), rows)

    def where(self, kept: np.ndarray) -> "FileList":
        """The paths for which `kept` [N] is true."""
        start, count = int(kept.argmax()) if len(kept) else 0, int(kept.sum())
        if count == len(self):
            return self
        if count == 0 or not kept[start : start + count].all():
            return self._part(itertools.compress(self.names(), kept), kept)
        part = self._part((), kept)  # One run of paths, such as a split's folder, needs no copy.
        offset = self._start_of(start)
        part._ends = self._ends[start : start + count] - offset
        part.packed = self.packed[offset : offset + part._ends[-1] + 1]
        return part

    def _part(self, names: Iterable[str], rows: np.ndarray) -> "FileList":
        part = FileList(self.root, names)
        part.identities = None if self.identities is None else self.identities[rows]
        return part

    def under(self, folder: Path) -> "FileList":
        """The same files, by their paths from a folder that holds them all."""
        depth = len(folder.relative_to(self.root).parts)
        return FileList(folder, (name.split("/", depth)[-1] for name in self.names()))

    def folders(self) -> set[str]:
        """The relative paths of the folders that the files are in."""
        return {name.rpartition("/")[0] for name in self.names()}
