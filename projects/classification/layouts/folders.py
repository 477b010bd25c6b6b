"""The splits of a data set whose labels are its folders' names."""

import collections
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from core.data import Screen, class_folders
from core.data.folders import (
    FileList,
    classes_for,
    composed,
    files_in,
    find_splits,
    folders_at,
    scan_classes,
    split_in_name,
    splits_among,
    subfolders,
    unwrapped,
    walk,
)
from core.data.images import IMAGE_SUFFIXES
from core.errors import UserError
from projects.classification.layouts.class_names import check_class_folders
from projects.classification.layouts.listing import LAYOUT, LabelledFiles, LayoutOptions, Listing
from projects.classification.layouts.table_splits import read_flat_split
from projects.classification.layouts.tables import find_tables
from projects.classification.layouts.unsplit import as_training_or_test
from projects.classification.spec import ImageSpec
from third_party import imagenet

_log = logging.getLogger(__name__)
_NOT_IMAGES = "files that are not images in a class folder"


def read_folders(options: LayoutOptions, root: Path, spec: ImageSpec | None, screen: Screen) -> Listing:
    """Reads <split>/<class>/, <class>/<split>/ or <class>/. The arguments are those of `read_layout`."""
    known_classes = spec.get("classes", []) if spec else []
    split_folders = _split_folders(root, options.val_is_test, screen)
    if split_folders:
        if "train" not in split_folders and spec is None:
            raise UserError(f"{root} has no train/ folder. data.root should be laid out as\n{LAYOUT}")
        screen.layout = f"<split>/<class>/ in {root}"
        return _read_splits(options, root, split_folders, known_classes, screen)

    *wrappers, root = unwrapped(root)
    _pass_over_images_in(wrappers, screen)
    if _second_level_names_splits(root):
        screen.layout = f"<class>/<split>/ in {root}"
        return _read_inner_splits(options.class_folders, root, known_classes, screen)

    screen.layout = f"<class>/ in {root}"
    listing = _read_splits(options, root, {"train": root}, known_classes, screen)
    return as_training_or_test(listing, _folder_sizes(root, listing.splits["train"].files), spec)


def has_inner_splits(options: LayoutOptions, root: Path) -> bool:
    """Whether several folders in `root` are classes with splits inside, and not data sets of their own."""
    classes = 0
    for name in subfolders(root):
        splits = [root / name / split for split in splits_among(subfolders(root / name))]
        splits_hold_classes = options.class_folders.label_level < 2 and any(map(subfolders, splits))
        if splits and not splits_hold_classes and not find_tables(options.tables, root / name):
            classes += 1
    return classes > 1


def _second_level_names_splits(root: Path) -> bool:
    """Whether the folders two levels down name several splits, or nothing but splits."""
    names = {path.partition("/")[2] for path in folders_at(root, 2)}
    splits = splits_among(names)
    return len(set(splits.values())) > 1 or (bool(names) and splits.keys() == names)


def _folder_sizes(root: Path, files: FileList) -> list[int]:
    counts = collections.Counter(file.relative_to(root).parts[0] for file in files)
    return np.trim_zeros([counts[name] for name in subfolders(root)], "b")


def _pass_over_images_in(folders: Sequence[Path], screen: Screen) -> None:
    patterns = [f"*{suffix}" for suffix in IMAGE_SUFFIXES]
    strays: list[Path] = []
    for folder in folders:
        strays += files_in(folder, *patterns)
    screen.pass_over(_NOT_IMAGES, map(str, strays))


def _split_folders(root: Path, val_is_test: bool, screen: Screen) -> dict[str, Path]:
    """The folder of each split's classes, or nothing if `root` has no folders named for splits."""
    folders = find_splits(root)
    if not folders:
        return {}
    used = {folder.relative_to(root).parts[0] for folder in folders.values()}
    unused = [str(root / name) for name in subfolders(root) if name not in used]
    screen.pass_over("folders beside train, val and test", unused)
    if val_is_test and "val" in folders:
        if "test" in folders:  # ImageNet's has no labels.
            screen.pass_over("folders without labels", [str(folders["test"])])
        folders["test"] = folders.pop("val")
    # An archive of each split may wrap its classes in the same folder, such as data/.
    if "train" in folders and len(unwrapped(folders["train"])) > 1:
        folders = {split: unwrapped(folder)[-1] for split, folder in folders.items()}
    enclosing: set[Path] = set()
    for folder in folders.values():
        enclosing.update(parent for parent in folder.parents if parent.is_relative_to(root))
    _pass_over_images_in(sorted(enclosing), screen)
    return folders


def _read_splits(
    options: LayoutOptions, root: Path, folders: dict[str, Path], known_classes: Sequence[str], screen: Screen
) -> Listing:
    """Reads each split's folder. The first one, which is "train" if there is one, gives the classes."""
    first = next(iter(folders.values()))
    classes = _class_names(first, options.class_folders.label_level, known_classes)
    class_folders.check_names(options.class_folders, root, classes)
    if not options.class_folders.any_class_name and not known_classes:
        check_class_folders(first, classes)
    if len(classes) < 2:
        raise UserError(
            f"{root} does not have two or more class folders, nor a table, so the labels are missing. "
            f"Lay it out as\n{LAYOUT}"
        )

    splits = {}
    unused: list[str] = []
    for split, folder in folders.items():
        if split != "train" and _is_flat(folder, classes):
            labelled = read_flat_split(options.tables, root, folder, classes, screen)
            if labelled:
                splits[split] = labelled
                continue
            if "train" in folders and any(walk(folder, IMAGE_SUFFIXES)):
                _pass_over_unlabelled(folder, split == "val" or options.val_is_test, screen)
                continue
        splits[split] = _read_class_folders(options.class_folders, split, folder, classes, unused)
    screen.pass_over(_NOT_IMAGES, unused)

    if "train" in splits and not known_classes:
        empty = np.setdiff1d(np.arange(len(classes)), splits["train"].labels).tolist()
        if empty:
            raise UserError(f"The class folder {first / classes[empty[0]]} has no images. Fill or remove it.")
    return Listing(splits, classes)


def _is_flat(folder: Path, classes: Sequence[str]) -> bool:
    """Whether a split has no class folders. Tiny ImageNet keeps such a one's files in images/."""
    return all(name == "images" and name not in classes for name in subfolders(folder))


def _pass_over_unlabelled(folder: Path, needs_labels: bool, screen: Screen) -> None:
    if needs_labels:
        raise UserError(
            f"{folder} has no class folders, so its labels are missing. Sort it into class "
            "folders, or put val.csv, val_annotations.txt or LOC_val_solution.csv beside it."
        )
    files = (f"{folder}/{file}" for file in walk(folder, IMAGE_SUFFIXES))
    screen.pass_over("test images without a class folder", files, "--mode=predict can label them.")


def _class_names(folder: Path, label_level: int, known_classes: Sequence[str]) -> list[str]:
    """Those of the weights, if they name any, and otherwise the sorted names of the class folders."""
    paths = folders_at(folder, max(1, label_level))
    present = sorted({composed(path.rpartition("/")[2]) for path in paths})
    if _is_flat(folder, ()) and split_in_name(folder.name) == "val":
        table = imagenet.find_validation_table(folder)
        if table:
            present = sorted({annotation.label for annotation in imagenet.read_labels(table)})
    if known_classes and len(known_classes) != len(present):
        return list(known_classes)
    return classes_for(known_classes, present)


def _read_class_folders(
    options: class_folders.LabelRules, split: str, folder: Path, classes: Sequence[str], unused: list[str]
) -> LabelledFiles:
    """One split's images. Any other files are appended to `unused`."""
    files, labels = scan_classes(folder, classes, IMAGE_SUFFIXES, level=options.level, others=unused)
    if len(files) == 0:
        raise UserError(f"{folder} has no images in class folders. Lay data.root out as\n{LAYOUT}")
    paths = files.folders()
    below_classes: set[str] = set()
    for path in paths:
        below_classes.update(path.split("/")[1:])
    inner_splits = splits_among(below_classes)
    # The images in train/dog/test/ must not be trained on.
    if set(inner_splits.values()) - {split, split_in_name(folder.name)}:
        class_folders.check_names(options, folder, inner_splits)
    class_folders.warn_of_deeper_level(options, folder, paths)
    return LabelledFiles(files, labels)


def _read_inner_splits(
    options: class_folders.LabelRules, root: Path, known_classes: Sequence[str], screen: Screen
) -> Listing:
    """Reads <class>/<split>/, or <source>/<split>/<class>/ at a label level of 2."""
    unused: list[str] = []
    names = list(walk(root, IMAGE_SUFFIXES, others=unused))
    rows_by_split, labels, classes = class_folders.labelled(options, root, names, known_classes)
    unused += [f"{root}/{names[row]}" for row in np.flatnonzero(labels < 0)]
    screen.pass_over(_NOT_IMAGES, unused)
    files = FileList(root, names)
    splits = {}
    for split, rows in rows_by_split.items():
        labelled = rows[labels[rows] >= 0]
        if len(labelled):
            splits[split] = LabelledFiles(files.take(labelled), labels[labelled])
    return Listing(splits, classes)
