"""Reads lists such as modelnet40_train.txt, which have a line for each shape of a split."""

import collections
import re
from pathlib import Path

import numpy as np

from core.data import Screen, history
from core.data.folders import FileList, unwrapped
from core.data.split_names import split_named
from core.datasets.lookup import FileIndex
from core.datasets.scanning import Scan
from core.datasets.tables import lines
from core.errors import UserError, abridge
from projects.vipformer.data.formats import SHAPE_SUFFIXES, without_suffix

_NAME = re.compile(r"(?P<set>.*?)[_-]?(?P<split>train|val|test)\.txt", re.IGNORECASE)


def find(scan: Scan, wanted: str) -> dict[str, Path]:
    """The lists by split, if the folders name no splits. `wanted` is `data.split_lists`."""
    root = scan.files.root
    if wanted == "none" or any(split_named(name) for folder in scan.folders for name in folder.split("/")):
        return {}
    tops = unwrapped(root)
    sets: dict[str, dict[str, Path]] = collections.defaultdict(dict)
    for path in (root / name for name in scan.others):
        if path.parent in tops and (match := _NAME.fullmatch(path.name)):
            sets[match["set"]][match["split"].lower()] = path
    sets = {name: lists for name, lists in sets.items() if "train" in lists and len(lists) > 1}
    if not wanted and len(sets) < 2:
        return next(iter(sets.values()), {})
    name = wanted or "modelnet40"  # modelnet40_normal_resampled has ModelNet10's lists too.
    if name not in sets:
        found = abridge(list(sets)) or "no set"
        raise UserError(f"{root} has split lists for {found}. Choose with data.split_lists.")
    return sets[name]


def rows_by_split(
    lists: dict[str, Path], files: FileList, encoding: str, screen: Screen
) -> dict[str, np.ndarray]:
    """The indices of each list's files, which it names with or without their folders and suffixes."""
    index = FileIndex(files.root, files.names(), "shape")
    splits = {}
    for split, path in lists.items():
        rows = set()
        for number, line in lines(path, encoding):
            stem = without_suffix(line) if Path(line).suffix.lower() in SHAPE_SUFFIXES else line
            try:
                rows.add(index.rows[index.find(f"{path}, line {number}", line, stem)])
            except UserError as error:
                history.refuse(f"{error} Correct the list or, to do without it, set data.split_lists=none.")
        splits[split] = np.array(sorted(rows), np.int64)
    if splits:
        unlisted = files.where(~np.isin(np.arange(len(files)), np.concatenate(list(splits.values()))))
        screen.pass_over("shapes that no split list names", unlisted.names(), "See data.split_lists.")
    return splits
