"""Lists folders and their files.

Listings are sorted, leave out hidden files, and include files that still lie in an archive
(`core.data.packed`). Symbolic links are followed, except those that would lead in a loop.
"""

import fnmatch
import logging
import os
import unicodedata
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from core.data import packed
from core.data.file_list import FileList
from core.data.split_names import SPLIT_ALIASES, split_named, splits_among
from core.errors import UserError, abridge

__all__ = ["input_list"]

_log = logging.getLogger(__name__)
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found", "Thumbs.db", "desktop.ini"}
_SEARCH_DEPTH = 2
_SEARCH_WIDTH = 64


def composed(name: str) -> str:
    """A name in Unicode's NFC form, with each accented letter as one character. macOS often stores two."""
    return unicodedata.normalize("NFC", name)


def named(folder: Path, relative: str) -> Path:
    """The path that a text file means, whichever slashes it uses and however accents are stored."""
    relative = relative.replace("\\", "/")
    for form in ("NFC", "NFD"):
        path = folder / unicodedata.normalize(form, relative)
        if packed.exists(path):
            return path
    return folder / relative


def numbered(count: int) -> list[str]:
    """The names of classes that have none: "0", "1" and so on."""
    return [str(label) for label in range(count)]


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or is what operating systems and notebooks leave behind."""
    return not name or name.startswith(".") or name in _CLUTTER


def _entries(folder: Path) -> list[tuple[str, bool]]:
    """The sorted names in a folder, without clutter, each with whether it is a folder."""
    try:
        listing = packed.listing(folder)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    return sorted((name, is_folder) for name, is_folder in listing.items() if not is_clutter(name))


def _is_loop(path: Path) -> bool:
    """Whether `path` is a link to a folder that the path has already passed through, or to one above."""
    if not os.path.islink(path):  # noqa: PTH114
        return False
    target = path.resolve()
    ancestors = Path(os.path.normpath(path.absolute())).parents  # Without the folders that ".." leaves.
    return any(ancestor.resolve().is_relative_to(target) for ancestor in (path.parent, *ancestors))


def subfolders(folder: Path) -> list[str]:
    """The names of the folders directly in `folder`."""
    return [name for name, is_folder in _entries(folder) if is_folder and not _is_loop(folder / name)]


def files_in(folder: Path, *patterns: str) -> list[Path]:
    """The files directly in `folder`, if it exists, that match one of the shell patterns in any case."""
    if not packed.is_folder(folder):
        return []
    found = []
    for name, is_folder in _entries(folder):
        matches = any(fnmatch.fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
        if matches and not is_folder and packed.is_file(folder / name):
            found.append(folder / name)
    return found


def folders_at(folder: Path, level: int) -> list[str]:
    """The relative paths of the folders that are `level` levels below `folder`, counted from 1."""
    found = subfolders(folder)
    for _ in range(level - 1):
        found = [f"{outer}/{name}" for outer in found for name in subfolders(folder / outer)]
    return found


def unwrapped(folder: Path, is_wrapper: Callable[[Path], object] = subfolders) -> list[Path]:
    """Steps into wrapper folders, such as the extra one that unpacking an archive often leaves.

    Args:
        is_wrapper: Whether to step into a folder that is the only one in its parent. By default, if it has
            folders of its own.

    Returns:
        `folder`, and then each folder that was stepped into. The innermost is last.
    """
    chain = [folder]
    while True:
        names = subfolders(chain[-1])
        if len(names) != 1 or not is_wrapper(chain[-1] / names[0]):
            return chain
        chain.append(chain[-1] / names[0])


def descend(root: Path, fits: Callable[[Path], object]) -> Path:
    """The one shallowest folder that `fits`: `root`, or one up to two levels below. If none does, `root`."""
    level = [root]
    for depth in range(_SEARCH_DEPTH + 1):
        found = [folder for folder in level if fits(folder)]
        if len(found) > 1:
            names = abridge([str(folder.relative_to(root)) for folder in found])
            raise UserError(f"{root} holds several data sets: {names}. Point data.root at one of them.")
        if found:
            return found[0]
        if depth < _SEARCH_DEPTH:
            level = [folder / name for folder in level for name in subfolders(folder)]
            if len(level) > _SEARCH_WIDTH:
                break
            # A folder in an archive is readable, but is not on disk.
            level = [folder for folder in level if os.access(folder, os.R_OK) or not folder.exists()]
    return root


def walk(folder: Path, suffixes: Collection[str], *, others: list[str] | None = None) -> Iterator[str]:
    """The relative paths of the files at any depth under `folder` that have one of `suffixes`, in any case.

    Args:
        suffixes: In lower case, with the dot.
        others: A list to which the full paths of the files with other suffixes are appended.
    """
    for name, is_folder in _entries(folder):
        if is_folder:
            if not _is_loop(folder / name):
                for inner in walk(folder / name, suffixes, others=others):
                    yield f"{name}/{inner}"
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
    files = FileList(path, walk(path, suffixes, others=others))
    if not files:
        raise UserError(f"--input: {path} holds no {', '.join(sorted(suffixes))} files.")
    if others:
        _log.warning("Passed over %d files of other kinds: %s.", len(others), abridge(others))
    return files


def find_splits(root: Path) -> dict[str, Path]:
    """The "train", "val" and "test" folders in `root`, by any of their usual names."""
    names = subfolders(root)
    split_of = splits_among(names)
    # Beside bus/ and car/, a train/ without folders of its own is a class.
    if not any(subfolders(root / name) for name in split_of) and not all(map(split_named, names)):
        return {}
    found = {}
    for split in SPLIT_ALIASES:
        matches = [name for name in split_of if split_of[name] == split]
        if len(matches) > 1:
            raise UserError(f"{root} has both {' and '.join(matches)}. Keep one as the {split} split.")
        if matches:  # Unpacking train.zip into train/ gives train/train/.
            found[split] = unwrapped(root / matches[0], lambda inner: inner.name == inner.parent.name)[-1]
    return found
