"""Finds the files that a table names."""

import collections
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from core.data import packed
from core.data.folders import composed, split_in_name, walk
from core.errors import UserError

__all__ = ["FileIndex"]


class FileIndex:
    """The files with some suffixes under a root, found by the end of their paths, with or without a suffix.

    Attributes:
        paths: All of them, sorted, relative to the root.
    """

    def __init__(self, root: Path, suffixes: Collection[str], kind: str = "file") -> None:
        self.root, self._kind = root, kind
        self.paths = list(walk(root, suffixes))
        self._by_name = collections.defaultdict(list)
        for path in self.paths:
            name = composed(path.rpartition("/")[2])
            self._by_name[name].append(path)
            self._by_name[name.rpartition(".")[0]].append(path)

    def find(self, origin: str, *names: str, split: str = "") -> str:
        """The file of the first name that any has. A full path from another machine may lose its start.

        Args:
            origin: Where the name stands, for errors.
            split: Chooses among files of one name, by the folder that they are in.
        """
        for name in names:
            if packed.is_file(self.root / name):
                return name
            whole = PureWindowsPath(composed(name))
            for start in range(1, len(whole.parts)) if whole.anchor else [0]:
                found = self._ending_in(whole.parts[start:])
                if len(found) > 1 and split:
                    found = [
                        path for path in found if split in map(split_in_name, path.split("/")[:-1])
                    ] or found
                if len(found) > 1 and len({(self.root / path).resolve() for path in found}) > 1:
                    raise UserError(f"{origin}: {name} could be {found[0]} or {found[1]}.")
                if found:
                    return found[0]
        raise UserError(f"{origin}: there is no {self._kind} {names[0]} under {self.root}.")

    def _ending_in(self, parts: tuple[str, ...]) -> list[str]:
        ending = "".join(f"/{part}" for part in parts[:-1])
        candidates = self._by_name.get(parts[-1], ()) if parts else ()
        return [path for path in candidates if composed(f"/{path}").rpartition("/")[0].endswith(ending)]
