"""Builds the splits and the spec, from a standard data set or a folder of images."""

import dataclasses
import statistics
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict

from core.config import data_root
from core.data import ArraySource, Batch, Data, Draw, Source, Spec, limit, with_validation
from core.data.archives import unpacked
from core.data.cache import take_rows
from core.data.folders import FileList, find_splits, scan_classes, subfolders
from core.data.images import IMAGE_SUFFIXES, decode_image, image_size
from core.errors import UserError
from projects.classification import configs
from projects.classification.datasets import DATASETS
from projects.classification.models import STRIDES
from projects.classification.preprocessing import Preprocessing, as_channels_first

_FOLDER_LAYOUT = """\
  FOLDER/train/<class>/*.jpg    (or .png, .webp, ...)
  FOLDER/val/<class>/*.jpg      chooses the best epoch
  FOLDER/test/<class>/*.jpg     is only reported
with val/, test/ or both; or as FOLDER/<class>/*.jpg, of which a tenth is then held out."""

Splits = dict[str, tuple[FileList | np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Images:
    """A source of "image", uint8 [B, C, H, W], and "label" [B], from files or an array."""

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
        return {"image": images, "label": torch.from_numpy(self.labels[indices].astype(np.int64))}

    def name(self, index: int) -> str:
        return str(self.images[index]) if isinstance(self.images, FileList) else f"example {index}"

    def identity(self) -> bytes:
        if isinstance(self.images, FileList):
            return self.images.packed.tobytes() + self.labels.tobytes()
        return ArraySource(images=self.images, labels=self.labels).identity()


def default_spec(config: ConfigDict) -> Spec:
    """What can be said of the data without reading it. Classes are numbered."""
    if dataset := DATASETS.get(config.data.dataset):
        channels, size, classes, examples = dataset[:4]
    else:
        channels, size, classes, examples = config.data.channels, 224, 1000, 1_281_167
    return {
        "classes": [str(label) for label in range(classes)],
        "channels": channels,
        "image_size": size,
        "stored_size": [size, size] if dataset else None,
        "examples": examples,
    }


def load(config: ConfigDict, spec: Spec | None = None) -> Data:
    """The data for training or, given the spec of some weights, for scoring them."""
    configs.check(config)
    splits, found = (_arrays if config.data.dataset in DATASETS else _folders)(config, spec)
    found = default_spec(config) | found
    pipeline = Preprocessing.from_config(config, found)
    sources: dict[str, Source] = {
        name: Images(images, labels, found["channels"], pipeline) for name, (images, labels) in splits.items()
    }
    sources = with_validation(sources, config.data.holdout)
    sources = {name: limit(source, config.data.limit) for name, source in sources.items()}
    return Data(sources, found | ({"examples": len(sources["train"])} if "train" in sources else {}))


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


def _folders(config: ConfigDict, spec: Spec | None) -> tuple[Splits, Spec]:
    root = unpacked(data_root(config, _FOLDER_LAYOUT), config.data.cache_dir)
    folders = find_splits(root)
    if not folders:
        # Class folders alone are what a run trained on, unless weights are being scored on other ones.
        trained_here = spec is None or spec.get("unsplit") == _class_sizes(root)
        folders = {"train" if trained_here else "test": root}
    if config.data.dataset == "imagenet" and "val" in folders:
        # Everyone reports on ImageNet's val/, so it must not choose the weights. Its test/ has no labels.
        folders["test"] = folders.pop("val")

    known = {key: spec[key] for key in ("classes", "channels", "image_size") if spec and key in spec}
    if "train" not in folders and spec is None:
        raise UserError(f"{root} has no train/ folder. data.root should be laid out as\n{_FOLDER_LAYOUT}")
    # Weights that only number their classes follow the folders' sorted order.
    numbered = known.get("classes") == [str(label) for label in range(len(known.get("classes", ())))]
    present = subfolders(folders.get("train") or next(iter(folders.values())))
    if "classes" not in known or (
        numbered and len(present) == len(known["classes"]) and set(present) != set(known["classes"])
    ):
        known["classes"] = present
    if len(known["classes"]) < 2:
        raise UserError(f"{root} does not have two or more class folders. Lay it out as\n{_FOLDER_LAYOUT}")

    splits: Splits = {}
    for name, folder in folders.items():
        splits[name] = files, labels = scan_classes(folder, known["classes"], IMAGE_SUFFIXES)
        if len(files) == 0:
            raise UserError(
                f"{folder} has no images in class folders. Lay data.root out as\n{_FOLDER_LAYOUT}"
            )
        if spec is None and name == "train":
            if empty := sorted(set(range(len(present))) - set(np.unique(labels).tolist())):
                raise UserError(
                    f"The class folder {folder / present[empty[0]]} has no images. Fill or remove it."
                )
            known["image_size"] = _suitable_size(files, config.model.name)
    return splits, known | ({"unsplit": _class_sizes(root)} if folders == {"train": root} else {})


def _class_sizes(root: Path) -> list[int]:
    return np.bincount(scan_classes(root, subfolders(root), IMAGE_SUFFIXES)[1]).tolist()


def _suitable_size(files: FileList, model: str) -> int:
    """The images' typical shorter side, up to 224, but enough to leave the model a 3×3 feature map."""
    sample = range(0, len(files), max(1, len(files) // 64))
    typical = statistics.median_low(min(image_size(files[index])) for index in sample)
    return max(3 * STRIDES[model], min(typical, 224))
