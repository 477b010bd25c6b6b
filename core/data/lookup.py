"""Finds the files that a table names."""

import collections
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from core.data import packed
from core.data.folders import composed, walk
from core.data.split_names import split_in_name
from core.errors import UserError

__all__ = ["FileIndex"]


class FileIndex:
    """The files with some suffixes under a root, found by the end of their paths, with or without a suffix.

    Args:
        root: The folder to search, at any depth.
        suffixes: Those of the files, in lower case.
        kind: What errors call such a file, such as "image".

    Attributes:
        paths: All of them, sorted, relative to the root.
    """

    def __init__(self, root: Path, suffixes: Collection[str], kind: str = "file") -> None:
        self.root = root
        self._kind = kind
        self.paths = list(walk(root, suffixes))
        self._by_name = collections.defaultdict(list)
        for path in self.paths:
            name = composed(path.rpartition("/")[2])
            stem = name.rpartition(".")[0]
            self._by_name[name].append(path)
            self._by_name[stem].append(path)

    def find(self, origin: str, *names: str, split: str = "") -> str:
        """The relative path of the file that a table means. Raises `UserError` for none, or for several.

        Args:
            origin: Where the name stands, for errors.
            names: Spellings to try in turn. An absolute path from another machine may lose its first folders.
            split: Chooses among files of one name, by the folder that they are in.
        """
        for name in names:
            if packed.is_file(self.root / name):
                return name
            found = self._matches(name)
            if split:
                found = [path for path in found if _is_in_split(path, split)] or found
            if len(found) > 1 and len({(self.root / path).resolve() for path in found}) > 1:
                raise UserError(f"{origin}: {name} could be {found[0]} or {found[1]}.")
            if found:
                return found[0]
        raise UserError(f"{origin}: there is no {self._kind} {names[0]} under {self.root}.")

    def _matches(self, name: str) -> list[str]:
        path = PureWindowsPath(composed(name))  # It takes either kind of slash.
        if not path.anchor:
            return self._ending_in(path.parts)
        for start in range(1, len(path.parts)):
            found = self._ending_in(path.parts[start:])
            if found:
                return found
        return []

    def _ending_in(self, parts: tuple[str, ...]) -> list[str]:
        if not parts:
            return []
        *folders, name = parts
        ending = "".join(f"/{folder}" for folder in folders)
        candidates = self._by_name.get(name, ())
        return [path for path in candidates if composed(f"/{path}").rpartition("/")[0].endswith(ending)]


def _is_in_split(path: str, split: str) -> bool:
    return any(split_in_name(folder) == split for folder in path.split("/")[:-1])
