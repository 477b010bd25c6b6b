"""Turns a cloud or mesh file into a fixed number of points. A point has C channels, x, y and z first."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from ml_collections import ConfigDict

from core import rng
from core.data import Screen, history
from core.data.packed import origin
from core.errors import CorruptFile, UserError
from projects.vipformer.configs import has_normals
from projects.vipformer.data.augment import to_unit_sphere
from projects.vipformer.data.formats import SHAPE_SUFFIXES, read_shape

_RADIUS_TOLERANCE = 0.1
_CENTROID_TOLERANCE = 0.2
_NORMAL_TOLERANCE = 0.05
_SAMPLED_CLOUDS = 256
_LARGEST_VALUE = 1e18
"""Squared distances between larger coordinates overflow float32."""


class Parsed(NamedTuple):
    """What a file holds, in its own units.

    Attributes:
        points: float64 [n, C]: a cloud's points in their order, or a sample by area of a mesh's surface,
            with its normals.
        vertices: The coordinates [V, 3] of everything that the file lists as a point or a vertex.
        unused_channels: How many further values each point has in the file.
        missing_points: How many of the vertices a depth camera could not measure.
    """

    points: np.ndarray
    vertices: np.ndarray
    unused_channels: int
    missing_points: int


def parse(path: Path, config: ConfigDict) -> Parsed:
    """Reads a file of any supported format. Raises `CorruptFile` if it has no usable shape."""
    if path.suffix.lower() not in SHAPE_SUFFIXES:
        raise UserError(f"{path} is not a {', '.join(sorted(SHAPE_SUFFIXES))} file.")
    try:
        return _parse(path, config)
    except Exception as error:  # trimesh raises whatever a damaged file leads to.
        reason = str(error).rstrip(".") or type(error).__name__
        raise CorruptFile(f"Cannot read the shape {origin(path)}: {reason}.") from error


def _parse(path: Path, config: ConfigDict) -> Parsed:
    channels = config.data.channels
    shape = read_shape(path)
    points = shape.vertices
    if path.suffix.lower() == ".pcd":  # A depth camera writes a row of NaN for each pixel that it missed.
        points = points[~np.isnan(points[:, :3]).all(1)]
    missing_points = len(shape.vertices) - len(points)
    unused_channels = max(0, points.shape[1] - channels)
    points = points[:, :channels]
    if len(points) == 0:
        raise ValueError("it has no points")
    if not np.isfinite(points).all():
        raise ValueError("some coordinates are not finite")
    if np.abs(points).max() > _LARGEST_VALUE:
        raise ValueError(f"some coordinates are beyond ±{_LARGEST_VALUE:g}")

    if len(shape.triangles):
        if channels > 3 and not has_normals(config):
            raise ValueError("a mesh gives only coordinates and normals. See data.channels and data.normals")
        points = _sample_surface(shape.triangles, config.data.stored_points)
    if points.shape[1] < channels:
        raise ValueError(f"it has {points.shape[1]} channels, and data.channels is {channels}")
    return Parsed(points[:, :channels], shape.vertices[:, :3], unused_channels, missing_points)


def _sample_surface(triangles: np.ndarray, count: int) -> np.ndarray:
    """[count, 6]: points spread uniformly over triangles [F, 3, 3], each with its triangle's unit normal."""
    edges = triangles[:, 1:] - triangles[:, :1]
    normals = np.cross(edges[:, 0], edges[:, 1])
    double_areas = np.linalg.norm(normals, axis=1)
    cumulative = double_areas.cumsum()
    if not 0 < cumulative[-1] < np.inf:
        raise ValueError("its faces have no area, or one that is not finite")

    draws = rng.uniform(rng.key(0, "surface"), (count, 3)).double().numpy()
    chosen = np.searchsorted(cumulative, draws[:, 0] * cumulative[-1])
    # A random point of the parallelogram on the two edges. One outside the triangle is reflected into it.
    along_edges = draws[:, 1:, None]
    along_edges = np.where(along_edges.sum(1, keepdims=True) > 1, 1 - along_edges, along_edges)
    points = triangles[chosen, 0] + (along_edges * edges[chosen]).sum(1)
    unit_normals = normals[chosen] / np.maximum(double_areas[chosen, None], np.finfo(np.float64).tiny)
    return np.hstack([points, unit_normals])


def as_stored(points: np.ndarray, config: ConfigDict) -> np.ndarray:
    """Points [n, C] as a data set stores them: float32 [data.stored_points, C], the same every time.

    A cloud with too few points repeats them. Any first few points are a fair sample of the shape.
    """
    points = subsample(points, config)
    if config.data.normalize:
        points = normalized(points)
    return resized(points, config.data.stored_points)


def subsample(points: np.ndarray, config: ConfigDict) -> np.ndarray:
    """At most `stored_points` of [n, C], in a fixed random order. If all are evaluated, they keep theirs."""
    if len(points) <= config.eval.points:
        return points
    order = rng.permutation(rng.key(0, "points"), len(points)).numpy()
    return points[order[: config.data.stored_points]]


def resized(points: np.ndarray, count: int) -> np.ndarray:
    """float32 [count, C]: the first of points [n, C], which repeat if there are too few."""
    return points[np.arange(count) % len(points)].astype(np.float32)


def normalized(points: np.ndarray) -> np.ndarray:
    """Clouds [..., N, C] with their coordinates moved into the unit sphere."""
    xyz = to_unit_sphere(torch.from_numpy(points[..., :3])).numpy()
    return np.concatenate([xyz, points[..., 3:]], -1)


def check_channels(points: np.ndarray, wider: Iterable[Path], config: ConfigDict, screen: Screen) -> None:
    """Reports the files that are `wider` than the clouds [n, N, C], and refuses normals that are none."""
    what = "files' further channels, such as normals or colours"
    screen.pass_over(what, map(str, wider), "data.channels says how many are read.")
    if not has_normals(config):
        return
    lengths = np.linalg.norm(points[:: 1 + len(points) // _SAMPLED_CLOUDS, :, 3:6], axis=2)
    if (np.abs(np.median(lengths, 1) - 1) > _NORMAL_TOLERANCE).any():
        history.refuse(
            "The three channels after x, y and z are not of length 1, as normals are. If they are something "
            "else, such as colours, set data.normals=false. If they are normals, scale them."
        )


def in_unit_sphere(points: np.ndarray) -> bool:
    """Whether every cloud of [..., N, C] has its centroid near 0, and its farthest point near distance 1."""
    xyz = points[..., :3]
    radii = np.linalg.norm(xyz, axis=-1).max(-1)
    are_centred = (np.abs(xyz.mean(-2)) < _CENTROID_TOLERANCE).all()
    return bool(are_centred and (np.abs(radii - 1) < _RADIUS_TOLERANCE).all())
