"""Builds the splits and the spec, from a standard data set or a folder of images."""

import dataclasses
import functools
import hashlib
import logging
import statistics
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict

from core import backbones, classify
from core.data import (
    ArraySource,
    Batch,
    Content,
    Data,
    Draw,
    Screen,
    Source,
    Spec,
    open_root,
)
from core.data.cache import take_rows
from core.data.folders import (
    FileList,
    composed,
    find_splits,
    numbered,
    scan_classes,
    subfolders,
    walk,
)
from core.data.images import IMAGE_SUFFIXES, decode_image, image_size
from core.data.packed import origin
from core.errors import UserError, abridge
from projects.classification import configs
from projects.classification.datasets import DATASETS
from projects.classification.label_tables import find_tables
from projects.classification.listed import Listed, read_listed
from projects.classification.models import STRIDES
from projects.classification.preprocessing import Preprocessing, as_channels_first

_log = logging.getLogger(__name__)
_FOLDER_LAYOUT = """\
  FOLDER/train/<class>/*.jpg    (or .png, .webp, ...)
  FOLDER/val/<class>/*.jpg      chooses the best epoch
  FOLDER/test/<class>/*.jpg     is only reported
with val/, test/ or both; or as FOLDER/<class>/*.jpg, of which a tenth is then held out; or as
  FOLDER/labels.csv             with the columns file and label, and optionally split and group
  FOLDER/images/*.jpg"""

Splits = dict[str, tuple[FileList | np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Images:
    """A source of "image", uint8 [B, C, H, W], and "label" [B] or [B, classes], from files or an array."""

    images: FileList | np.ndarray
    labels: np.ndarray
    channels: int
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        pipeline = self.preprocessing
        if isinstance(self.images, FileList):
            decoded = (decode_image(self.images[index], self.channels) for index in indices)
            images = (
                pipeline.crop_each(decoded, draw.keys)
                if draw
                else torch.stack([*map(pipeline.centre, decoded)])
            )
        else:
            images = as_channels_first(take_rows(self.images, indices))
            if draw and not pipeline.crops_in_step:
                images = pipeline.crop_each(images, draw.keys)
            elif pipeline.view:
                images = torch.stack([*map(pipeline.centre, images)])
        return {"image": images} | self.read_labels(indices, draw)

    def read_labels(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        return {"label": torch.from_numpy(self.labels[indices].astype(np.int64))}

    def inputs(self) -> FileList | np.ndarray:
        return self.images

    def name(self, index: int) -> str:
        return origin(self.images[index]) if isinstance(self.images, FileList) else f"example {index}"

    def identity(self) -> bytes:
        if isinstance(self.images, FileList):
            return self.images.packed.tobytes() + self.labels.tobytes()
        return ArraySource(images=self.images, labels=self.labels).identity()

    def contents(self) -> list[Content]:
        return [self.identity(), self.images]


def default_spec(config: ConfigDict) -> Spec:
    """What can be said of the data without reading it. Classes are numbered."""
    if dataset := DATASETS.get(config.data.dataset):
        channels, size, classes, examples = dataset[:4]
    else:
        channels, size, classes, examples = config.data.channels, 224, 1000, 1_281_167
    return {
        "classes": numbered(classes),
        "channels": channels,
        "image_size": size,
        "stored_size": [size, size] if dataset else None,
        "examples": examples,
    }


def load(config: ConfigDict, spec: Spec | None = None) -> Data:
    """The data for training or, given the spec of some weights, for scoring them."""
    configs.check(config)
    screen = Screen(config)
    groups = None
    if config.data.dataset in DATASETS:
        splits, found = _arrays(config, spec)
    else:
        root = open_root(config, _FOLDER_LAYOUT, functools.partial(_is_root, config), in_place=IMAGE_SUFFIXES)
        multi_label = spec.get("multi_label", False) if spec else None
        if listed := read_listed(config, root, (spec or {}).get("classes", ()), multi_label):
            splits, found, groups = _from_tables(config, listed, spec, screen)
        else:
            splits, found = _folders(config, root, spec, screen)
    found = default_spec(config) | {"multi_label": False} | found | backbone_entry(config, spec)
    pipeline = Preprocessing.from_config(config, found)
    sources: dict[str, Source] = {
        name: Images(images, labels, found["channels"], pipeline) for name, (images, labels) in splits.items()
    }
    labels = splits["train"][1] if "train" in splits else None
    sources, counts = classify.prepared_splits(config, sources, labels, found["classes"], groups)
    return Data(sources, found | counts, screen.skipped).limited(config.data.limit)


def backbone_entry(config: ConfigDict, spec: Spec | None) -> Spec:
    """What the spec holds of a pretrained model."""
    name = config.model.name
    return (
        {"backbones": {name: backbones.describe_images(name, spec)}} if backbones.is_pretrained(name) else {}
    )


def _is_root(config: ConfigDict, folder: Path) -> bool:
    return bool(find_splits(folder) or find_tables(config, folder))


def _from_tables(
    config: ConfigDict, listed: Listed, spec: Spec | None, screen: Screen
) -> tuple[Splits, Spec, np.ndarray | None]:
    splits: Splits = {}
    groups = listed.groups
    found: Spec = {key: spec[key] for key in ("channels", "image_size") if spec and key in spec}
    for name, (files, labels) in listed.splits.items():
        intact = screen.files("images", files, decode_image)
        splits[name] = files.where(intact), labels[intact]
        if name == "train" and groups is not None:
            groups = groups[intact]
        if name == "train" and spec is None:
            found["image_size"] = _suitable_size(files.where(intact), config.model.name)
    if spec is None and ("train" not in splits or len(listed.classes) < 2):
        raise UserError(f"The labels of {config.data.root} have no training split of two or more classes.")
    if list(splits) == ["train"]:
        # A table without splits is what a run trained on, unless weights are being scored on another one.
        found["unsplit"] = hashlib.sha256(listed.splits["train"][0].packed.data).hexdigest()[:16]
        if spec is not None and spec.get("unsplit") != found["unsplit"]:
            splits = {"test": splits["train"]}
    multi_label = any(labels.ndim == 2 for _, labels in splits.values())
    return splits, found | {"classes": listed.classes, "multi_label": multi_label}, groups


def _arrays(config: ConfigDict, spec: Spec | None) -> tuple[Splits, Spec]:
    name = config.data.dataset
    splits, classes = DATASETS[name].read(config)
    for split, (images, labels) in splits.items():
        place = f"The {split} split of {name} in {config.data.root}"
        if len(images) != len(labels):
            raise UserError(f"{place} has {len(images)} images but {len(labels)} labels.")
        if len(wrong := np.flatnonzero((labels < 0) | (labels >= len(classes)))):
            raise UserError(
                f"{place} has {len(classes)} classes, but record {wrong[0]} has the label {labels[wrong[0]]}."
            )
    stored = list(splits["train"][0].shape[-2:])
    found = {
        "classes": classes,
        "stored_size": stored,
        "image_size": (spec or {}).get("image_size", max(stored)),
    }
    return dict(splits), found


def _split_folders(config: ConfigDict, root: Path, spec: Spec | None) -> tuple[Path, dict[str, Path]]:
    """The data's root, and the folder of each split's class folders."""
    if not (folders := find_splits(root)):
        while (
            len(names := subfolders(root)) == 1
            and subfolders(root / names[0])
            and (root / names[0]).resolve() != root.resolve()
        ):
            root = root / names[0]
        # Class folders alone are what a run trained on, unless weights are being scored on other ones.
        return root, {"train" if spec is None or spec.get("unsplit") == _class_sizes(root) else "test": root}
    used = {folder.relative_to(root).parts[0] for folder in folders.values()}
    if others := [name for name in subfolders(root) if name not in used and subfolders(root / name)]:
        _log.warning("Only train/, val/ and test/ are read in %s, and not %s.", root, abridge(others))
    if config.data.dataset == "imagenet" and "val" in folders:
        # Everyone reports on ImageNet's val/, so it must not choose the weights. Its test/ has no labels.
        folders["test"] = folders.pop("val")
    elif (
        "train" in folders
        and (test := folders.get("test"))
        and not subfolders(test)
        and any(walk(test, IMAGE_SUFFIXES))
    ):
        _log.warning(
            "%s has no class folders, so it is not scored. --mode=predict can label it.", folders.pop("test")
        )
    if "train" not in folders and spec is None:
        raise UserError(f"{root} has no train/ folder. data.root should be laid out as\n{_FOLDER_LAYOUT}")
    return root, folders


def _folders(config: ConfigDict, root: Path, spec: Spec | None, screen: Screen) -> tuple[Splits, Spec]:
    root, folders = _split_folders(config, root, spec)
    known = {key: spec[key] for key in ("classes", "channels", "image_size") if spec and key in spec}
    classes = known.get("classes", [])
    present = sorted(map(composed, subfolders(folders.get("train") or next(iter(folders.values())))))
    # Weights that only number their classes follow the folders' sorted order.
    if not classes or (classes == numbered(len(present)) and set(present) != set(classes)):
        known["classes"] = classes = present
    if len(classes) < 2:
        raise UserError(f"{root} does not have two or more class folders. Lay it out as\n{_FOLDER_LAYOUT}")

    splits: Splits = {}
    for name, folder in folders.items():
        files, labels = scan_classes(folder, classes, IMAGE_SUFFIXES)
        if len(files) == 0:
            raise UserError(
                f"{folder} has no images in class folders. Lay data.root out as\n{_FOLDER_LAYOUT}"
            )
        intact = screen.files("images", files, decode_image)
        splits[name] = files, labels = files.where(intact), labels[intact]
        if spec is None and name == "train":
            if len(empty := np.setdiff1d(np.arange(len(classes)), labels)):
                raise UserError(
                    f"The class folder {folder / classes[empty[0]]} has no images. Fill or remove it."
                )
            known["image_size"] = _suitable_size(files, config.model.name)
    return splits, known | ({"unsplit": _class_sizes(root)} if folders == {"train": root} else {})


def _class_sizes(root: Path) -> list[int]:
    return np.bincount(scan_classes(root, subfolders(root), IMAGE_SUFFIXES)[1]).tolist()


def _suitable_size(files: FileList, model: str) -> int:
    """The images' typical shorter side, up to 224, but enough to leave the model a 3×3 feature map."""
    sample = range(0, len(files), max(1, len(files) // 64))
    typical = statistics.median_low(min(image_size(files[index])) for index in sample)
    return max(3 * STRIDES.get(model, 1), min(typical, 224))
