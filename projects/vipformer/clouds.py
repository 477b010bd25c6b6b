"""Reads a cloud or a mesh from a file, as a fixed number of points."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from ml_collections import ConfigDict

from core import rng
from core.data import Spec
from core.data.packed import origin
from core.errors import CorruptFile, UserError
from projects.vipformer.augment import to_unit_sphere
from projects.vipformer.formats.shape import Shape
from projects.vipformer.shape_files import SHAPE_SUFFIXES, read_shape

_log = logging.getLogger(__name__)
_SLACK = 0.1


class Cloud(NamedTuple):
    """float32 [N, data.channels], and how many channels and unmeasured points of the file were left out."""

    points: np.ndarray
    unused_channels: int
    missing_points: int


class Placed(NamedTuple):
    """A model's input [eval.points, C], and all of the file's points [V, 3] in the same coordinates.

    Those that were not measured are NaN.
    """

    cloud: np.ndarray
    vertices: np.ndarray


def _sample_surface(corners: np.ndarray, count: int) -> np.ndarray:
    """Points spread uniformly by area over triangles [F, 3, 3], each with its triangle's unit normal."""
    edges = corners[:, 1:] - corners[:, :1]
    normals = np.cross(edges[:, 0], edges[:, 1])
    sizes = np.linalg.norm(normals, axis=1)
    areas = sizes.cumsum()
    if not 0 < areas[-1] < np.inf:
        raise ValueError("its faces have no area, or one that is not finite")
    draws = rng.uniform(rng.key(0, "surface"), (count, 3)).double().numpy()
    chosen, steps = np.searchsorted(areas, draws[:, 0] * areas[-1]), draws[:, 1:, None]
    # A point in the far half of the parallelogram is reflected into the triangle.
    steps = np.where(steps.sum(1, keepdims=True) > 1, 1 - steps, steps)
    points = corners[chosen, 0] + (steps * edges[chosen]).sum(1)
    return np.hstack([points, normals[chosen] / np.maximum(sizes[chosen, None], 1e-300)])


def _measured(path: Path, shape: Shape, config: ConfigDict) -> Cloud:
    points, channels = shape.vertices, config.data.channels
    # A depth camera's .pcd has a row of NaN for each pixel that it could not measure.
    is_missing = np.isnan(points[:, :3]).all(1) & (path.suffix.lower() == ".pcd")
    points = points[~is_missing]
    if len(points) == 0 or not np.isfinite(points[:, :channels]).all():
        raise ValueError("it has no points" if len(points) == 0 else "some coordinates are not finite")
    unused = max(0, points.shape[1] - channels)
    if len(shape.triangles):
        points = _sample_surface(shape.triangles, config.data.stored_points)
    if points.shape[1] < channels:
        raise ValueError(f"it has {points.shape[1]} channels, and data.channels is {channels}")
    return Cloud(points[:, :channels], unused, int(is_missing.sum()))


def _parse(path: Path, config: ConfigDict) -> tuple[np.ndarray, Cloud]:
    """The file's own points or vertices [V, 3], and its cloud."""
    if path.suffix.lower() not in SHAPE_SUFFIXES:
        raise UserError(f"{path} is not a {', '.join(sorted(SHAPE_SUFFIXES))} file.")
    try:
        shape = read_shape(path)
        return shape.vertices[:, :3], _measured(path, shape, config)
    except Exception as error:  # trimesh raises whatever a damaged file leads to.
        reason = str(error).rstrip(".") or type(error).__name__
        raise CorruptFile(f"Cannot read the shape {origin(path)}: {reason}.") from error


def normalized(points: np.ndarray) -> np.ndarray:
    """Clouds [..., N, C] with their coordinates in the unit sphere."""
    return np.concatenate([to_unit_sphere(torch.from_numpy(points[..., :3])).numpy(), points[..., 3:]], -1)


def in_unit_sphere(points: np.ndarray) -> bool:
    """Whether clouds [..., N, C] are all about centred, and reach about 1."""
    xyz = points[..., :3]
    radii = np.linalg.norm(xyz, axis=-1).max(-1)
    return bool((np.abs(radii - 1) < _SLACK).all() and (np.abs(xyz.mean(-2)) < 2 * _SLACK).all())


def _drawn(points: np.ndarray, config: ConfigDict) -> np.ndarray:
    """At most `data.stored_points`, shuffled unless they are all evaluated."""
    if len(points) <= config.eval.points:
        return points
    return points[rng.permutation(rng.key(0, "points"), len(points)).numpy()[: config.data.stored_points]]


def _repeated(points: np.ndarray, count: int) -> np.ndarray:
    return points[np.arange(count) % len(points)].astype(np.float32)


def parse_cloud(path: Path, config: ConfigDict) -> Cloud:
    """`read_cloud`, with what it has left out."""
    _, cloud = _parse(path, config)
    points = _drawn(cloud.points, config)
    points = normalized(points) if config.data.normalize else points
    return cloud._replace(points=_repeated(points, config.data.stored_points))


def read_cloud(path: Path, config: ConfigDict) -> np.ndarray:
    """float32 [data.stored_points, data.channels], always the same, whose first few are a fair sample.

    A mesh is sampled by area, and its further channels are normals. A cloud with too few points repeats them.
    """
    return parse_cloud(path, config).points


def read_like_test_data(path: Path, config: ConfigDict, spec: Spec) -> np.ndarray:
    """float32 [eval.points, data.channels], treated as the clouds that the run was scored on."""
    return place_like_test_data(path, config, spec).cloud


def place_like_test_data(path: Path, config: ConfigDict, spec: Spec) -> Placed:
    """That cloud, with the file's own points.

    After a run on HDF5 files, a cloud keeps its units and, if it has as many points as theirs, its order.
    But if theirs all lay in the unit sphere, one that does not is moved there.
    """
    vertices, cloud = _parse(path, config)
    if cloud.unused_channels:
        _log.warning("Passed over %d channels of %s.", cloud.unused_channels, origin(path))
    points = cloud.points
    stored = spec["stored_clouds"] if "stored_clouds" in spec else _assumed_storage(config, path, points)
    normalize = config.data.normalize
    if stored:
        is_astray = stored["in_unit_sphere"] and not in_unit_sphere(points)
        normalize = stored["normalized"] or (normalize and is_astray)
    if not stored or len(points) != stored["points"]:
        points = _drawn(points, config)
    if normalize:
        centre = points[:, :3].mean(0)
        radius = np.linalg.norm(points[:, :3] - centre, axis=1).max()
        vertices = (vertices - centre) / max(radius, 1e-12)
        points = normalized(points)
    return Placed(_repeated(points, config.eval.points), vertices.astype(np.float32))


def _assumed_storage(config: ConfigDict, path: Path, points: np.ndarray) -> Spec | None:
    """Weights that do not record "stored_clouds", such as upstream's, leave only the layout's name to go by."""
    is_probed = config.train.stage == "pretrain" and config.data.probe not in ("own", "none")
    layout = config.data.probe if is_probed else config.data.dataset
    if layout in ("folder", "shapenet"):
        return None
    if layout == "hdf5" and not config.data.normalize_hdf5 and not in_unit_sphere(points):
        _log.warning(
            "%s is taken in its own units, and the weights do not record those of their clouds. If these lay "
            "in the unit sphere, set data.normalize_hdf5.",
            origin(path),
        )
    return {
        "points": config.data.stored_points,
        "normalized": config.data.normalize_hdf5,
        "in_unit_sphere": layout in ("modelnet40", "shapenetpart"),
    }
