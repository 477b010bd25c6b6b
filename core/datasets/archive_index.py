"""Indexes the examples in archives, for `core.data.packed`, and unpacks whatever else is in them.

A WebDataset sample is a run of files whose names agree up to the first dot, such as `0001.jpg` and
`0001.cls`. It is given the path that it would have among class folders: `<label>/0001.jpg`.
"""

import contextlib
import dataclasses
import json
import os
import posixpath
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from core.data import history, packed
from core.data.folders import is_clutter
from core.data.packed import Encoding, Place
from core.data.split_names import GROUP_FOLDER, group_fields, split_named
from core.datasets.archive_members import Archive, Member
from core.errors import UserError

_LABEL_SUFFIXES = ("cls", "class", "label")
_LABEL_FIELDS = ("label", "cls", "class")
_NO_LABEL = "-1"
_LARGEST_SIDECAR_BYTES = 2**16


class HasLinks(Exception):
    """The archive has links, which only a file system can follow."""


def name_clash(earlier: Path | str, later: Path, name: str) -> UserError:
    """The error for two archives whose examples would take the same path."""
    return UserError(
        f"{earlier} and {later} have different files named {name}. "
        "Name each archive for its split, or give every example a name of its own."
    )


@dataclasses.dataclass
class _Sample:
    """Consecutive files whose names agree up to the first dot.

    Attributes:
        key: That part of their names, with any folders.
        examples: Where each example's bytes are, by its name.
        sidecars: The content of the other small files, by name. One of them may hold the label.
    """

    key: str
    examples: dict[str, Place] = dataclasses.field(default_factory=dict)
    sidecars: dict[str, bytes] = dataclasses.field(default_factory=dict)

    @property
    def is_in_folder(self) -> bool:
        return "/" in self.key


class Indexer:
    """Fills a folder of the data cache with an index, and a `tree` of the files that are unpacked."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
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

    def add(self, archive: Archive) -> None:
        """Indexes the next archive."""
        row = (len(self._archives), os.fsencode(archive.path.resolve()))
        self._index.execute("INSERT INTO archives VALUES (?, ?)", row)
        self._archives.append(archive.path)
        labelled_key = None
        unlabelled_key = None
        for sample in self._samples(archive):
            label = _label_of(sample, archive.path) if sample.examples else None
            self._add_sample(archive, sample, label)
            if label not in (None, _NO_LABEL):
                labelled_key = sample.key
            elif sample.examples and not (sample.is_in_folder and (label or history.current().is_legacy)):
                unlabelled_key = sample.key
        if labelled_key is not None and unlabelled_key is not None:
            raise UserError(f"In {archive.path}, {labelled_key} has a label but {unlabelled_key} has none.")

    def _samples(self, archive: Archive) -> Iterator[_Sample]:
        """Groups the files into samples. On the way it indexes folders, and unpacks large other files."""
        sample = _Sample("")
        for member in archive.members():
            name = str(member.path)
            if member.is_link:
                raise HasLinks(archive.path)
            if name == "." or any(map(is_clutter, name.split("/"))):
                continue
            if member.is_folder:
                self._add_folder(posixpath.join(archive.prefix_of(f"{name}/"), name))
                continue
            folder, _, file = name.rpartition("/")
            key = posixpath.join(folder, file.partition(".")[0])
            if key != sample.key or name in sample.examples:
                yield sample
                sample = _Sample(key)
            if member.path.suffix.lower() in archive.in_place:
                sample.examples[name] = member.place or self._spill(member)
            elif member.size <= _LARGEST_SIDECAR_BYTES:
                sample.sidecars[name] = member.open().read()
            else:
                archive.extract(member)
        yield sample

    def _spill(self, member: Member) -> Place:
        """Copies a file that cannot be read at random in its archive to where it can."""
        start = self._spilled.tell()
        shutil.copyfileobj(member.open(), self._spilled)
        return Place(Encoding.SPILLED, start, member.size, member.size, 0)

    def _add_sample(self, archive: Archive, sample: _Sample, label: str | None) -> None:
        if label is None:
            for name, content in sample.sidecars.items():
                with archive.writing(name) as folder:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(content)
        elif len(sample.examples) > 1:
            raise UserError(
                f"The sample {sample.key} in {archive.path} has one label for "
                f"{' and '.join(sample.examples)}. Keep one of them in each sample."
            )
        for name, place in sample.examples.items():
            path = _in_class_folder(name, label, _fields_of(sample) if label else {})
            self._add_file(posixpath.join(archive.prefix_of(name), path), name, place)

    def _add_folder(self, path: str) -> None:
        """Indexes a folder and those above it."""
        while path:
            path, _, name = path.rpartition("/")
            row = (os.fsencode(path), os.fsencode(name))
            self._index.execute("INSERT OR IGNORE INTO entries (folder, name) VALUES (?, ?)", row)

    def _add_file(self, path: str, member_name: str, place: Place) -> None:
        folder, _, name = path.rpartition("/")
        if folder != self._last_folder:
            self._add_folder(folder)
            self._last_folder = folder
        key = (os.fsencode(folder), os.fsencode(name))
        archive_number = len(self._archives) - 1
        self._check_no_clash(key, member_name, archive_number, place)
        stored_name = None if member_name == path else os.fsencode(member_name)
        row = (*key, archive_number, stored_name, *place)
        self._index.execute("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    def _check_no_clash(self, key: tuple[bytes, bytes], member_name: str, number: int, place: Place) -> None:
        query = """SELECT archive, encoding, start, length, size, crc
            FROM entries WHERE folder = ? AND name = ?"""
        row = self._index.execute(query, key).fetchone()
        earlier_number, *earlier_place = row or [None]
        if earlier_number is None:  # There is nothing at that path, or a folder.
            return
        self._spilled.flush()
        earlier, archive = self._archives[earlier_number], self._archives[number]
        content = packed.read_place(earlier, Place(*earlier_place), self._folder)
        if content == packed.read_place(archive, place, self._folder):
            return
        if earlier_number != number:
            raise name_clash(earlier, archive, member_name)
        history.refuse(
            f"{archive} has different files named {member_name}, as when keys restart in a shard. "
            "Give every example a name of its own."
        )


def _label_of(sample: _Sample, archive: Path) -> str | None:
    """A WebDataset sample's label, as the name of a class folder."""
    try:
        value = _stored_labels(sample, archive)[0]
    except IndexError:
        return None
    except ValueError as error:
        raise UserError(f"Cannot read the label of {sample.key} in {archive}: {error}.") from error
    label = str(value)
    is_folder_name = label.isprintable() and "/" not in label and not is_clutter(label)
    if not (isinstance(value, int | str) and is_folder_name):
        raise UserError(
            f"The sample {sample.key} in {archive} has the label {label[:40]!r}. "
            "It should be a whole number, or a name that a folder could have."
        )
    return label


def _stored_labels(sample: _Sample, archive: Path) -> list[object]:
    """What the sample's label files hold, or else the label fields of its .json, in order of preference."""
    by_suffix = {name.removeprefix(f"{sample.key}.").lower(): text for name, text in sample.sidecars.items()}
    label_files = [by_suffix[suffix] for suffix in _LABEL_SUFFIXES if suffix in by_suffix]
    if label_files:
        return [content.decode().strip() for content in label_files]
    # A zip file is no shard: a .json in one of its folders is a sidecar, like one on disk.
    is_sidecar = sample.is_in_folder and (archive.suffix.lower() == ".zip" or history.current().is_legacy)
    if "json" not in by_suffix or is_sidecar:
        return []
    fields = json.loads(by_suffix["json"])
    return [fields[name] for name in _LABEL_FIELDS if name in fields] if isinstance(fields, dict) else []


def _fields_of(sample: _Sample) -> dict[str, object]:
    """Those of the sample's .json, if it has one that holds an object."""
    try:
        fields = json.loads(sample.sidecars.get(f"{sample.key}.json", b"{}"))
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}


def _in_class_folder(name: str, label: str | None, fields: dict[str, object]) -> str:
    """An example's path as `[split/]label/[group/]file`. Its key or its `fields` give a split and a group."""
    if label in (None, _NO_LABEL):
        return name
    *folders, file = name.split("/")
    split = [folders.pop(0)] if folders and split_named(folders[0]) else []
    if not history.current().is_legacy:
        # The key's other folders are no classes. They become part of the file's name.
        split += [folder for folder in folders if split_named(folder)]
        file = "__".join([*folders, file])
        folders = list(filter(GROUP_FOLDER.fullmatch, folders))
        if not split and split_named(str(fields.get("split"))):
            split = [str(fields["split"])]
        groups = [fields[key] for key in group_fields(fields) if fields[key] not in (None, "")]
        if groups and not folders:
            folders = [f"group={quote(str(groups[0]), safe='')}"]
    return "/".join([*split, str(label), *folders, file])
