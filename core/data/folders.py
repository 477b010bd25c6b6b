"""Finds examples in folders laid out as `[split/]class/**/file`."""

import fnmatch
import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from core.data import packed
from core.errors import UserError, abridge

__all__ = [
    "FileList",
    "composed",
    "descend",
    "files_in",
    "find_splits",
    "folders_at",
    "input_files",
    "input_list",
    "label_by_folders",
    "named",
    "numbered",
    "scan_classes",
    "split_in_name",
    "split_named",
    "splits_among",
    "subfolders",
    "unwrapped",
    "walk",
]

_log = logging.getLogger(__name__)
_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found", "Thumbs.db", "desktop.ini"}
_NAMES_AT_ONCE = 2**16
_SEARCH_DEPTH, _SEARCH_WIDTH = 2, 64


class FileList:
    """Paths under a root, packed into two arrays: millions of strings would be copied into each worker."""

    def __init__(self, root: Path, relative: Iterable[str]) -> None:
        self.root = root
        joined = bytearray()
        for name in relative:
            joined += os.fsencode(name) + b"\0"
        self.packed = np.frombuffer(joined, np.uint8)
        self._ends = np.flatnonzero(self.packed == 0)

    @staticmethod
    def grouped(root: Path, groups: Iterable[Sequence[str]]) -> tuple["FileList", np.ndarray]:
        """The paths of some groups, with only one group's strings in memory at a time; and their sizes."""
        sizes = []

        def names() -> Iterator[str]:
            for group in groups:
                sizes.append(len(group))
                yield from group

        return FileList(root, names()), np.array(sizes, np.int64)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Path:
        start = self._ends[index - 1] + 1 if index else 0
        return self.root / os.fsdecode(self.packed[start : self._ends[index]].tobytes())

    def __iter__(self) -> Iterator[Path]:
        return map(self.__getitem__, range(len(self)))

    def encoded(self, start: int, stop: int) -> list[bytes]:
        """The relative paths from `start` up to `stop`, as the system takes them."""
        first = self._ends[start - 1] + 1 if start else 0
        return self.packed[first : self._ends[min(stop, len(self)) - 1]].tobytes().split(b"\0")

    def take(self, rows: np.ndarray) -> "FileList":
        """The paths at these places, in that order."""
        return FileList(self.root, (os.fsdecode(self.encoded(row, row + 1)[0]) for row in rows.tolist()))

    def folders(self) -> set[str]:
        """The relative paths of the folders that the files are in."""
        starts = range(0, len(self), _NAMES_AT_ONCE)
        names = (name for start in starts for name in self.encoded(start, start + _NAMES_AT_ONCE))
        return set(map(os.fsdecode, {name.rpartition(b"/")[0] for name in names}))

    def where(self, kept: np.ndarray) -> "FileList":
        """The paths for which `kept` [n] is true."""
        if kept.all():
            return self
        return FileList(self.root, itertools.compress(os.fsdecode(self.packed.tobytes()).split("\0"), kept))


def composed(name: str) -> str:
    """A name with each accented letter as one character. macOS and its archives often store two."""
    return unicodedata.normalize("NFC", name)


def named(folder: Path, relative: str) -> Path:
    """The path that a text file means, whichever slashes it uses and however accents are stored."""
    relative = relative.replace("\\", "/")
    spellings = (folder / unicodedata.normalize(form, relative) for form in ("NFC", "NFD"))
    return next(filter(packed.exists, spellings), folder / relative)


def numbered(count: int) -> list[str]:
    """The names of classes that have none: "0", "1" and so on."""
    return [str(label) for label in range(count)]


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or is what operating systems and notebooks leave behind."""
    return name[:1] in ("", ".") or name in _CLUTTER


def _entries(folder: Path) -> list[tuple[str, bool]]:
    """The sorted names in a folder, without clutter, each with whether it is a folder."""
    try:
        return sorted(entry for entry in packed.listing(folder).items() if not is_clutter(entry[0]))
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error


def subfolders(folder: Path) -> list[str]:
    """The sorted names of the visible folders in `folder`, without links that lead back up."""
    return [name for name, is_folder in _entries(folder) if is_folder and not _leads_back(folder / name)]


def _leads_back(path: Path) -> bool:
    if not os.path.islink(path):  # noqa: PTH114
        return False
    target = path.resolve()
    # Without "..", whose folders the path only passes through.
    above = Path(os.path.normpath(path.absolute())).parents
    return any(outer.resolve().is_relative_to(target) for outer in (path.parent, *above))


def files_in(folder: Path, *patterns: str) -> list[Path]:
    """The sorted visible files directly in `folder`, if it exists, that match a shell pattern in any case."""
    names = (
        [name for name, is_folder in _entries(folder) if not is_folder] if packed.is_folder(folder) else []
    )
    fitting = (name for name in names if any(fnmatch.fnmatchcase(name.lower(), x.lower()) for x in patterns))
    return [folder / name for name in fitting if packed.is_file(folder / name)]


def folders_at(folder: Path, level: int) -> list[str]:
    """The sorted relative paths of the folders that are so many levels below `folder`."""
    found = subfolders(folder)
    for _ in range(level - 1):
        found = [f"{outer}/{name}" for outer in found for name in subfolders(folder / outer)]
    return found


def unwrapped(folder: Path, is_wrapper: Callable[[Path], object] = subfolders) -> list[Path]:
    """`folder`, and then in turn each lone folder inside it for which `is_wrapper` holds.

    By default that is one with folders of its own. A link that leads back up ends the descent.
    """
    chain = [folder]
    while len(names := subfolders(chain[-1])) == 1 and is_wrapper(chain[-1] / names[0]):
        chain.append(chain[-1] / names[0])
    return chain


def descend(root: Path, fits: Callable[[Path], object]) -> Path:
    """The one folder that `fits`, at most two levels below `root` or that itself. If none does, `root`."""
    level = [root]
    for depth in range(_SEARCH_DEPTH + 1):
        if len(found := [folder for folder in level if fits(folder)]) > 1:
            names = abridge([str(folder.relative_to(root)) for folder in found])
            raise UserError(f"{root} holds several data sets: {names}. Point data.root at one of them.")
        if found:
            return found[0]
        if depth < _SEARCH_DEPTH:
            level = [folder / name for folder in level for name in subfolders(folder)]
            if len(level) > _SEARCH_WIDTH:
                break
            level = [folder for folder in level if os.access(folder, os.R_OK) or not folder.exists()]
    return root


def walk(folder: Path, suffixes: Collection[str], others: list[str] | None = None) -> Iterator[str]:
    """The relative paths of files with these suffixes, in any case, sorted. Links are followed.

    Args:
        others: Takes the full paths of the files with other suffixes.
    """
    for name, is_folder in _entries(folder):
        if is_folder:
            if not _leads_back(folder / name):
                yield from (f"{name}/{x}" for x in walk(folder / name, suffixes, others))
        elif name[name.rfind(".") :].lower() in suffixes:
            yield name
        elif others is not None:
            others.append(f"{folder}/{name}")


def input_list(path: Path | None, suffixes: Collection[str]) -> FileList:
    """What `--input` names: one file of any suffix, or a folder's files with these suffixes."""
    if path is None:
        raise UserError("--mode=predict needs --input=FILE_OR_FOLDER.")
    if not packed.exists(path):
        raise UserError(f"--input: {path} does not exist.")
    if not packed.is_folder(path):
        return FileList(path.parent, [path.name])
    others: list[str] = []
    files = FileList(path, walk(path, suffixes, others))
    if files and others:
        _log.warning("Passed over %d files of other kinds: %s.", len(others), abridge(others))
    if not files:
        raise UserError(f"--input: {path} holds no {', '.join(sorted(suffixes))} files.")
    return files


def input_files(path: Path | None, suffixes: Collection[str]) -> list[Path]:
    """`input_list` as a plain list, which takes about ten times the memory."""
    return list(input_list(path, suffixes))


def split_named(name: str) -> str | None:
    """Which of "train", "val" and "test" a name such as "Validation" stands for, if any."""
    return next((split for split, aliases in _SPLIT_NAMES.items() if name.lower() in aliases), None)


def split_in_name(name: str) -> str | None:
    """The one split that a word in a name stands for, as in seg_train, testset or train-0001.tar."""
    words = (word.removesuffix("set") for word in re.findall(r"[a-z]+", name.lower()))
    meant = set(filter(None, map(split_named, words)))
    return meant.pop() if len(meant) == 1 else None


def splits_among(folders: Iterable[str]) -> dict[str, str]:
    """The split that each of some names stands for, if any.

    Names such as seg_train or testset count only if there is both a training one and another.
    """
    exact, loose = {}, {}
    for name in folders:
        if split := split_named(name):
            exact[name] = split
        elif split := split_in_name(name):
            loose[name] = split
    both = {name: split for name, split in loose.items() if split not in exact.values()} | exact
    return both if {"train"} < set(both.values()) else exact


def label_by_folders(
    root: Path, names: Sequence[str], classes: Sequence[str] = (), *, level: int = 1
) -> tuple[dict[str, np.ndarray], np.ndarray, list[str]]:
    """Reads splits and classes off relative paths: `split/class/x` or `class/split/x`, with either optional.

    Args:
        classes: Those of trained weights, which number the folders unless they are mere numbers.
        level: Which folder below the split is the class, counted from 1.

    Returns:
        Each split's rows ("train" by default), each file's label (−1 if it has none), and the classes.
    """
    places = [composed(name).split("/")[:-1] for name in names]
    depths = itertools.zip_longest(*places, fillvalue="")
    meanings = [splits_among(set(folders)) for folders in depths]
    markers = [next((depth for depth, name in enumerate(x) if name in meanings[depth]), None) for x in places]
    # Beside bus/ and car/, a train/ that is no deeper than they are is a class.
    if None in markers and len(set(map(len, places))) == 1:
        markers = [None] * len(places)
    marked = zip(places, markers, strict=True)
    splits = np.array(["train" if depth is None else meanings[depth][x.pop(depth)] for x, depth in marked])
    # A folder around all the files names no class.
    while all(places) and len({place[0] for place in places}) == 1 and places[0][0] not in classes:
        places = [place[1:] for place in places]
    places = [place[level - 1 :] for place in places]
    present = {place[0] for place in places if place}
    if list(classes) == numbered(len(classes)) and not present <= set(classes):
        classes = sorted(present)
    if unknown := sorted(present - set(classes)):
        raise UserError(f"{root} has classes that the weights were not trained on: {abridge(unknown)}.")
    numbers = {name: label for label, name in enumerate(classes)}
    labels = np.array([numbers[place[0]] if place else -1 for place in places])
    return {x: np.flatnonzero(splits == x) for x in _SPLIT_NAMES if x in splits}, labels, list(classes)


def find_splits(root: Path) -> dict[str, Path]:
    """The "train", "val" and "test" folders in `root`, by any of their usual names."""
    names = subfolders(root)
    marked = splits_among(names)
    # Beside bus/ and car/, a train/ without folders of its own is a class.
    if not any(subfolders(root / name) for name in marked) and not all(map(split_named, names)):
        return {}
    found = {}
    for split in _SPLIT_NAMES:
        if len(matches := [name for name in marked if marked[name] == split]) > 1:
            raise UserError(f"{root} has both {' and '.join(matches)}. Keep one as the {split} split.")
        if matches:
            folder = root / matches[0]
            # Unpacking train.zip into train/ doubles it.
            found[split] = unwrapped(folder, lambda inner: inner.name == inner.parent.name)[-1]
    return found


def scan_classes(
    folder: Path,
    classes: Sequence[str],
    suffixes: Collection[str],
    *,
    ignore_others: bool = False,
    level: int = 1,
    others: list[str] | None = None,
) -> tuple[FileList, np.ndarray]:
    """The files under each class's folder, with their positions in `classes` as int64 labels.

    A class may be missing. A folder that is not one of `classes` is an error, unless `ignore_others`.

    Args:
        level: How far below `folder` the classes' folders are. A class is such a one's path or name.
        others: Takes the full paths of the files with other suffixes, and of those outside the classes.
    """
    numbers = {composed(name): label for label, name in enumerate(classes)}
    labels = {
        path: numbers.get(composed(path), numbers.get(composed(path.rpartition("/")[2])))
        for path in folders_at(folder, level)
    }
    unknown = [path for path, label in labels.items() if label is None]
    if unknown and not ignore_others:
        raise UserError(
            f"{folder} has folders that are not among the training classes: {abridge(unknown)}.\n"
            f"The classes are {abridge(classes, 10)}. Rename or remove those folders."
        )
    if others is not None:
        above = [folder, *(folder / path for depth in range(1, level) for path in folders_at(folder, depth))]
        others += [str(file) for outer in above for file in files_in(outer, "*")]
    present = {path: label for path, label in labels.items() if label is not None}
    groups = ([f"{path}/{file}" for file in walk(folder / path, suffixes, others)] for path in present)
    files, counts = FileList.grouped(folder, groups)
    return files, np.repeat(np.array(list(present.values()), np.int64), counts)
