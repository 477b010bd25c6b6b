"""Reads splits, classes and groups off the folders' names: `[split/]class/**` or `class/split/**`.

Where they have two readings, the data is refused.
"""

import collections
import itertools
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from core.data import history
from core.data.folders import composed, subfolders
from core.data.split_names import GROUP_FOLDER, split_in_name, split_named, splits_among, words_of
from core.datasets.manifest import SPLITS, Row
from core.datasets.scanning import Scan
from core.errors import UserError, abridge

_PART_NAME = re.compile(r"(?<![a-z])(part|images?|imgs?|batch|chunk|shard|fold)[ _-]*\d+", re.I)
_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
_ANNOTATION_FOLDERS = {"masks", "mask", "labels", "label", "annotations", "gt", "ground_truth"}

Paths = Sequence[list[str]]
"""Each is a list of folder names."""


def read_folders(scan: Scan, options: ConfigDict, known: Sequence[str], kind: str = "classes") -> list[Row]:
    """A row for each of the scan's folders.

    Args:
        options: The config's `data`.
        known: The class names of any trained weights.
        kind: What messages call the labels. Folders of "identities" may be named like people, or be empty.
            At a deeper `label_level` an identity's label includes the folders above it, as in east/ann.
    """
    root = scan.files.root
    splits, paths = take_out_splits([composed(name).split("/") if name else [] for name in scan.folders])
    # The paths that name the classes: those of the training split, if there is one.
    leading = next((split for split in SPLITS if split in splits), "")
    environment_level = options.get("environment_level", 0)
    level = options.label_level or (2 if environment_level == 1 else 1)
    if level == environment_level:
        raise UserError(f"data.label_level and data.environment_level are both {level}.")
    if environment_level:
        paths = _with_blank_environments(splits, paths, environment_level, max(level, environment_level))
    own = [path for path, split in zip(paths, splits, strict=True) if split == leading]
    # Training may have a single environment, whose folder is no wrapper.
    in_splits = [path for path, split in zip(paths, splits, strict=True) if split or not leading]
    wrappers = _wrapper_depth(in_splits if 0 < environment_level < level else own, known)
    if options.label_level or environment_level:  # The user may have counted them.
        wrappers = min(wrappers, max(0, max(map(len, own), default=0) - max(level, environment_level)))
    own = [path[wrappers + level - 1 :] for path in own if len(path) >= wrappers + level]
    classes = {path[0] for path in own}
    if not classes <= set(known):
        _check_classes(root, own, options, kind, is_split=bool(leading))

    skipped = {leading: wrappers}
    for other in set(splits) - {leading}:
        theirs = [path for path, split in zip(paths, splits, strict=True) if split == other]
        skipped[other] = _wrapper_depth(theirs, {*classes, *known}) if level == 1 and other else wrappers
    rows = []
    for folder, split, path in zip(scan.folders, splits, paths, strict=True):
        inner = path[skipped[split] :]
        below = inner[level - 1 :]
        if leading and not split and not history.current().is_legacy:
            below = _outside_splits(root, folder, classes)
        elif split and not options.any_class_name:
            _check_inner_splits(root, folder, split, below[1:])
        group = group_in([name for name in path if name not in below[:1]], options)
        outer = inner[: level - 1] if kind == "identities" else []
        environment = "".join(inner[environment_level - 1 : environment_level])
        labels = ("/".join([*outer, below[0]]),) if below else None
        rows.append(Row(labels, split, group, environment=environment if below else ""))
    if kind == "classes":
        _check_no_empty_class(scan, rows, leading)
    return rows


def _with_blank_environments(splits: Sequence[str], paths: Paths, level: int, depth: int) -> Paths:
    """The paths, with an empty name at `level` in each split whose folders are one short of `depth`."""
    deepest: dict[str, int] = collections.defaultdict(int)
    for split, path in zip(splits, paths, strict=True):
        deepest[split] = max(deepest[split], len(path))
    return [
        [*path[: level - 1], "", *path[level - 1 :]] if path and deepest[split] == depth - 1 else path
        for split, path in zip(splits, paths, strict=True)
    ]


def take_out_splits(paths: Paths) -> tuple[list[str], Paths]:
    """Each path's split, or "", and the path without the folder that names it."""
    splits_by_depth = [splits_among(set(names)) for names in itertools.zip_longest(*paths, fillvalue="")]
    splits = []
    remaining = []
    parents_of_splits = set()
    are_leaves = True
    for path in paths:
        depth = next((depth for depth, name in enumerate(path) if name in splits_by_depth[depth]), None)
        if depth is None:
            splits.append("")
            remaining.append(path)
            continue
        splits.append(splits_by_depth[depth][path[depth]])
        remaining.append(path[:depth] + path[depth + 1 :])
        parents_of_splits.add(tuple(path[:depth]))
        are_leaves &= depth == len(path) - 1
    # Beside bus/ and car/, a train/ without folders of its own is a class.
    others = {tuple(path[:-1]) for path, split in zip(paths, splits, strict=True) if path and not split}
    if are_leaves and not parents_of_splits.isdisjoint(others):
        return [""] * len(paths), paths
    return splits, remaining


def group_in(path: Sequence[str], options: ConfigDict) -> str:
    """The first folder with a name such as patient007 or video_12."""
    if options.group_column == "none" or history.current().is_legacy:
        return ""
    return next((name.casefold() for name in path if GROUP_FOLDER.fullmatch(name)), "")


def _wrapper_depth(paths: Paths, classes: Collection[str]) -> int:
    """How many folders lie around all of the paths that go so deep. They name no class."""
    for depth, names in enumerate(itertools.zip_longest(*paths)):
        present = set(names) - {None}
        if len(present) > 1 or not present.isdisjoint(classes):
            return depth
    return max(map(len, paths), default=0)


def _outside_splits(root: Path, folder: str, classes: Collection[str]) -> list[str]:
    """A folder beside the splits is passed over if it has no labels, and otherwise refused."""
    if folder and (not classes or not set(composed(folder).split("/")).isdisjoint(classes)):
        raise UserError(
            f"{root / folder} has examples that are in none of train, val and test. Move them into one, or "
            f"leave them out with data.ignore={folder.partition('/')[0]}."
        )
    return []


def _check_inner_splits(root: Path, folder: str, split: str, below_class: Sequence[str]) -> None:
    """The examples in train/dog/test/ must not be trained on."""
    if set(map(split_named, below_class)) - {None, split}:
        history.refuse(
            f"{root / folder} names two splits, so its labels are missing or its split is unclear. "
            "If the inner folder is no split, set data.any_class_name."
        )


def _check_classes(root: Path, paths: Paths, options: ConfigDict, kind: str, is_split: bool) -> None:
    """Refuses folders that are unlikely to be the classes. Each path starts with such a folder."""
    children: dict[str, set[str]] = collections.defaultdict(set)
    for name, *below in paths:
        children[name].update(below[:1])
    odd = "" if options.any_class_name else _oddity(children, kind, is_split)
    if odd:
        history.refuse(
            f"{root} has {abridge(sorted(children))} in place of {kind}. {odd}, so the labels are missing.\n"
            f"If these are the {kind}, set data.any_class_name."
        )
    below = [name for names in children.values() for name in names]
    if kind == "classes":  # A folder such as person_7 is a group within a class, but may be an identity.
        below = [name for name in below if not GROUP_FOLDER.fullmatch(name)]
    recurring = len(set(below)) < len(below)
    is_nested = all(len(path) > 1 for path in paths) or recurring
    is_settled = options.label_level or options.get("environment_level")
    if not is_settled and is_nested and len(below) > sum(map(bool, children.values())):
        history.refuse(
            f"The folders of {root}, {abridge(sorted(children))}, hold more folders: "
            f"{abridge(sorted(set(below)))}.\n"
            f"If those are the {kind}, set data.label_level=2. If the outer ones are, set data.label_level=1."
        )


def _oddity(children: dict[str, set[str]], kind: str, is_split: bool) -> str:
    """What the class folders, given with the folders in each, look like instead; or ""."""
    names = set(children)
    lowered = {name.lower() for name in names}
    if _look_like_splits(names, is_split):
        return "Some of those name splits"
    if any(map(split_named, set().union(*children.values()))) and not is_split:
        return "Only some of those have splits"
    if lowered & _IMAGE_FOLDERS and lowered & _ANNOTATION_FOLDERS:
        return "Those look like images and their annotations"
    crowded = [name for name, below in children.items() if len(below) >= len(names) - 1]
    if len(names) > 2 and any(names - {name} <= children[name] for name in crowded):
        return "One has a folder for every other, and looks like a second copy of the data set"
    if kind == "classes" and len(names) > 1 and are_no_classes([[name] for name in names]):
        return "Those look like parts of one set, or like patients"
    return ""


def _look_like_splits(names: Collection[str], is_split: bool) -> bool:
    """A lone "train" among several other classes is the vehicle, and "test tube" is no split."""
    suspects = splits_among(names)
    exact = {split_named(name) for name in suspects} - {None}
    if not suspects or exact - {"train"}:
        return bool(suspects)
    # train_images and test_images differ only in their split, as bullet_train and test_tube do not.
    other_words = {tuple(word for word in words_of(name) if not split_in_name(word)) for name in suspects}
    fewest_others = 1 if is_split or not exact else 2
    return len(other_words) < len(suspects) or len(names) - len(suspects) < fewest_others


def are_parts(folders: Collection[str]) -> bool:
    """Whether the folders are pieces of one set that differ only in a number, as part_1 and part_2 do."""
    without_numbers = {re.sub(r"\d+", "", folder) for folder in folders}
    return len(folders) > 1 and len(without_numbers) == 1 and all(map(_PART_NAME.search, folders))


def are_no_classes(paths: Paths) -> bool:
    """Whether the first folders in which the paths differ are such parts, or are named for groups."""
    depth = _wrapper_depth(paths, ())
    names = {path[depth] for path in paths if len(path) > depth}
    return are_parts(names) or all(map(GROUP_FOLDER.fullmatch, names))


def _check_no_empty_class(scan: Scan, rows: Sequence[Row], split: str) -> None:
    """A class whose files are all of another kind would otherwise vanish."""
    filled: set[str] = set()
    parents = set()
    for folder, row in zip(scan.folders, rows, strict=True):
        names = folder.split("/")
        filled.update("/".join(names[:depth]) for depth in range(1, len(names) + 1))
        if row.labels and row.split == split:
            parents.add(tuple(names[: composed(folder).split("/").index(row.labels[0])]))
    for parent in sorted(parents):
        for name in subfolders(scan.files.root.joinpath(*parent)):
            path = "/".join([*parent, name])
            if path not in filled and not scan.is_ignored(path) and not split_in_name(name):
                history.refuse(
                    f"{scan.files.root / path} lies among the classes, but has no examples. "
                    f"Fill it, or leave it out with data.ignore={name}."
                )
