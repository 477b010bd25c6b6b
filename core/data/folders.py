"""Finds examples in folders laid out as `[split/]class/**/file`."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from core.errors import UserError, abridge

__all__ = ["FileList", "find_splits", "input_files", "label_by_folders", "scan_classes", "subfolders", "walk"]

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


class FileList:
    """Paths under a root, packed into two arrays: millions of strings would be copied into each worker."""

    def __init__(self, root: Path, relative: Iterable[str]) -> None:
        self.root = root
        packed = bytearray()
        for name in relative:
            packed += os.fsencode(name) + b"\0"
        self.packed = np.frombuffer(packed, np.uint8)
        self._ends = np.flatnonzero(self.packed == 0)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Path:
        start = self._ends[index - 1] + 1 if index else 0
        return self.root / os.fsdecode(self.packed[start : self._ends[index]].tobytes())


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without what operating systems and notebooks leave there."""
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if entry.name[0] != "." and entry.name != "__MACOSX"]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[str]:
    """The sorted names of the visible folders in `folder`."""
    return [entry.name for entry in _entries(folder) if entry.is_dir()]


def walk(folder: Path, suffixes: Collection[str], _above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """The relative paths of files with these suffixes, in any case, sorted. Links are followed."""
    if (real := folder.resolve()) in _above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in walk(Path(entry), suffixes, _above | {real}))
        elif entry.name[entry.name.rfind(".") :].lower() in suffixes:
            yield entry.name


def input_files(path: Path | None, suffixes: Collection[str]) -> list[Path]:
    """What `--input` names: one file of any suffix, or a folder's files with these suffixes."""
    if path is None:
        raise UserError("--mode=predict needs --input=FILE_OR_FOLDER.")
    if not path.exists():
        raise UserError(f"--input: {path} does not exist.")
    files = [path / name for name in walk(path, suffixes)] if path.is_dir() else [path]
    if not files:
        raise UserError(f"--input: {path} holds no {', '.join(sorted(suffixes))} files.")
    return files


def _split_named(folder: str) -> str | None:
    return next((split for split, aliases in _SPLIT_NAMES.items() if folder.lower() in aliases), None)


def label_by_folders(
    root: Path, names: Sequence[str], classes: Sequence[str] = ()
) -> tuple[dict[str, np.ndarray], np.ndarray, list[str]]:
    """Reads splits and classes off relative paths: `split/class/x` or `class/split/x`, with either optional.

    Args:
        classes: Those of trained weights, which number the folders unless they are mere numbers.

    Returns:
        Each split's rows ("train" by default), each file's label (−1 if it has none), and the classes.
    """
    places = [name.split("/")[:-1] for name in names]
    splits = np.array([next(filter(None, map(_split_named, place)), "train") for place in places])
    places = [[part for part in place if not _split_named(part)] for place in places]
    # A folder around all the files names no class.
    while all(places) and len({place[0] for place in places}) == 1 and places[0][0] not in classes:
        places = [place[1:] for place in places]
    present = {place[0] for place in places if place}
    if list(classes) == [str(label) for label in range(len(classes))] and not present <= set(classes):
        classes = sorted(present)
    if unknown := sorted(present - set(classes)):
        raise UserError(f"{root} has classes that the weights were not trained on: {abridge(unknown)}.")
    numbers = {name: label for label, name in enumerate(classes)}
    labels = np.array([numbers[place[0]] if place else -1 for place in places])
    return {x: np.flatnonzero(splits == x) for x in _SPLIT_NAMES if x in splits}, labels, list(classes)


def find_splits(root: Path) -> dict[str, Path]:
    """The "train", "val" and "test" folders under `root`, by any of their usual names.

    A lone folder around them, as unpacking an archive leaves, is looked into.
    """
    names = subfolders(root)
    found = {}
    for split, aliases in _SPLIT_NAMES.items():
        matches = [name for name in names if name.lower() in aliases]
        if len(matches) > 1:
            raise UserError(f"{root} has both {' and '.join(matches)}. Keep one as the {split} split.")
        if matches:
            found[split] = root / matches[0]
    if not found and len(names) == 1 and (root / names[0]).resolve() != root.resolve():
        return find_splits(root / names[0])
    return found


def scan_classes(
    folder: Path, classes: Sequence[str], suffixes: Collection[str], *, ignore_others: bool = False
) -> tuple[FileList, np.ndarray]:
    """The files under each class's folder, with their positions in `classes` as int64 labels.

    A class may be missing. A folder that is not one of `classes` is an error, unless `ignore_others`.
    """
    numbers = {name: label for label, name in enumerate(classes)}
    present = [name for name in subfolders(folder) if name in numbers or not ignore_others]
    if unknown := [name for name in present if name not in numbers]:
        raise UserError(
            f"{folder} has folders that are not among the training classes: {abridge(unknown)}.\n"
            f"The classes are {abridge(classes, 10)}. Rename or remove those folders."
        )
    counts = []

    def names() -> Iterator[str]:
        for name in present:
            files = [f"{name}/{file}" for file in walk(folder / name, suffixes)]
            counts.append(len(files))
            yield from files

    files = FileList(folder, names())
    return files, np.repeat(np.array([numbers[name] for name in present], np.int64), counts)
