"""The facts about the data that are saved with a run's weights."""

from typing import TypedDict

from ml_collections import ConfigDict

from core.data import Spec
from core.data.folders import numbered
from third_party import shape_sets

SHAPENET_SHAPES = 43_783


class StoredClouds(TypedDict):
    """How the test clouds of an HDF5 set reached the model, so that prediction can do the same.

    Attributes:
        points: The number of points in each.
        in_unit_sphere: Whether they all lay in the unit sphere.
        normalized: Whether `data.normalize_hdf5` had moved them there.
    """

    points: int
    in_unit_sphere: bool
    normalized: bool


class ShapeSpec(Spec, total=False):
    """The spec of all three stages.

    Attributes:
        stored_clouds: None if the run was scored on shape files, and not on HDF5 files.
        images: In pretraining, whether the model has an image encoder.
        probe_classes: In pretraining, the class names of the linear probe.
        parts: In segmentation, the part labels that each of the `classes` has.
        taps: In segmentation, the layers that the head was trained to read.
    """

    stored_clouds: StoredClouds | None
    images: bool
    probe_classes: list[str]
    parts: list[list[int]]
    taps: list[int]


def default_spec(config: ConfigDict) -> ShapeSpec:
    """The spec without reading any data: a published set's sizes, or else ModelNet40's or ShapeNetPart's."""
    sizes = shape_sets.PUBLISHED_SIZES
    if config.train.stage == "segment":
        examples, _, _ = sizes["shapenetpart"][0]
        categories = list(shape_sets.PART_COUNTS)
        return ShapeSpec(examples=examples, classes=categories, parts=shape_sets.shapenet_parts())
    examples, _, classes = sizes.get(config.data.dataset, sizes["modelnet40"])[0]
    if config.data.dataset == "shapenet":
        examples = SHAPENET_SHAPES
    return ShapeSpec(examples=examples, classes=numbered(classes), images=True)
