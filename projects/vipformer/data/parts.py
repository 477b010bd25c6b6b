"""Loads shapes with a part label for each point, from HDF5 files laid out as ShapeNetPart's are."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core import classify
from core.data import ArraySource, Data, Screen, open_root
from core.data.folders import numbered
from core.data.sampling import labels_of
from core.errors import UserError, abridge
from projects.vipformer import configs
from projects.vipformer.data import hdf5
from projects.vipformer.data import layouts
from projects.vipformer.options import Architecture, ReadOptions
from projects.vipformer.parts import synthetic
from projects.vipformer.model.segmenter import tapped_layers
from projects.vipformer.data.spec import ShapeSpec
from third_party import shape_sets

_LAYOUT = shape_sets.LAYOUTS["shapenetpart"]
_LAYOUT_HELP = (
    "  FOLDER/[shapenet_part_seg_hdf5_data/]*train*.h5, *val*.h5 and *test*.h5, with data, label and pid"
)
_SHAPENETPART_TRAINVAL_SHAPES = 14_007
_MAX_LABELS = 4096


class PartShapes(ArraySource):
    """A split, which reads "points" [B, N, C], their "parts" [B, N], and the category as "label" [B]."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        super().__init__(points=arrays["points"], parts=arrays["parts"], label=np.array(arrays["label"]))
        self._hashes = arrays["hashes"]

    def class_labels(self) -> np.ndarray:
        return self.columns["label"]

    def inputs(self) -> np.ndarray:
        return self._hashes


def default_spec() -> ShapeSpec:
    """ShapeNetPart's."""
    return ShapeSpec(
        examples=_SHAPENETPART_TRAINVAL_SHAPES,
        classes=list(shape_sets.PART_COUNTS),
        parts=shape_sets.shapenet_parts(),
    )


def load(config: ConfigDict, spec: ShapeSpec | None) -> Data:
    """The data for training or, given the spec of some weights, for scoring them."""
    is_synthetic = configs.is_synthetic(config)
    is_published = config.data.dataset == "shapenetpart"
    if is_synthetic:
        root = synthetic.folder(
            config.data.synthetic_shapes, config.data.stored_points, config.data.cache_dir
        )
    else:
        root = open_root(config, _LAYOUT_HELP, functools.partial(shape_sets.is_in, layout=_LAYOUT))

    screen = Screen(config)
    options = ReadOptions.from_config(config)
    files = hdf5.find_files(config.data, root, _LAYOUT, screen, is_published=is_published)
    if config.data.train_on_val and "val" in files:
        files["train"] += files.pop("val")
    folder = files["train"][0].parent
    screen.layout = f"part labels in the HDF5 files of {folder}"
    sources = {
        split: PartShapes(hdf5.read_split(paths, options, screen, with_parts=True))
        for split, paths in files.items()
    }
    clouds = [source.columns["points"] for source in sources.values()]
    layouts.require_points(clouds, "data.points", config.data.points)
    layouts.require_points(clouds, "eval.points", config.eval.points)

    names = shape_sets.class_names(folder, _LAYOUT, config.data.encoding)
    if spec and "parts" in spec:
        _check_names(folder, names, spec["classes"])
        categories = spec
    elif is_published:
        categories = default_spec()
    else:
        categories = _scan_categories(folder, names, sources["train"])
    classes = categories["classes"]
    for split, source in sources.items():
        _check_labels(source, classes, categories["parts"], f"the {split} split in {folder}")

    test_clouds = sources["test"].columns["points"]
    scanned = ShapeSpec(
        classes=classes,
        parts=categories["parts"],
        stored_clouds=hdf5.describe_storage(test_clouds, folder, options, is_published=is_published),
        taps=list(tapped_layers(Architecture.from_config(config))),
    )
    if spec and "taps" in spec:  # So that building the task refuses a config that reads other layers.
        scanned["taps"] = spec["taps"]
    screen.benchmark = layouts.is_fixed(config, config.data.dataset, sources, classes)
    splits = screen.separate(sources)
    splits, class_counts = classify.prepared_splits(
        config, splits, labels_of(splits["train"]), classes, by_position=screen.benchmark
    )
    data = screen.data(splits, scanned | class_counts, root.name if is_synthetic else "")
    return data.limited(config.data.limit)


def _scan_categories(folder: Path, names: list[str], train: PartShapes) -> ShapeSpec:
    """The "classes" of a user's own set, and as their "parts" those that the training shapes have."""
    labels = train.class_labels()
    parts = train.columns["parts"]
    if min(labels.min(), parts.min()) < 0 or max(labels.max(), parts.max()) >= _MAX_LABELS:
        raise UserError(
            f"The labels and part labels in {folder} should be numbered from 0, and below {_MAX_LABELS}."
        )
    classes = names or numbered(int(labels.max()) + 1)
    parts_of_each = [np.unique(parts[labels == label]).tolist() for label in range(len(classes))]
    return ShapeSpec(classes=classes, parts=parts_of_each)


def _check_names(folder: Path, names: Sequence[str], known: Sequence[str]) -> None:
    """Refuses data whose shape_names.txt numbers the categories otherwise than the weights do."""
    is_named = list(known) != numbered(len(known))
    if is_named and any(name.lower() != other.lower() for name, other in zip(names, known, strict=False)):
        raise UserError(f"{folder} has the categories {abridge(names)}, and the weights {abridge(known)}.")


def _check_labels(
    source: PartShapes, classes: Sequence[str], parts_of_each: Sequence[Sequence[int]], where: str
) -> None:
    """Refuses a category that does not exist, and a part that its shape's category does not have."""
    labels = source.class_labels()
    for label in np.unique(labels).tolist():
        if not 0 <= label < len(classes):
            raise UserError(f"A shape of {where} has the label {label}, which names no category.")
        own_parts = parts_of_each[label]
        foreign_parts = np.setdiff1d(source.columns["parts"][labels == label], own_parts)
        if len(foreign_parts):
            raise UserError(
                f"A shape of {where} has the part {foreign_parts[0]}, but those of its category, "
                f"{classes[label]}, are {own_parts}. With data.dataset=hdf5, a new run takes each "
                "category's parts from the training split."
            )
