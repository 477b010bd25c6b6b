"""Shapes with a part label for each point, in ShapeNetPart's HDF5 layout."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from core import classify
from core.data import ArraySource, Data, Screen, Spec, open_root
from core.data.folders import numbered
from core.errors import UserError
from projects.vipformer import stored
from projects.vipformer.parts import synthetic
from projects.vipformer.parts.model import taps_of
from third_party import shape_sets

_LAYOUT = (
    "  FOLDER/[shapenet_part_seg_hdf5_data/]*train*.h5, *val*.h5 and *test*.h5, with data, label and pid"
)
_TELLING_POINTS, _MOST_LABELS = 64, 4096


class PartShapes(ArraySource):
    """A source of "points" [B, N, C], "parts" [B, N] and the category as "label" [B]."""

    def class_labels(self) -> np.ndarray:
        return self.columns["label"]

    def inputs(self) -> np.ndarray:
        return self.columns["points"][:, :_TELLING_POINTS]


def default_spec() -> Spec:
    """ShapeNetPart's. "parts" lists the part labels of each of the "classes"."""
    return {"examples": 14_007, "classes": list(shape_sets.PART_COUNTS), "parts": shape_sets.shapenet_parts()}


def load(config: ConfigDict, spec: Spec | None) -> Data:
    """The splits for training or, given the spec of some weights, for scoring them."""
    layout, screen = shape_sets.LAYOUTS["shapenetpart"], Screen(config)
    generated = config.data.synthetic_shapes and not config.data.root
    is_root = functools.partial(shape_sets.is_in, layout=layout)
    root = synthetic.folder(config) if generated else open_root(config, _LAYOUT, is_root)
    files = shape_sets.find_files(root, layout)
    if config.data.train_on_val and "val" in files:
        files["train"] += files.pop("val")
    folder = files["train"][0].parent
    screen.layout = f"part labels in the HDF5 files of {folder}"
    sources = {split: _read(config, paths, screen) for split, paths in files.items()}
    fewest = min(source.columns["points"].shape[1] for source in sources.values())
    for key in ("data.points", "eval.points"):
        if config[key] > fewest:
            raise UserError(f"{key} is {config[key]}, but the data's clouds have {fewest} points.")

    facts = _categories(config, folder, sources["train"], spec)
    for split, source in sources.items():
        _check_labels(source, facts, f"the {split} split in {folder}")
    published = config.data.dataset == "shapenetpart"
    facts["stored_clouds"] = stored.describe(
        config, sources["test"].columns["points"], folder, published=published
    )
    facts["taps"] = list(taps_of(config.model))
    splits, counts = classify.prepared_splits(
        config, sources, sources["train"].class_labels(), facts["classes"]
    )
    return screen.data(splits, facts | counts, root.name if generated else "").limited(config.data.limit)


def _read(config: ConfigDict, paths: list[Path], screen: Screen) -> PartShapes:
    arrays = stored.read_hdf5(config, paths, screen, with_parts=True)
    return PartShapes(points=arrays["points"], parts=arrays["parts"], label=np.array(arrays["label"]))


def _categories(config: ConfigDict, folder: Path, train: PartShapes, spec: Spec | None) -> dict[str, Any]:
    """The weights' categories and parts; or ShapeNetPart's; or those that the training split has."""
    if spec and "parts" in spec:
        return {key: spec[key] for key in ("classes", "parts")}
    if config.data.dataset == "shapenetpart":
        return {key: default_spec()[key] for key in ("classes", "parts")}
    labels, parts = train.class_labels(), train.columns["parts"]
    if not (min(labels.min(), parts.min()) >= 0 and max(labels.max(), parts.max()) < _MOST_LABELS):
        raise UserError(
            f"The labels and part labels in {folder} should be numbered from 0, and below {_MOST_LABELS}."
        )
    names = shape_sets.class_names(folder, shape_sets.LAYOUTS["shapenetpart"]) or numbered(
        int(labels.max()) + 1
    )
    return {"classes": names, "parts": [np.unique(parts[labels == x]).tolist() for x in range(len(names))]}


def _check_labels(source: PartShapes, facts: Spec, where: str) -> None:
    labels, parts = source.class_labels(), source.columns["parts"]
    for category in np.unique(labels).tolist():
        if not 0 <= category < len(facts["classes"]):
            raise UserError(f"A shape of {where} has the label {category}, which names no category.")
        own = facts["parts"][category]
        if foreign := np.setdiff1d(parts[labels == category], own).tolist():
            raise UserError(
                f"A shape of {where} has the part {foreign[0]}, but those of its category, "
                f"{facts['classes'][category]}, are {own}. For a set of your own, set data.dataset=hdf5."
            )
