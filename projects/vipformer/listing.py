"""Lists the shapes and images under a folder, and reads the text files that put shapes in splits."""

import collections
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from core.data import Screen
from core.data.folders import files_in, split_named, unwrapped, walk
from core.data.images import IMAGE_SUFFIXES
from core.data.packed import is_folder
from core.data.tables import lines
from core.errors import UserError, abridge
from projects.vipformer.shape_files import SHAPE_SUFFIXES, holds_shape

_log = logging.getLogger(__name__)
_SPLIT_LIST = re.compile(r"(?P<set>.*?)[_-]?(?P<split>train|val|test)\.txt", re.IGNORECASE)
_MAIN_SUFFIXES = (".ply", ".off", ".obj", ".npy")
"""Files in these formats are always read. One in another format is skipped if it has the name of another."""


class Listing(NamedTuple):
    """The relative paths of a folder's shape files, and the full paths of its other files, less images."""

    shapes: list[str]
    others: list[str]


def without_suffix(name: str) -> str:
    """A relative path without its file's suffix."""
    return str(PurePosixPath(name).with_suffix(""))


def list_shapes(folder: Path, screen: Screen) -> Listing:
    """Walks a folder, which need not exist. Exports of one shape in several formats count once."""
    if not is_folder(folder):
        return Listing([], [])
    others: list[str] = []
    shapes = []
    for name in walk(folder, SHAPE_SUFFIXES, others=others):
        if holds_shape(folder / name):
            shapes.append(name)
        else:
            others.append(f"{folder}/{name}")
    others = [path for path in others if Path(path).suffix.lower() not in IMAGE_SUFFIXES]
    return Listing(_without_copies(folder, shapes, screen), others)


def _without_copies(folder: Path, names: list[str], screen: Screen) -> list[str]:
    main_stems = collections.Counter(
        without_suffix(name) for name in names if name.lower().endswith(_MAIN_SUFFIXES)
    )
    repeated = [stem for stem, count in main_stems.items() if count > 1]
    if repeated:
        _log.warning(
            "%s has files of one name in several formats, and each counts as a shape: %s. If they are "
            "copies, a hold-out may score shapes that were trained on, so keep one format.",
            folder,
            abridge(repeated),
        )

    taken = set(main_stems)
    kept = []
    copies = []
    for name in names:
        stem = without_suffix(name)
        if stem in taken and not name.lower().endswith(_MAIN_SUFFIXES):
            copies.append(f"{folder}/{name}")
        else:
            kept.append(name)
            taken.add(stem)
    screen.pass_over("files with the name of a shape in another format", copies)
    return kept


def find_split_lists(root: Path, wanted: str) -> dict[str, Path]:
    """Lists such as modelnet40_train.txt and modelnet40_test.txt, by split. There may be none.

    Args:
        wanted: What their names start with, or "none". If empty, "modelnet40" or the only set of lists.
    """
    if wanted == "none":
        return {}
    sets = _sets_of_lists(root)
    if not wanted and not sets:
        return {}
    if not wanted and len(sets) == 1:
        return next(iter(sets.values()))
    name = wanted or "modelnet40"  # modelnet40_normal_resampled has ModelNet10's lists too.
    if name not in sets:
        raise UserError(
            f"{root} has split lists for {abridge(list(sets)) or 'no set'}. Choose with data.split_lists."
        )
    return sets[name]


def _sets_of_lists(root: Path) -> dict[str, dict[str, Path]]:
    """By the start of their names, the sets that have a training list and at least one other."""
    sets: dict[str, dict[str, Path]] = collections.defaultdict(dict)
    for folder in unwrapped(root):
        for path in files_in(folder, "*.txt"):
            match = _SPLIT_LIST.fullmatch(path.name)
            if match and not holds_shape(path):
                sets[match["set"]][match["split"].lower()] = path
    return {name: lists for name, lists in sets.items() if "train" in lists and len(lists) > 1}


def has_split_folders(names: Iterable[str]) -> bool:
    """Whether any of these relative paths goes through a folder such as train/."""
    return any(split_named(folder) for name in names for folder in name.split("/")[:-1])


def listed_rows(lists: dict[str, Path], names: Sequence[str], screen: Screen) -> dict[str, np.ndarray]:
    """For each split, the indices into `names` of the shapes that its list has.

    A list has a line for each shape: its file's name, with or without its folders and its suffix.
    """
    rows_by_spelling: dict[str, list[int]] = collections.defaultdict(list)
    for row, name in enumerate(names):
        parts = without_suffix(name).split("/")
        for start in range(len(parts)):
            rows_by_spelling["/".join(parts[start:])].append(row)

    splits = {split: _rows_of_list(path, rows_by_spelling, names, screen) for split, path in lists.items()}
    unlisted = np.setdiff1d(np.arange(len(names)), np.concatenate(list(splits.values())))
    screen.pass_over(
        "shapes that no split list names", (names[row] for row in unlisted), "See data.split_lists."
    )
    return splits


def _rows_of_list(
    path: Path, rows_by_spelling: dict[str, list[int]], names: Sequence[str], screen: Screen
) -> np.ndarray:
    rows: list[int] = []
    absent = []
    for number, line in lines(path):
        entry = PurePosixPath(line.replace("\\", "/"))
        if entry.suffix.lower() in SHAPE_SUFFIXES:
            entry = entry.with_suffix("")
        matches = rows_by_spelling.get(str(entry), [])
        if len(matches) > 1:
            raise UserError(
                f"{path}, line {number}: {line} could be {names[matches[0]]} or {names[matches[1]]}."
            )
        if not matches:
            absent.append(f"{path}: {line}")
        rows += matches
    if not rows:
        raise UserError(f"{path} names none of the shape files. data.split_lists=none ignores it.")
    screen.pass_over("listed shapes that have no file", absent)
    return np.unique(np.array(rows, np.int64))


def images_by_owner(
    images: Iterable[str], owners: Sequence[str], *, anywhere: bool = False
) -> list[list[str]]:
    """The images of each owner: those whose path starts with it, followed by "/", "_", "-" or ".".

    An image that fits several owners goes to the longest.

    Args:
        images: Relative paths.
        anywhere: The owners are bare names, which may start at any folder of a path.
    """
    owned: dict[str, list[str]] = {owner: [] for owner in owners}
    for image in images:
        starts = [0]
        if anywhere:
            starts += [slash.end() for slash in re.finditer("/", image)]
        ends = [separator.start() for separator in re.finditer(r"[/_.-]", image)]
        candidates = (image[start:end] for start in starts for end in ends)
        matches = [candidate for candidate in candidates if candidate in owned]
        if matches:
            owned[max(matches, key=len)].append(image)
    return [owned[owner] for owner in owners]
