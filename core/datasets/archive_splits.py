"""Keeps the archives of different splits apart, such as train.zip and test.zip with the same folders."""

import collections
import functools
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from core.data.folders import is_clutter
from core.data.split_names import split_in_name
from core.datasets.archive_members import Member


class SplitPlacer:
    """Says under which folder each member of one archive goes.

    train.zip's cat/1.jpg goes under train/. Its train/cat/1.jpg and train.csv name the split themselves, and
    so stay as they are.

    Args:
        archive: The archive.
        split_folder: The folder that the archive stands for, or "" if it stands for no split.
        read_members: Lists the archive again. It is called at most once, and only if a member's folder is
            named like the split.
    """

    def __init__(
        self, archive: Path, split_folder: str, read_members: Callable[[], Iterable[Member]]
    ) -> None:
        self._archive = archive
        self._split_folder = split_folder
        self._read_members = read_members

    def prefix_of(self, member: str) -> str:
        """The folder for the member of this name, or "" for none. A folder's name ends with "/"."""
        if not self._split_folder or self._archive.parent.name == self._split_folder:
            return self._split_folder
        return "" if self._names_its_split(member) else self._split_folder

    def _names_its_split(self, member: str) -> bool:
        *folders, file = member.split("/")
        if not folders:
            return file.partition(".")[0] == self._archive.name.partition(".")[0]
        for depth, name in enumerate(folders, 1):
            is_named_like_split = (split_in_name(name) or name) == self._split_folder
            if is_named_like_split and "/".join(folders[:depth]) not in self._class_folders:
                return True
        return False

    @functools.cached_property
    def _class_folders(self) -> set[str]:
        """Sibling folders with files of one suffix, as bus/ and train/ are, unless all are splits."""
        siblings = collections.defaultdict(set)
        for member in self._read_members():
            path = PurePosixPath(member.name)
            if not member.is_folder and len(path.parts) > 1 and not any(map(is_clutter, path.parts)):
                siblings[path.parent.parent, path.suffix.lower()].add(path.parent)
        found: set[str] = set()
        for folders in siblings.values():
            if not all(split_in_name(folder.name) for folder in folders):
                found.update(folder.as_posix() for folder in folders)
        return found
