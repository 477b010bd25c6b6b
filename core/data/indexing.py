"""Indexes the examples in archives, for `core.data.packed`, and unpacks whatever else is in them.

A WebDataset sample is a run of files whose names agree up to the first dot, such as `0001.jpg` and
`0001.cls`. It is given the path that it would have among class folders: `<label>/0001.jpg`.
"""

import contextlib
import json
import os
import shutil
import sqlite3
from collections.abc import Callable, Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from core.data import packed
from core.data.folders import is_clutter, split_named
from core.data.members import Member
from core.data.packed import Encoding, Place
from core.errors import UserError

_LABEL_FILES = ("cls", "class", "label")
_LABEL_FIELDS = ("label", "cls", "class")
_NO_LABEL = "-1"
_LARGEST_SIDECAR = 2**16


class HasLinks(Exception):
    """The archive has links, which only a file system can follow."""


class _Sample(NamedTuple):
    """The files that share a key: the examples' places by name, and the small other files' content."""

    key: str
    examples: dict[str, Place]
    sidecars: dict[str, bytes]


class Indexer:
    """Fills a folder of the data cache, from one archive after another.

    Args:
        suffixes: Those of the examples, which stay where they are.
    """

    def __init__(self, folder: Path, suffixes: Collection[str]) -> None:
        self._folder, self._suffixes = folder, suffixes
        self.tree = folder / packed.TREE
        self.tree.mkdir()
        self._index = sqlite3.connect(folder / packed.INDEX)
        self._index.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {packed.SCHEMA}")
        self._spilled = (folder / packed.SPILLED).open("wb")
        self._archives: list[Path] = []
        self._last_folder = ""

    def close(self) -> None:
        """Finishes the files."""
        with contextlib.closing(self._index), self._spilled:
            self._index.commit()

    def add(self, archive: Path, members: Iterable[Member], prefix_of: Callable[[str], str]) -> None:
        """Takes in an archive.

        Args:
            prefix_of: A member's name → the folder that it goes under, or "".
        """
        self._archives.append(archive)
        row = (len(self._archives) - 1, os.fsencode(archive.resolve()))
        self._index.execute("INSERT INTO archives VALUES (?, ?)", row)
        labelled: dict[bool, str] = {}
        sample = _Sample("", {}, {})
        for member in members:
            name = PurePosixPath(member.name).as_posix()
            if member.is_link:
                raise HasLinks(archive)
            if name == "." or any(map(is_clutter, name.split("/"))):
                continue
            if member.is_folder:
                self._add_folder(_joined(prefix_of(f"{name}/"), name))
                continue
            folder, slash, file = name.rpartition("/")
            key = folder + slash + file.partition(".")[0]
            if key != sample.key:
                labelled |= self._add_sample(sample, prefix_of)
                sample = _Sample(key, {}, {})
            if PurePosixPath(file).suffix.lower() in self._suffixes:
                sample.examples[name] = member.place or self._spill(member)
            elif member.size <= _LARGEST_SIDECAR:
                sample.sidecars[name] = member.open().read()
            else:
                member.extract(self.tree / prefix_of(name))
        labelled |= self._add_sample(sample, prefix_of)
        if len(labelled) > 1:
            raise UserError(f"In {archive}, {labelled[True]} has a label but {labelled[False]} has none.")

    def _spill(self, member: Member) -> Place:
        start = self._spilled.tell()
        shutil.copyfileobj(member.open(), self._spilled)
        return Place(Encoding.SPILLED, start, member.size, member.size, 0)

    def _add_sample(self, sample: _Sample, prefix_of: Callable[[str], str]) -> dict[bool, str]:
        """Returns the sample's key under whether it has a label, if it is an example that needs one."""
        label = self._label_of(sample) if sample.examples else None
        if label is None:
            for name, content in sample.sidecars.items():
                file = self.tree / prefix_of(name) / name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
        elif len(sample.examples) > 1:
            raise UserError(
                f"The sample {sample.key} in {self._archives[-1]} has one label for "
                f"{' and '.join(sample.examples)}. Keep one of them in each sample."
            )
        has_label = label not in (None, _NO_LABEL)
        for name, place in sample.examples.items():
            path = name
            if has_label:
                first, _, rest = name.partition("/")
                path = f"{first}/{label}/{rest}" if rest and split_named(first) else f"{label}/{name}"
            self._add_file(_joined(prefix_of(name), path), name, place)
        return {has_label: sample.key} if has_label or (sample.examples and "/" not in sample.key) else {}

    def _label_of(self, sample: _Sample) -> str | None:
        by_suffix = {name[len(sample.key) + 1 :].lower(): text for name, text in sample.sidecars.items()}
        try:
            found = [by_suffix[suffix].decode().strip() for suffix in _LABEL_FILES if suffix in by_suffix]
            # In class folders, a .json beside an image is some tool's notes on it.
            if not found and "json" in by_suffix and "/" not in sample.key:
                fields = json.loads(by_suffix["json"])
                found = [
                    fields[name] for name in _LABEL_FIELDS if isinstance(fields, dict) and name in fields
                ]
        except ValueError as error:
            raise UserError(
                f"Cannot read the label of {sample.key} in {self._archives[-1]}: {error}."
            ) from error
        if not found:
            return None
        label = str(found[0])
        is_one_name = label.isprintable() and "/" not in label and not is_clutter(label)
        if not (isinstance(found[0], int | str) and is_one_name):
            raise UserError(
                f"The sample {sample.key} in {self._archives[-1]} has the label {label[:40]!r}. "
                "It should be a whole number, or a name that a folder could have."
            )
        return label

    def _add_folder(self, path: str) -> None:
        while path:
            path, _, name = path.rpartition("/")
            row = (os.fsencode(path), os.fsencode(name))
            self._index.execute("INSERT OR IGNORE INTO entries (folder, name) VALUES (?, ?)", row)

    def _add_file(self, path: str, member: str, place: Place) -> None:
        folder, _, name = path.rpartition("/")
        if folder != self._last_folder:
            self._add_folder(folder)
            self._last_folder = folder
        key = (os.fsencode(folder), os.fsencode(name))
        query = (
            "SELECT archive, encoding, start, length, size, crc FROM entries WHERE folder = ? AND name = ?"
        )
        earlier = self._index.execute(query, key).fetchone()
        number = len(self._archives) - 1
        # Within a tar file, a later entry replaces an earlier one of its name.
        is_in_another = earlier is not None and earlier[0] not in (None, number)
        if is_in_another and self._read(earlier[0], Place(*earlier[1:])) != self._read(number, place):
            raise UserError(
                f"{self._archives[earlier[0]]} and {self._archives[-1]} have different files named "
                f"{member}. Name each archive for its split, or give every example a name of its own."
            )
        row = (*key, number, None if member == path else os.fsencode(member), *place)
        self._index.execute("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    def _read(self, number: int, place: Place) -> bytes:
        self._spilled.flush()
        is_spilled = place.encoding == Encoding.SPILLED
        return packed.read_place(
            self._folder / packed.SPILLED if is_spilled else self._archives[number], place
        )


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}/{name}" if prefix else name
