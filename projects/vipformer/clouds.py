"""Reads a cloud or a mesh from a file, as a fixed number of points."""

import io
import re
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict

from core import rng
from core.data.npy import read_npy
from core.data.packed import origin, read_bytes
from core.errors import CorruptFile, UserError
from projects.vipformer.augment import to_unit_sphere

SHAPE_SUFFIXES = frozenset((".ply", ".off", ".obj", ".npy"))


def _check_length(content: bytes) -> None:
    """trimesh reads as much of a text file as there is, so one that was cut short would go unnoticed."""
    header, _, body = content.partition(b"end_header")
    if content.startswith(b"ply") and b"format ascii" in header:
        counts = re.findall(rb"element\s+\w+\s+(\d+)", header)
    elif match := re.match(rb"\w*OFF\s*(\d+)\s+(\d+)\s+\d+", content):
        counts, body = list(match.groups()), content[match.end() :]
    else:
        return
    promised, found = sum(map(int, counts)), sum(bool(line.strip()) for line in body.splitlines())
    if found < promised:
        raise ValueError(f"its header promises {promised} lines, but {found} follow")


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Vertices [V, 3] and triangles [F, 3], of which a cloud has none."""
    no_faces = np.empty((0, 3), np.int64)
    if path.suffix.lower() == ".npy":
        array = read_npy(path)
        array = array[0] if array.ndim == 3 and len(array) == 1 else array
        array = array.T if array.ndim == 2 and len(array) == 3 and array.shape[1] > 9 else array
        if array.ndim != 2 or array.shape[1] < 3:
            raise ValueError(f"its shape is {array.shape}, not [N, 3]")
        return np.array(array[:, :3], np.float64), no_faces
    import trimesh

    content = read_bytes(path)
    _check_length(content)
    scene = trimesh.load_scene(
        io.BytesIO(content), path.suffix[1:].lower(), process=False, skip_materials=True
    )
    parts = list(scene.geometry.values())
    starts = np.cumsum([0, *(len(part.vertices) for part in parts)])
    faces = [
        np.reshape(getattr(part, "faces", no_faces), (-1, 3)) + start
        for part, start in zip(parts, starts, strict=False)
    ]
    vertices = np.concatenate([np.empty((0, 3)), *(part.vertices for part in parts)])
    return vertices, np.concatenate([no_faces, *faces]).astype(np.int64)


def _sample_surface(corners: np.ndarray, count: int) -> np.ndarray:
    """Points spread uniformly by area over triangles [F, 3, 3]."""
    edges = corners[:, 1:] - corners[:, :1]
    areas = np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1).cumsum()
    draws = rng.uniform(rng.key(0, "surface"), (count, 3)).double().numpy()
    chosen, steps = np.searchsorted(areas, draws[:, 0] * areas[-1]), draws[:, 1:, None]
    # A point in the far half of the parallelogram is reflected into the triangle.
    steps = np.where(steps.sum(1, keepdims=True) > 1, 1 - steps, steps)
    return corners[chosen, 0] + (steps * edges[chosen]).sum(1)


def read_cloud(path: Path, config: ConfigDict) -> np.ndarray:
    """float32 [data.stored_points, 3], the same each time, of which any first few are a fair sample.

    A mesh is sampled by area. A cloud with too few points repeats them.
    """
    if path.suffix.lower() not in SHAPE_SUFFIXES:
        raise UserError(f"{path} is not a {', '.join(sorted(SHAPE_SUFFIXES))} file.")
    count = config.data.stored_points
    try:
        points, faces = _read(path)
        if len(points) == 0 or not np.isfinite(points).all():
            raise ValueError("it has no points" if len(points) == 0 else "some coordinates are not finite")
        if len(faces):
            points = _sample_surface(points[faces], count)
    except Exception as error:  # trimesh raises whatever a damaged file leads to.
        raise CorruptFile(
            f"Cannot read the shape {origin(path)}: {error or type(error).__name__}."
        ) from error
    if len(points) > config.eval.points:
        points = points[rng.permutation(rng.key(0, "points"), len(points)).numpy()[:count]]
    if config.data.normalize:
        points = to_unit_sphere(torch.from_numpy(points)).numpy()
    return points[np.arange(count) % len(points)].astype(np.float32)
