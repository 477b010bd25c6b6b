"""Loads shapes with a part label for each point, from HDF5 files laid out as ShapeNetPart's are."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core import classify
from core.data import ArraySource, Data, Screen
from core.data.folders import numbered
from core.data.sampling import labels_of
from core.errors import UserError, abridge
from projects.vipformer import configs
from projects.vipformer.data import hdf5, layouts
from projects.vipformer.data.spec import ShapeSpec, default_spec

_MAX_LABELS = 4096


class PartShapes(ArraySource):
    """A split, which reads "points" [B, N, C], their "parts" [B, N], and the category as "label" [B]."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        super().__init__(points=arrays["points"], parts=arrays["parts"], label=arrays["label"])
        self._hashes = arrays["hashes"]

    def class_labels(self) -> np.ndarray:
        return self.columns["label"]

    def inputs(self) -> np.ndarray:
        return self._hashes


def load(config: ConfigDict, root: Path, spec: ShapeSpec | None, screen: Screen) -> Data:
    """The data for training or, given the spec of some weights, for scoring them."""
    folder, names, arrays, stored = hdf5.read_set(config, root, screen)
    screen.layout = f"part labels in the HDF5 files of {folder}"
    layouts.require_points(config, [own["points"] for own in arrays.values()], "data.points", "eval.points")
    if spec and "parts" in spec:
        _check_names(folder, names, spec["classes"])
        categories = spec
    elif config.data.dataset == "shapenetpart":
        categories = default_spec(config)
    else:
        categories = _scan_categories(folder, names, arrays["train"]["label"], arrays["train"]["parts"])
    for split, own in arrays.items():
        _check_parts(own["label"], own["parts"], categories, f"the {split} split in {folder}")

    classes = categories["classes"]
    sources = {split: PartShapes(own) for split, own in arrays.items()}
    screen.benchmark = layouts.is_fixed(config, sources, classes)
    splits = screen.separate(sources)
    labels = labels_of(splits["train"])
    splits, counts = classify.prepared_splits(config, splits, labels, classes, by_position=screen.benchmark)
    # The weights' own taps stay, so that building the task refuses a config that reads other layers.
    taps = (spec or {}).get("taps", configs.tapped_layers(config.model))
    scanned = ShapeSpec(classes=classes, parts=categories["parts"], stored_clouds=stored, taps=taps)
    return screen.data(splits, scanned | counts)


def _scan_categories(folder: Path, names: list[str], labels: np.ndarray, parts: np.ndarray) -> ShapeSpec:
    """The "classes" of a user's own set, and as their "parts" those that the training shapes have."""
    if min(labels.min(), parts.min()) < 0 or max(labels.max(), parts.max()) >= _MAX_LABELS:
        raise UserError(f"The labels and part labels in {folder} should be from 0 to {_MAX_LABELS - 1}.")
    classes = names or numbered(int(labels.max()) + 1)
    parts_of_each = [np.unique(parts[labels == label]).tolist() for label in range(len(classes))]
    return ShapeSpec(classes=classes, parts=parts_of_each)


def _check_names(folder: Path, names: Sequence[str], known: Sequence[str]) -> None:
    """Refuses data whose shape_names.txt numbers the categories otherwise than the weights do."""
    is_named = list(known) != numbered(len(known))
    if is_named and any(name.lower() != other.lower() for name, other in zip(names, known, strict=False)):
        raise UserError(f"{folder} has the categories {abridge(names)}, and the weights {abridge(known)}.")


def _check_parts(labels: np.ndarray, parts: np.ndarray, categories: ShapeSpec, where: str) -> None:
    """Refuses a category that does not exist, and a part that its shape's category does not have."""
    hdf5.check_labels(labels, len(categories["classes"]), where)
    for label, (name, own_parts) in enumerate(zip(categories["classes"], categories["parts"], strict=True)):
        foreign_parts = np.setdiff1d(parts[labels == label], own_parts)
        if len(foreign_parts):
            raise UserError(
                f"A shape of {where} has the part {foreign_parts[0]}, but those of its category, "
                f"{name}, are {own_parts}. With data.dataset=hdf5, a new run takes each "
                "category's parts from the training split."
            )
