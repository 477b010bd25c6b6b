"""Builds the splits and the spec, from a standard data set or a folder of images."""

import dataclasses
import functools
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
    find_splits,
    numbered,
    subfolders,
)
from core.data.images import IMAGE_SUFFIXES, decode_image, image_size
from core.data.packed import origin
from core.errors import UserError
from core.paths import user_path
from projects.classification import configs
from projects.classification.datasets import DATASETS
from projects.classification.folders import LAYOUT, has_inner_splits, read_folders
from projects.classification.label_tables import find_tables
from projects.classification.listed import read_listed
from projects.classification.models import STRIDES
from projects.classification.preprocessing import Preprocessing, as_channels_first
from third_party import imagenet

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

    def class_labels(self) -> np.ndarray:
        return self.labels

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
        "multi_label": None,  # Only the data can tell.
    }


def load(config: ConfigDict, spec: Spec | None = None) -> Data:
    """The data for training or, given the spec of some weights, for scoring them."""
    configs.check(config)
    screen = Screen(config)
    groups = None
    if config.data.dataset in DATASETS:
        splits, found = _arrays(config, spec)
        screen.layout = f"the standard set {config.data.dataset}"
    else:
        splits, found, groups = _files(config, spec, screen)
    found = default_spec(config) | {"multi_label": False} | found | backbone_entry(config, spec)
    pipeline = Preprocessing.from_config(config, found)
    sources: dict[str, Source] = {
        name: Images(images, labels, found["channels"], pipeline) for name, (images, labels) in splits.items()
    }
    labels = splits["train"][1] if "train" in splits else None
    sources, counts = classify.prepared_splits(config, sources, labels, found["classes"], groups)
    return screen.data(sources, found | counts).limited(config.data.limit)


def backbone_entry(config: ConfigDict, spec: Spec | None) -> Spec:
    """What the spec holds of a pretrained model."""
    name = config.model.name
    return (
        {"backbones": {name: backbones.describe_images(name, spec)}} if backbones.is_pretrained(name) else {}
    )


def _is_root(config: ConfigDict, folder: Path) -> bool:
    """A table marks the root only in a lone folder, since each class folder may have one of its own."""
    is_alone = folder == user_path(config.data.root) or subfolders(folder.parent) == [folder.name]
    if find_splits(folder) or imagenet.images_folder(folder) != folder:
        return True
    return is_alone and bool(find_tables(config, folder) or has_inner_splits(config, folder))


def _files(config: ConfigDict, spec: Spec | None, screen: Screen) -> tuple[Splits, Spec, np.ndarray | None]:
    """The splits of image files, what they add to the spec, and the training images' groups."""
    root = open_root(config, LAYOUT, functools.partial(_is_root, config), in_place=IMAGE_SUFFIXES)
    root = imagenet.images_folder(root)
    listed, found = read_listed(config, root, spec, screen) or read_folders(config, root, spec, screen)
    # Trained weights see these images as their predictions would.
    found |= {key: spec[key] for key in ("channels", "image_size", "stored_size") if spec and key in spec}
    splits: Splits = {}
    groups = listed.groups
    for name, (files, labels) in listed.splits.items():
        intact = screen.files("images", files, decode_image)
        splits[name] = files.where(intact), labels[intact]
        if name == "train" and groups is not None:
            groups = groups[intact]
        if name == "train" and spec is None:
            found["image_size"] = _suitable_size(files.where(intact), config.model.name)
    if spec is None and ("train" not in splits or len(listed.classes) < 2):
        raise UserError(f"{root} has no training split of two or more classes. Lay it out as\n{LAYOUT}")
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
    if len({images.shape[1:] for images, _ in splits.values()}) > 1:
        raise UserError(f"The splits of {name} in {config.data.root} have images of different shapes.")
    stored = list(splits["train"][0].shape[-2:])
    found = {
        "classes": classes,
        "stored_size": stored,
        "image_size": (spec or {}).get("image_size", max(stored)),
    }
    return dict(splits), found


def _suitable_size(files: FileList, model: str) -> int:
    """The images' typical shorter side, up to 224, but enough to leave the model a 3×3 feature map."""
    sample = range(0, len(files), max(1, len(files) // 64))
    typical = statistics.median_low(min(image_size(files[index])) for index in sample)
    return max(3 * STRIDES.get(model, 1), min(typical, 224))
