"""The splits of a folder whose labels are its folders' names."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, Spec, class_folders
from core.data.folders import (
    FileList,
    composed,
    files_in,
    find_splits,
    folders_at,
    numbered,
    scan_classes,
    split_in_name,
    splits_among,
    subfolders,
    unwrapped,
    walk,
)
from core.data.images import IMAGE_SUFFIXES
from core.errors import UserError
from projects.classification.label_tables import find_tables
from projects.classification.listed import Listed, read_flat_split
from third_party import imagenet

LAYOUT = """\
  FOLDER/train/<class>/*.jpg    (or .png, .webp, ...)
  FOLDER/val/<class>/*.jpg      chooses the best epoch
  FOLDER/test/<class>/*.jpg     is only reported
with val/, test/ or both; or as FOLDER/<class>/*.jpg, of which a tenth is then held out; or as
  FOLDER/labels.csv             with the columns file and label, and optionally split and group
  FOLDER/images/*.jpg"""
_NOT_IMAGES = "files that are not images in a class folder"


def read_folders(config: ConfigDict, root: Path, spec: Spec | None, screen: Screen) -> tuple[Listed, Spec]:
    """The splits, and the spec's "unsplit": the classes' sizes, if class folders are all that there is."""
    folders = _split_folders(config, root, screen)
    if folders:
        if "train" not in folders and spec is None:
            raise UserError(f"{root} has no train/ folder. data.root should be laid out as\n{LAYOUT}")
        screen.layout = f"<split>/<class>/ in {root}"
        return _scan(config, root, folders, (spec or {}).get("classes", []), screen), {}
    *wrappers, root = unwrapped(root)
    _pass_over_images_in(wrappers, screen)
    inner = {path.partition("/")[2] for path in folders_at(root, 2)}
    if len(set(splits_among(inner).values())) > 1 or (inner and set(splits_among(inner)) == inner):
        return _with_inner_splits(config, root, (spec or {}).get("classes", []), screen), {}
    screen.layout = f"<class>/ in {root}"
    found = _scan(config, root, {"train": root}, (spec or {}).get("classes", []), screen)
    by_folder = collections.Counter(file.relative_to(root).parts[0] for file in found.splits["train"][0])
    sizes = np.trim_zeros([by_folder[name] for name in subfolders(root)], "b")
    # Class folders alone are what a run trained on, unless weights are being scored on other ones.
    if spec is None or spec.get("unsplit") == sizes:
        return found, {"unsplit": sizes}
    return found._replace(splits={"test": found.splits["train"]}), {}


def has_inner_splits(config: ConfigDict, root: Path) -> bool:
    """Whether several folders are classes with splits inside, and not data sets of their own."""
    found = 0
    for name in subfolders(root):
        splits = [root / name / split for split in splits_among(subfolders(root / name))]
        holds_classes = config.data.label_level < 2 and any(map(subfolders, splits))
        if splits and not holds_classes and not find_tables(config, root / name):
            found += 1
    return found > 1


def _pass_over_images_in(folders: Sequence[Path], screen: Screen) -> None:
    patterns = [f"*{suffix}" for suffix in IMAGE_SUFFIXES]
    screen.pass_over(_NOT_IMAGES, (str(file) for folder in folders for file in files_in(folder, *patterns)))


def _split_folders(config: ConfigDict, root: Path, screen: Screen) -> dict[str, Path]:
    folders = find_splits(root)
    if not folders:
        return {}
    used = {folder.relative_to(root).parts[0] for folder in folders.values()}
    others = [f"{root / name}" for name in subfolders(root) if name not in used]
    screen.pass_over("folders beside train, val and test", others)
    if config.data.dataset == "imagenet" and "val" in folders:
        # Everyone reports on ImageNet's val/, so it must not choose the weights. Its test/ has no labels.
        if "test" in folders:
            screen.pass_over("folders without labels", [str(folders["test"])])
        folders["test"] = folders.pop("val")
    # An archive of each split may wrap its classes in the same folder, such as data/.
    if len(unwrapped(folders.get("train", root))) > 1 and "train" in folders:
        folders = {name: unwrapped(folder)[-1] for name, folder in folders.items()}
    around = {outer for folder in folders.values() for outer in folder.parents if outer.is_relative_to(root)}
    _pass_over_images_in(sorted(around), screen)
    return folders


def _class_names(config: ConfigDict, folder: Path, known: Sequence[str]) -> list[str]:
    paths = folders_at(folder, max(1, config.data.label_level))
    present = sorted({composed(path.rpartition("/")[2]) for path in paths})
    is_flat_val = set(present) <= {"images"} and split_in_name(folder.name) == "val"
    if is_flat_val and (table := imagenet.find_validation_table(folder)):
        present = sorted({label for _, _, label in imagenet.read_labels(table)})
    # Weights that only number their classes follow the folders' sorted order.
    is_renamed = list(known) == numbered(len(present)) and set(present) != set(known)
    return list(known) if known and not is_renamed else present


def _scan(
    config: ConfigDict, root: Path, folders: dict[str, Path], known: Sequence[str], screen: Screen
) -> Listed:
    first = folders.get("train") or next(iter(folders.values()))
    classes, level = _class_names(config, first, known), max(1, config.data.label_level)
    class_folders.check_names(config, root, classes)
    if len(classes) < 2:
        raise UserError(
            f"{root} does not have two or more class folders, nor a table, so the labels are missing. "
            f"Lay it out as\n{LAYOUT}"
        )
    splits, others = {}, list[str]()
    for name, folder in folders.items():
        is_flat = set(subfolders(folder)) <= {"images"} - set(classes)
        if is_flat and name != "train" and (listed := read_flat_split(config, root, folder, classes, screen)):
            splits[name] = listed
        elif is_flat and name != "train" and "train" in folders and any(walk(folder, IMAGE_SUFFIXES)):
            if name == "val" or config.data.dataset == "imagenet":
                raise UserError(
                    f"{folder} has no class folders, so its labels are missing. Sort it into class "
                    "folders, or put val.csv, val_annotations.txt or LOC_val_solution.csv beside it."
                )
            unlabelled = (f"{folder}/{file}" for file in walk(folder, IMAGE_SUFFIXES))
            screen.pass_over(
                "test images without a class folder", unlabelled, "--mode=predict can label them."
            )
        else:
            splits[name] = scan_classes(folder, classes, IMAGE_SUFFIXES, level=level, others=others)
            _check_split(config, name, folder, splits[name][0])
    screen.pass_over(_NOT_IMAGES, others)
    if "train" in splits and not known:
        empty = np.setdiff1d(np.arange(len(classes)), splits["train"][1]).tolist()
        if empty:
            raise UserError(f"The class folder {first / classes[empty[0]]} has no images. Fill or remove it.")
    return Listed(splits, classes, None)


def _check_split(config: ConfigDict, split: str, folder: Path, files: FileList) -> None:
    if len(files) == 0:
        raise UserError(f"{folder} has no images in class folders. Lay data.root out as\n{LAYOUT}")
    paths = files.folders()
    inner = splits_among({part for path in paths for part in path.split("/")[1:]})
    if set(inner.values()) - {split, split_in_name(folder.name)}:
        class_folders.check_names(config, folder, inner)
    class_folders.warn_of_deeper_level(config, folder, paths)


def _with_inner_splits(config: ConfigDict, root: Path, known: Sequence[str], screen: Screen) -> Listed:
    """<class>/<split>/, or <source>/<split>/<class>/ with `data.label_level=2`."""
    screen.layout = f"<class>/<split>/ in {root}"
    others: list[str] = []
    names = list(walk(root, IMAGE_SUFFIXES, others))
    rows, labels, classes = class_folders.labelled(config, root, names, known)
    screen.pass_over(_NOT_IMAGES, others + [f"{root}/{names[row]}" for row in np.flatnonzero(labels < 0)])
    kept = {name: own[labels[own] >= 0] for name, own in rows.items()}
    files = FileList(root, names)
    return Listed(
        {name: (files.take(own), labels[own]) for name, own in kept.items() if len(own)}, classes, None
    )
