"""Finds the training faces below `data.root`, and says what lies unused beside them."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from core.data import Screen
from core.data.folders import descend, files_in, find_splits, subfolders, unwrapped, walk
from core.data.images import IMAGE_SUFFIXES
from core.errors import UserError

RECORD_FILE = "train.rec"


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
    wrappers = _named_wrappers(outer)
    if wrappers:
        return wrappers[0]

    def holds_the_set(folder: Path) -> bool:
        if folder == outer:
            return False
        return bool(files_in(folder, RECORD_FILE, "*.bin") or _named_wrappers(folder))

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


def held_out_folders(chain: Sequence[Path]) -> dict[str, Path]:
    """By split, any val/ and test/ in the `descent` that hold folders, which are then identities."""
    found: dict[str, Path] = {}
    for split, folder in itertools.product(("val", "test"), chain):
        path = find_splits(folder).get(split)
        if split not in found and path is not None and subfolders(path):
            found[split] = unwrapped(path)[-1]
    return found


def report_unused(chain: Sequence[Path], used: Sequence[Path], screen: Screen) -> None:
    """Tells the screen of the folders of images and the record files in the `descent` that nothing reads.

    Args:
        used: The folders that the training faces and the pairs' images come from.
    """
    has_records = (chain[-1] / RECORD_FILE).is_file()
    outer_folders = chain if has_records else chain[:-1]
    read = [folder.absolute() for folder in used]

    def is_read(folder: Path) -> bool:
        folder = folder.absolute()
        if any(other.is_relative_to(folder) for other in [*read, chain[-1].absolute()]):
            return True
        return any(folder.is_relative_to(other) for other in read)

    neighbours = [outer / name for outer in outer_folders for name in subfolders(outer)]
    unused = [str(folder) for folder in neighbours if not is_read(folder) and _has_an_image(folder)]
    screen.pass_over("folders of images beside the training faces", unused)

    record_files = [path for folder in chain for path in files_in(folder, "*.rec")]
    other_records = [str(path) for path in record_files if path.name != RECORD_FILE]
    screen.pass_over("record files", other_records, f"Only {RECORD_FILE} is read.")


def _has_an_image(folder: Path) -> bool:
    try:
        return any(walk(folder, IMAGE_SUFFIXES))
    except UserError:  # It cannot be listed, and nothing needs it.
        return False
