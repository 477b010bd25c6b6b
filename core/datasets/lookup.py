"""Finds the files that a table names."""

import collections
import functools
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from core.data.folders import composed
from core.data.split_names import split_in_name
from core.errors import UserError


class FileIndex:
    """Finds some files by the end of their paths, with or without a suffix.

    Args:
        root: The folder that the paths are relative to.
        paths: Those of the files.
        kind: What errors call such a file, such as "image".
    """

    def __init__(self, root: Path, paths: Iterable[str], kind: str = "file") -> None:
        self.root = root
        self._kind = kind
        self.rows = {path: row for row, path in enumerate(paths)}

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = collections.defaultdict(list)
        for path in self.rows:
            name = composed(path.rpartition("/")[2])
            by_name[name].append(path)
            by_name[name.rpartition(".")[0]].append(path)
        return by_name

    def find(self, origin: str, *names: str, split: str = "") -> str:
        """The relative path of the file that a table means. Raises `UserError` for none, or for several.

        Args:
            origin: Where the name stands, for errors.
            names: Spellings to try in turn. An absolute path from another machine may lose its first folders.
            split: Chooses among files of one name, by the folder that they are in.
        """
        for name in names:
            if name in self.rows:
                return name
            found = self._matches(name)
            if split:
                found = [path for path in found if split in map(split_in_name, path.split("/")[:-1])] or found
            if len(found) > 1 and len({(self.root / path).resolve() for path in found}) > 1:
                raise UserError(f"{origin}: {name} could be {found[0]} or {found[1]}.")
            if found:
                return found[0]
        raise UserError(f"{origin}: there is no {self._kind} {names[0]} under {self.root}.")

    def _matches(self, name: str) -> list[str]:
        path = PureWindowsPath(composed(name))  # It takes either kind of slash.
        for start in range(len(path.parts)):
            # A relative path may begin with the folders that lead to the root.
            leads_to_root = start == 0 or path.parts[:start] == self.root.parts[-start:]
            found = self._ending_in(path.parts[start:]) if path.anchor or leads_to_root else []
            if found:
                return found
        return []

    def _ending_in(self, parts: tuple[str, ...]) -> list[str]:
        *folders, name = parts
        ending = "".join(f"/{folder}" for folder in folders)
        candidates = self._by_name.get(name, ())
        return [path for path in candidates if composed(f"/{path}").rpartition("/")[0].endswith(ending)]
