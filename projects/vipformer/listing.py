"""Lists the shape files under a folder, and reads the lists that put them in splits."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen
from core.data.folders import files_in, split_named, unwrapped, walk
from core.data.images import IMAGE_SUFFIXES
from core.data.packed import is_folder
from core.data.tables import lines
from core.errors import UserError, abridge
from projects.vipformer.formats.text import is_cloud_text
from projects.vipformer.shape_files import SHAPE_SUFFIXES

_LIST = re.compile(r"(.*?)[_-]?(train|val|test)\.txt", re.IGNORECASE)
_PREFERRED = (".ply", ".off", ".obj", ".npy")


def shape_files(folder: Path, screen: Screen) -> list[str]:
    """The relative paths of the shapes.

    Notes in .txt files, and second copies of a shape, are passed over.
    """
    if not is_folder(folder):
        return []
    others: list[str] = []
    names = list(walk(folder, SHAPE_SUFFIXES, others))
    stems = {name.rpartition(".")[0] for name in names if name.lower().endswith(_PREFERRED)}
    kept, copies = [], []
    for name in names:
        if name.lower().endswith(".txt") and not is_cloud_text(folder / name):
            others += [] if _LIST.fullmatch(PurePosixPath(name).name) else [f"{folder}/{name}"]
        elif not name.lower().endswith(_PREFERRED) and name.rpartition(".")[0] in stems:
            copies.append(f"{folder}/{name}")
        else:
            kept.append(name)
    screen.pass_over(
        "files that are no shapes", (x for x in others if Path(x).suffix.lower() not in IMAGE_SUFFIXES)
    )
    screen.pass_over("files with the name of a shape in another format", copies)
    return kept


def split_lists(config: ConfigDict, root: Path) -> dict[str, Path]:
    """Lists such as modelnet40_train.txt and modelnet40_test.txt, by split. There may be none."""
    sets: dict[str, dict[str, Path]] = {}
    for path in (path for folder in unwrapped(root) for path in files_in(folder, "*.txt")):
        if (match := _LIST.fullmatch(path.name)) and not is_cloud_text(path):
            sets.setdefault(match[1], {})[str(split_named(match[2]))] = path
    sets = {name: lists for name, lists in sets.items() if "train" in lists and len(lists) > 1}
    wanted = config.data.split_lists or ("modelnet40" if "modelnet40" in sets else "")
    if wanted == "none" or not (sets or wanted):
        return {}
    if wanted in sets or (not wanted and len(sets) == 1):
        return sets[wanted] if wanted else next(iter(sets.values()))
    raise UserError(
        f"{root} has split lists for {abridge(list(sets)) or 'no set'}. Choose with data.split_lists."
    )


def listed_rows(lists: dict[str, Path], names: Sequence[str], screen: Screen) -> dict[str, np.ndarray]:
    """Each split's places in `names`.

    A list has a line for each shape: its name, with or without its folder.
    """
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        parts = PurePosixPath(name).with_suffix("").parts
        for start in range(len(parts)):
            places.setdefault("/".join(parts[start:]), []).append(place)
    rows = {}
    for split, path in lists.items():
        found = []
        absent = []
        for number, line in lines(path):
            name = PurePosixPath(line.replace("\\", "/"))
            matches = places.get(
                str(name.with_suffix("") if name.suffix.lower() in SHAPE_SUFFIXES else name), []
            )
            if len(matches) > 1:
                raise UserError(
                    f"{path}, line {number}: {line} could be {names[matches[0]]} or {names[matches[1]]}."
                )
            if not matches:
                absent.append(f"{path}: {line}")
            found += matches
        if not found:
            raise UserError(f"{path} names none of the shape files. data.split_lists=none ignores it.")
        screen.pass_over("listed shapes that have no file", absent)
        rows[split] = np.unique(np.array(found, np.int64))
    unlisted = np.setdiff1d(np.arange(len(names)), np.concatenate(list(rows.values())))
    screen.pass_over(
        "shapes that no split list names", (names[row] for row in unlisted), "See data.split_lists."
    )
    return rows
