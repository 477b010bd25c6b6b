"""Builds the splits and the spec, from a standard data set or a folder of images."""

import functools
import logging
import statistics
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core import backbones, classify
from core.data import Data, Screen, class_folders, open_root
from core.data.folders import FileList, numbered
from core.data.images import IMAGE_SUFFIXES, decode_image, image_size
from core.errors import UserError, abridge
from core.paths import user_path
from projects.classification import configs, layouts
from projects.classification.datasets import DATASETS, Storage, read_dataset
from projects.classification.layouts import LAYOUT, LabelledFiles, LayoutOptions, Listing, TableOptions
from projects.classification.models import STRIDES
from projects.classification.preprocessing import Preprocessing
from projects.classification.source import Images
from projects.classification.spec import ImageSpec

_log = logging.getLogger(__name__)
_IMAGENET_SIZE = 224
_IMAGENET_CLASSES = 1000
_IMAGENET_EXAMPLES = 1_281_167
_IMAGES_MEASURED = 64
_MIN_FEATURE_MAP_SIDE = 3


class _Found(NamedTuple):
    """Each split's images and labels, what they tell of the spec, and any groups of the training images."""

    splits: Mapping[str, tuple[FileList | np.ndarray, np.ndarray]]
    spec: ImageSpec
    groups: np.ndarray | None = None


def default_spec(config: ConfigDict) -> ImageSpec:
    """What can be said of the data without reading it. Classes are numbered, and a folder is ImageNet."""
    dataset = DATASETS.get(config.data.dataset)
    if dataset is None:
        return ImageSpec(
            classes=numbered(_IMAGENET_CLASSES),
            channels=config.data.channels,
            image_size=_IMAGENET_SIZE,
            stored_size=None,
            examples=_IMAGENET_EXAMPLES,
        )
    return ImageSpec(
        classes=numbered(dataset.classes),
        channels=dataset.channels,
        image_size=dataset.size,
        stored_size=[dataset.size, dataset.size],
        examples=dataset.examples,
    )


def backbone_entry(model_name: str, spec: ImageSpec | None) -> ImageSpec:
    """The spec's "backbones", if the model is a pretrained one. A description in `spec` is kept."""
    if not backbones.is_pretrained(model_name):
        return ImageSpec()
    return ImageSpec(backbones={model_name: backbones.describe_images(model_name, spec)})


def load(config: ConfigDict, spec: ImageSpec | None = None) -> Data:
    """The data for training or, given the spec of some weights, for scoring them."""
    configs.check(config)
    screen = Screen(config)
    if config.data.dataset in DATASETS:
        screen.layout = f"the standard set {config.data.dataset}"
        found = _load_standard_set(config, spec)
    else:
        found = _load_files(config, spec, screen)
    new_spec = default_spec(config) | found.spec | backbone_entry(config.model.name, spec)

    pipeline = Preprocessing.from_config(config, new_spec)
    sources = {}
    for name, (images, labels) in found.splits.items():
        sources[name] = Images(images, labels, new_spec["channels"], pipeline)
    train_labels = sources["train"].labels if "train" in sources else None
    splits, counts = classify.prepared_splits(
        config, sources, train_labels, new_spec["classes"], found.groups
    )
    return screen.data(splits, new_spec | counts).limited(config.data.limit)


def _load_standard_set(config: ConfigDict, spec: ImageSpec | None) -> _Found:
    storage = Storage(
        root=config.data.root,
        open_root=functools.partial(open_root, config, unpack=False),
        cache_dir=config.data.cache_dir,
        download=config.data.download,
    )
    splits, classes = read_dataset(config.data.dataset, storage)
    known_classes = spec.get("classes", []) if spec else []
    if known_classes != classes and sorted(known_classes) == sorted(classes):
        new_labels = np.array([known_classes.index(name) for name in classes])
        splits = {name: split._replace(labels=new_labels[split.labels]) for name, split in splits.items()}
        classes = known_classes
    elif known_classes not in (classes, numbered(len(known_classes))):
        _log.warning(
            "The weights' classes, %s, are taken to be %s, in that order. If theirs is another, the scores "
            "are wrong.",
            abridge(known_classes),
            abridge(classes),
        )
    stored_size = list(splits["train"].images.shape[-2:])
    found = ImageSpec(
        classes=classes, multi_label=False, stored_size=stored_size, image_size=max(stored_size)
    )
    if spec and "image_size" in spec:
        found["image_size"] = spec["image_size"]
    return _Found(splits, found)


def _layout_options(config: ConfigDict) -> LayoutOptions:
    data = config.data
    tables = TableOptions(
        table=data.table,
        file_column=data.file_column,
        label_columns=[str(name) for name in data.label_columns],
        label_separator=data.label_separator,
        group_column=data.group_column,
        multi_label=data.multi_label,
    )
    return LayoutOptions(tables, class_folders.LabelRules.from_config(config), data.dataset == "imagenet")


def _load_files(config: ConfigDict, spec: ImageSpec | None, screen: Screen) -> _Found:
    options = _layout_options(config)
    is_root = functools.partial(layouts.is_root, options, user_path(config.data.root))
    root = open_root(config, LAYOUT, is_root, in_place=IMAGE_SUFFIXES)
    listing = _without_corrupt_images(layouts.read_layout(options, root, spec, screen), screen)
    if spec is None and ("train" not in listing.splits or len(listing.classes) < 2):
        raise UserError(f"{root} has no training split of two or more classes. Lay it out as\n{LAYOUT}")

    multi_label = any(split.labels.ndim == 2 for split in listing.splits.values())
    found = ImageSpec(classes=listing.classes, multi_label=multi_label)
    if listing.unsplit is not None:
        found["unsplit"] = listing.unsplit
        found["unsplit_sample"] = list(listing.unsplit_sample)
    if spec is None:
        stride = STRIDES.get(config.model.name, 1)
        found["image_size"] = _suitable_size(listing.splits["train"].files, stride)
    else:
        # Trained weights see these images as their predictions would.
        trained = default_spec(config) | spec
        found["channels"] = trained["channels"]
        found["image_size"] = trained["image_size"]
        found["stored_size"] = trained["stored_size"]
    return _Found(listing.splits, found, listing.groups)


def _without_corrupt_images(listing: Listing, screen: Screen) -> Listing:
    """Under `data.skip_corrupt`, drops the images that cannot be decoded."""
    splits = {}
    groups = listing.groups
    for name, (files, labels) in listing.splits.items():
        is_intact = screen.files("images", files, decode_image)
        splits[name] = LabelledFiles(files.where(is_intact), labels[is_intact])
        if name == "train" and groups is not None:
            groups = groups[is_intact]
    return listing._replace(splits=splits, groups=groups)


def _suitable_size(files: FileList, stride: int) -> int:
    """The images' median shorter side, up to 224, but enough to leave the model a 3×3 feature map."""
    sample = range(0, len(files), max(1, len(files) // _IMAGES_MEASURED))
    median = statistics.median_low(min(image_size(files[index])) for index in sample)
    return max(_MIN_FEATURE_MAP_SIDE * stride, min(median, _IMAGENET_SIZE))
