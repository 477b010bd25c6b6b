"""Synthetic furniture made of boxes, written as ShapeNetRender, ModelNet40 and ShapeNetPart are."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from core import rng
from core.data.cache import cached_folder
from projects.vipformer.data.augment import to_unit_sphere

# A box is its centre's x, y and z, and then its half-sizes along them.
_TOP = (0, 0, 0, 0.7, 0.07, 0.7)
_LEGS = [(x, -0.5, z, 0.07, 0.5, 0.07) for x in (-0.6, 0.6) for z in (-0.6, 0.6)]
_BOARDS = [(0, y, 0, 0.7, 0.05, 0.4) for y in (-0.8, 0, 0.8)]
_PILLARS = [(x, 0, 0, 0.15, 0.7, 0.3) for x in (-0.65, 0.65)]
_BOXES = {
    "table": [_TOP, *_LEGS],
    "chair": [_TOP, (0, 0.5, -0.6, 0.7, 0.5, 0.07), *_LEGS],
    "stool": [_TOP, (0, -0.5, 0, 0.1, 0.5, 0.1), (0, -1, 0, 0.4, 0.05, 0.4)],
    "shelf": [*_BOARDS, (0, 0, -0.4, 0.7, 0.8, 0.05)],
    "arch": [(0, 0.7, 0, 0.8, 0.15, 0.3), *_PILLARS],
    "lamp": [(0, 0.6, 0, 0.4, 0.3, 0.4), (0, -0.2, 0, 0.05, 0.7, 0.05), (0, -0.9, 0, 0.3, 0.05, 0.3)],
}
CLASSES = list(_BOXES)
_PART_OF_BOX = [(0, 1, 1, 1, 1), (2, 3, 4, 4, 4, 4), (5, 6, 7), (8, 8, 8, 9), (10, 11, 11), (12, 13, 14)]
"""For each class, the part label of each of its boxes. Four legs are one part."""

_ABOUT_Y = [0, 2]
_ABOUT_X = [1, 2]
_VIEWS = 3
_RENDERED_POINTS = 4096
_RENDERING_SIDE = 32
_CAMERA_TILT = 0.4


def folder(shapes: int, points: int, cache_dir: str, *, with_parts: bool = False) -> Path:
    """A data root with so many rendered shapes, and half as many in each labelled split.

    `with_parts`, it has so many training shapes with part labels instead, and half as many to test on.
    """

    def write(root: Path) -> None:
        if with_parts:
            _write_hdf5(root, {"train": shapes, "test": shapes // 2}, points, with_parts)
            return
        for number in range(shapes):
            _write_rendered_shape(root, number, points)
        sizes = {"train": shapes // 2, "test": shapes // 2}
        _write_hdf5(root / "modelnet40_ply_hdf5_2048", sizes, points, with_parts)

    kind = "parts" if with_parts else "shapes"
    return cached_folder(cache_dir, f"synthetic-{kind}-v1-{shapes}-{points}", write)


def sample_shape(key: Tensor, label: int, count: int) -> tuple[Tensor, Tensor]:
    """A shape of one of the `CLASSES`, with random proportions, facing any way, in the unit sphere.

    Returns:
        Points [count, 3] on its surface, and the part label [count] of each.
    """
    boxes = torch.tensor(_BOXES[CLASSES[label]])
    centres = boxes[:, :3]
    half_sizes = boxes[:, 3:] * rng.uniform(rng.fold(key, "parts"), (len(boxes), 3), 0.7, 1.4)

    # A box has a pair of faces across each axis. Each point picks a pair by its area.
    areas = half_sizes.prod(1, keepdim=True) / half_sizes
    cumulative = areas.flatten().cumsum(0)
    pair = torch.searchsorted(cumulative, rng.uniform(rng.fold(key, "face"), (count,)) * cumulative[-1])
    box = pair // 3
    axis = pair % 3
    inside = rng.uniform(rng.fold(key, "place"), (count, 3), -1, 1)
    on_face = torch.where(torch.arange(3) == axis[:, None], inside.sign(), inside)

    stretch = rng.uniform(rng.fold(key, "stretch"), (3,), 0.5, 1.5)
    points = (centres[box] + half_sizes[box] * on_face) * stretch
    facing = rng.uniform(rng.fold(key, "facing"), (), 0, 2 * math.pi)
    return to_unit_sphere(_rotate(points, facing, _ABOUT_Y)), torch.tensor(_PART_OF_BOX[label])[box]


def _rotate(points: Tensor, angle: Tensor, plane: list[int]) -> Tensor:
    """Rotates points [N, 3] in the plane of two axes."""
    rotation = torch.tensor([[angle.cos(), -angle.sin()], [angle.sin(), angle.cos()]])
    rotated = points.clone()
    rotated[:, plane] = points[:, plane] @ rotation
    return rotated


def _render(points: Tensor, angle: Tensor, side: int) -> np.ndarray:
    """RGBA [side, side, 4], seen from slightly above. Nearer points are brighter."""
    turned = _rotate(points, angle, _ABOUT_Y)
    x, y, nearness = _rotate(turned, torch.tensor(_CAMERA_TILT), _ABOUT_X).T

    def pixel(coordinate: Tensor) -> Tensor:
        return ((coordinate + 1) / 2 * (side - 1)).round().long()

    brightness = 155 + 100 * nearness
    grey = torch.zeros(side * side).scatter_reduce(0, pixel(-y) * side + pixel(x), brightness, "amax")
    alpha = torch.where(grey > 0, 255.0, 0.0)
    return torch.stack([grey, grey, grey, alpha], 1).view(side, side, 4).byte().numpy()


def _write_rendered_shape(root: Path, number: int, count: int) -> None:
    import trimesh
    from PIL import Image

    label = number % len(CLASSES)
    key = rng.key(0, "shape", number)
    points, _ = sample_shape(key, label, max(count, _RENDERED_POINTS))
    name = f"{CLASSES[label]}/{number:05d}"
    cloud_file = root / f"ShapeNet/{name}.ply"
    cloud_file.parent.mkdir(parents=True, exist_ok=True)
    trimesh.PointCloud(points[:count].numpy()).export(cloud_file)

    views = root / f"ShapeNetRendering/{name}/rendering"
    views.mkdir(parents=True)
    for view, angle in enumerate(rng.uniform(rng.fold(key, "views"), (_VIEWS,), 0, 2 * math.pi)):
        Image.fromarray(_render(points, angle, _RENDERING_SIDE)).save(views / f"{view:02d}.png")


def _write_hdf5(folder: Path, sizes: dict[str, int], count: int, with_parts: bool) -> None:
    import h5py

    folder.mkdir(exist_ok=True)
    (folder / "shape_names.txt").write_text("\n".join(CLASSES))
    for split, size in sizes.items():
        purpose = ("parts", split) if with_parts else (split,)
        shapes = [sample_shape(rng.key(0, *purpose, x), x % len(CLASSES), count) for x in range(size)]
        with h5py.File(folder / f"ply_data_{split}0.h5", "w") as file:
            file["data"] = torch.stack([points for points, _ in shapes]).numpy()
            file["label"] = (np.arange(size)[:, None] % len(CLASSES)).astype(np.uint8)
            if with_parts:
                file["pid"] = torch.stack([parts for _, parts in shapes]).byte().numpy()
