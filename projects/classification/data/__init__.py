"""Builds the splits and the spec, from a standard data set or a folder of images."""

import dataclasses
import functools
import glob
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
from ml_collections import ConfigDict

from core import backbones, classify, datasets, migrations
from core.data import Data, Screen, Source, history, identity, measurements, open_root
from core.data.folders import FileList, find_splits, numbered, subfolders
from core.data.images import IMAGE_SUFFIXES, decode_image, deep_bands, image_size
from core.data.measurements import Scale, Survey
from core.data.sampling import base_rows, labels_of
from core.datasets import Manifest
from core.errors import UserError
from core.paths import user_path
from projects.classification import configs
from projects.classification.data.preprocessing import Preprocessing
from projects.classification.data.source import Images
from projects.classification.data.spec import ImageSpec, reading_of
from projects.classification.data.standard_sets import DATASETS, read_dataset
from projects.classification.model import STRIDES
from third_party import imagenet

LAYOUT = """\
  FOLDER/train/<class>/*.jpg    (or .png, .webp, ...)
  FOLDER/val/<class>/*.jpg      chooses the best epoch
  FOLDER/test/<class>/*.jpg     is only reported
with val/, test/ or both; or as FOLDER/<class>/*.jpg, of which a tenth is then held out; or as
  FOLDER/labels.csv             with the columns file and label, and optionally split and group
  FOLDER/images/*.jpg
docs/manifests.md has short scripts that write such a table from other layouts."""
_IMAGENET_SIZE = 224
_IMAGENET_CLASSES = 1000
_IMAGENET_EXAMPLES = 1_281_167
_IMAGES_MEASURED = 64
_MIN_FEATURE_MAP_SIDE = 3
# Each split's images, labels and groups.
_Parts = dict[str, tuple[FileList | np.ndarray, np.ndarray, np.ndarray | None]]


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
    is_standard = config.data.dataset in DATASETS
    read = _read_standard_set if is_standard else _read_files
    parts, found = read(config, spec, screen)
    new_spec = default_spec(config) | found | backbone_entry(config.model.name, spec)
    new_spec |= _reading(spec)
    pipeline = Preprocessing(config, new_spec)
    sources = {name: Images(pipeline, *part) for name, part in parts.items()}

    screen.benchmark = config.data.dataset != "folder"
    splits = screen.separate(sources)
    labels = labels_of(splits["train"]) if "train" in splits else None
    splits, counts = classify.prepared_splits(
        config, splits, labels, new_spec["classes"], by_position=screen.benchmark, screen=screen
    )
    if spec is None and not is_standard:
        # Of the images that train, so that a manifest of this split gives the same size.
        measured = sources if history.current().is_legacy else splits
        new_spec |= _scanned(config, measured["train"], pipeline.squeeze)
    pipeline = Preprocessing(config, new_spec)
    for source in sources.values():
        source.preprocessing = pipeline
    if scale := pipeline.scale:
        screen.layout += f"; {scale}"
        for split in splits.values():
            files, surveyed = _survey(config, split, scale.bands, scale.no_data)
            scale.review(surveyed, files, config.data.any_values)
    elif pipeline.squeeze and not is_standard:
        measurements.warn_of_squeezing([file for split in splits.values() for file in _sample(split)])
    return screen.data(splits, new_spec | counts).limited(config.data.limit)


def _reading(spec: ImageSpec | None) -> ImageSpec:
    """How files are read: as the weights that are scored read them, or else as the run began."""
    past = history.current()
    saved = ImageSpec() if past.is_initial else cast(ImageSpec, past.spec)
    squeezes = reading_of(saved).get("squeezes", False)
    decodes_crops = saved.get("decodes_crops", not saved)
    return reading_of(spec) or ImageSpec(squeezes=squeezes, decodes_crops=decodes_crops)


def _sample(split: Source) -> list[Path]:
    images, rows = base_rows(split)
    return list(images.inputs().take(rows[:: max(1, len(rows) // _IMAGES_MEASURED)]))


def _scanned(config: ConfigDict, train: Source, squeeze: bool) -> ImageSpec:
    """The size that suits the training images and, if they are measurements, their scale and channels."""
    data = config.data
    sample = _sample(train)
    if squeeze or not (data.bands or data.range or data.no_data or measurements.are_measurements(sample)):
        sides = [min(image_size(file)) for file in sample]
        return ImageSpec(measurements=None, image_size=_suitable_size(config, sides))

    _, surveyed = _survey(config, train, data.bands, data.no_data)
    scale = Scale.of_training(surveyed, data)
    earlier = history.current().spec
    if earlier.get("measurements"):  # A run keeps its scale, and so do weights that it still suits.
        kept = dataclasses.replace(Scale(**earlier["measurements"]), no_data=scale.no_data)
        if (kept.count, kept.kind) == (scale.count, scale.kind) and kept.has_keys(data):
            scale = scale if kept.is_far(surveyed).any() else kept
    channels = len(scale.low) if len(scale.low) > 1 else data.channels
    needed = earlier.get("channels", 3) if config.init.weights else channels
    if backbones.is_pretrained(config.model.name):
        needed = 3
    if len(scale.low) not in (1, needed):
        raise UserError(
            f"The pretrained network takes {needed} channels, and the images have {channels} bands. Choose "
            f"one or {needed} with data.bands, which counts from 1: Sentinel-2's RGB is data.bands=4,3,2."
        )
    size = _suitable_size(config, surveyed["side"].tolist())
    return ImageSpec(measurements=dataclasses.asdict(scale), channels=needed, image_size=size)


def _survey(
    config: ConfigDict, split: Source, bands: Sequence[int], no_data: Sequence[float]
) -> tuple[FileList, Survey]:
    """A split's files and their survey. That of its whole source is cached, and serves any hold-out."""
    images, rows = base_rows(split)
    whole = measurements.survey(images.inputs(), bands, no_data, config.data.cache_dir)
    return images.inputs().take(rows), {name: column[rows] for name, column in whole.items()}


def _read_standard_set(
    config: ConfigDict, spec: ImageSpec | None, screen: Screen
) -> tuple[_Parts, ImageSpec]:
    spec = spec or ImageSpec()
    if spec.get("measurements"):
        raise UserError("The weights were trained on measurements, and data.dataset is a set of pictures.")
    screen.layout = f"the standard set {config.data.dataset}"
    splits, classes = read_dataset(config, spec.get("classes", []))
    stored_size = list(splits["train"][0].shape[-2:])
    size = spec.get("image_size", max(stored_size))
    parts: _Parts = {name: (images, labels, None) for name, (images, labels) in splits.items()}
    return parts, ImageSpec(classes=classes, multi_label=False, stored_size=stored_size, image_size=size)


def _read_files(config: ConfigDict, spec: ImageSpec | None, screen: Screen) -> tuple[_Parts, ImageSpec]:
    def is_root(folder: Path) -> bool:
        top = user_path(config.data.root)
        is_imagenet = imagenet.images_folder(folder) != folder
        return is_imagenet or datasets.is_root(config.data, IMAGE_SUFFIXES, top, folder)

    root = imagenet.images_folder(open_root(config, LAYOUT, is_root, in_place=IMAGE_SUFFIXES))
    manifest = _labelled_images(config, root, spec, screen)
    parts = manifest.by_split()
    if history.current().is_legacy and not manifest.tables:
        for name, part in parts.items():
            files = part.files.under(migrations.class_folders_root(root, name))
            parts[name] = dataclasses.replace(part, files=files)
    if config.data.dataset == "imagenet" and "val" in parts and not manifest.tables:
        parts["test"] = parts.pop("val")  # It is reported on, so it must not choose the weights.
    if spec is None and "train" not in parts:
        raise UserError(f"{root} has no training split. Lay it out as\n{LAYOUT}")
    if spec and not manifest.has_splits:
        identities = functools.partial(identity.of_files, manifest.files, config.data.cache_dir)
        if not history.current().is_training_set(manifest.files, identities):
            parts = {"test": manifest}

    found = ImageSpec(classes=manifest.classes, multi_label=manifest.labels.ndim == 2)
    if spec:  # Trained weights see these images as their predictions would.
        trained = default_spec(config) | spec
        found["channels"] = trained["channels"]
        found["image_size"] = trained["image_size"]
        found["stored_size"] = trained["stored_size"]
    return {name: (x.files, x.labels, x.groups) for name, x in parts.items()}, found


def _labelled_images(config: ConfigDict, root: Path, spec: ImageSpec | None, screen: Screen) -> Manifest:
    """The images that have a label and, under `data.skip_corrupt`, can be decoded."""
    folders = find_splits(root)
    ignore = list(imagenet.NOTES)
    options = config.data
    if history.current().is_legacy and folders and not options.table:
        # It passed over whatever lay beside the splits.
        used = {folder.relative_to(root).parts[0] for folder in folders.values()}
        ignore += [f"/{glob.escape(name)}" for name in subfolders(root) if name not in used]
    if options.dataset == "imagenet":
        options = ConfigDict(options.to_dict() | {"class_order": options.class_order or ("sorted",)})
        if "val" in folders and "test" in folders and not options.table:  # ImageNet's has no labels.
            ignore.append(f"/{glob.escape(folders['test'].relative_to(root).parts[0])}")
    manifest = datasets.read_manifest(
        options,
        root,
        IMAGE_SUFFIXES,
        screen,
        spec.get("classes", []) if spec else [],
        multi_label=spec.get("multi_label", False) if spec else None,
        ignore=ignore,
        flat_splits=imagenet.validation_labels(folders["val"]) if "val" in folders else None,
    )
    if len(manifest.classes) < 2:
        raise UserError(
            f"{root} does not have two or more class folders, nor a table, so the labels are missing. "
            f"Lay it out as\n{LAYOUT}"
        )
    if manifest.labels.ndim == 1 and manifest.labels.min(initial=0) < 0:
        screen.pass_over("images without a label", manifest.files.where(manifest.labels < 0).paths())
        manifest = manifest.where(manifest.labels >= 0)
    if "val" in folders and not manifest.tables and "val" not in manifest.rows_by_split():
        raise UserError(
            f"{folders['val']} has no class folders, so its labels are missing. Sort it into class "
            "folders, or put val.csv, val_annotations.txt or LOC_val_solution.csv beside it."
        )
    files = manifest.files
    if config.data.photographs or _reading(spec)["squeezes"]:
        is_intact = screen.files("images", files, functools.partial(decode_image, squeeze=True))
    else:
        is_intact = screen.files("images-or-bands", files, lambda x: deep_bands(x) or decode_image(x))
    return manifest.where(is_intact)


def _suitable_size(config: ConfigDict, sides: list[int]) -> int:
    """The images' median shorter side, up to 224, but enough to leave the model a 3×3 feature map."""
    stride = STRIDES.get(config.model.name, 1)
    return max(_MIN_FEATURE_MAP_SIDE * stride, min(statistics.median_low(sides), _IMAGENET_SIZE))
