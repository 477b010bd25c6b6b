"""Finds the folder of the training faces below `data.root`."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from core.data.folders import descend, files_in, find_splits, subfolders, unwrapped
from core.errors import UserError

RECORD_FILE = "train.rec"
OTHER_LAYOUTS = 'projects/invreg/README.md has short scripts for other lists, under "Other layouts".'


@contextlib.contextmanager
def pointing_to_scripts() -> Iterator[None]:
    """Adds `OTHER_LAYOUTS` to any refusal."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{error}\n{OTHER_LAYOUTS}") from error


def descent(root: Path) -> list[Path]:
    """`root`, and then each folder that only wraps the faces: train/, images/, or the data set's own.

    The last one holds train.rec or the identities' folders. Pair files may lie in any of them.
    """
    chain = [root]
    while not (chain[-1] / RECORD_FILE).is_file():
        inner = _next_folder(chain[-1])
        if any(outer.resolve().is_relative_to(inner.resolve()) for outer in chain):
            break  # There is no further one, or it is a link that leads back up.
        chain.append(inner)
    return chain


def _next_folder(outer: Path) -> Path:
    """The wrapper inside `outer`, or else `outer` itself."""
    if wrappers := _named_wrappers(outer):
        return wrappers[0]

    def holds_the_set(folder: Path) -> bool:
        return folder != outer and bool(files_in(folder, RECORD_FILE, "*.bin") or _named_wrappers(folder))

    inner = descend(outer, holds_the_set)
    if inner != outer:
        return inner
    lone_folders = unwrapped(outer)[1:]
    return lone_folders[0] if lone_folders else outer


def _named_wrappers(folder: Path) -> list[Path]:
    """The train/ and images/ in `folder`, unless they hold images directly, as an identity's folder does."""
    splits = find_splits(folder)
    candidates = [splits["train"]] if "train" in splits else []
    names = subfolders(folder)
    for wanted in ("train", "images"):
        candidates += [folder / name for name in names if name.lower() == wanted]
    return [path for path in candidates if subfolders(path) or files_in(path, RECORD_FILE)]


def branch_to(folder: Path, chain: Sequence[Path], label_level: int) -> list[Path]:
    """The folder at which the way to `folder` leaves a `descent`, unless it may be a group of identities."""
    on_the_way = [outer.absolute() for outer in chain]
    for path in (folder, *folder.parents):
        if path in on_the_way:
            break
        if path.parent in on_the_way:
            return [] if path.parent == on_the_way[-1] and label_level > 1 else [path]
    return []
