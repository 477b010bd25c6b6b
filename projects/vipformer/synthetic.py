"""Synthetic furniture-like shapes, written as ShapeNetRender (PLY and PNG) and ModelNet40 (HDF5) are."""

import math
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data.cache import cached_folder
from projects.vipformer.augment import to_unit_sphere

_LEGS = [(x, -0.5, z, 0.07, 0.5, 0.07) for x in (-0.6, 0.6) for z in (-0.6, 0.6)]
_TOP = (0, 0, 0, 0.7, 0.07, 0.7)
_PARTS = {
    "table": [_TOP, *_LEGS],
    "chair": [_TOP, (0, 0.5, -0.6, 0.7, 0.5, 0.07), *_LEGS],
    "stool": [_TOP, (0, -0.5, 0, 0.1, 0.5, 0.1), (0, -1, 0, 0.4, 0.05, 0.4)],
    "shelf": [(0, y, 0, 0.7, 0.05, 0.4) for y in (-0.8, 0, 0.8)] + [(0, 0, -0.4, 0.7, 0.8, 0.05)],
    "arch": [(0, 0.7, 0, 0.8, 0.15, 0.3), *((x, 0, 0, 0.15, 0.7, 0.3) for x in (-0.65, 0.65))],
    "lamp": [(0, 0.6, 0, 0.4, 0.3, 0.4), (0, -0.2, 0, 0.05, 0.7, 0.05), (0, -0.9, 0, 0.3, 0.05, 0.3)],
}
"""Each class's boxes, as centre and half-size."""
CLASSES = list(_PARTS)
_VIEWS = 3


def _turned(points: Tensor, angle: Tensor, axes: list[int]) -> Tensor:
    turned = points.clone()
    turned[:, axes] = points[:, axes] @ torch.tensor(
        [[angle.cos(), -angle.sin()], [angle.sin(), angle.cos()]]
    )
    return turned


def _cloud(key: Tensor, label: int, count: int) -> Tensor:
    return cloud_and_boxes(key, label, count)[0]


def cloud_and_boxes(key: Tensor, label: int, count: int) -> tuple[Tensor, Tensor]:
    """Points on the boxes of a class, with its proportions varied, facing any way; and each one's box."""
    boxes = torch.tensor([*_PARTS.values()][label])
    sizes = boxes[:, 3:] * rng.uniform(rng.fold(key, "parts"), (len(boxes), 3), 0.7, 1.4)
    areas = (sizes.prod(1, keepdim=True) / sizes).flatten().cumsum(0)
    face = torch.searchsorted(areas, rng.uniform(rng.fold(key, "face"), (count,)) * areas[-1])
    inside = rng.uniform(rng.fold(key, "place"), (count, 3), -1, 1)
    on_face = torch.where(torch.arange(3) == face[:, None] % 3, inside.sign(), inside)
    points = (boxes[face // 3, :3] + sizes[face // 3] * on_face) * rng.uniform(
        rng.fold(key, "stretch"), (3,), 0.5, 1.5
    )
    facing = rng.uniform(rng.fold(key, "facing"), (), 0, 2 * math.pi)
    return to_unit_sphere(_turned(points, facing, [0, 2])), face // 3


def _render(points: Tensor, angle: Tensor, side: int) -> np.ndarray:
    """An RGBA picture from slightly above, in which nearer points are brighter."""
    x, y, depth = _turned(_turned(points, angle, [0, 2]), torch.tensor(0.4), [1, 2]).T
    row, column = (((value + 1) / 2 * (side - 1)).round().long() for value in (-y, x))
    grey = (
        torch.zeros(side * side)
        .scatter_reduce(0, row * side + column, 155 + 100 * depth, "amax")
        .view(side, side)
    )
    return torch.stack([grey, grey, grey, 255.0 * (grey > 0)], 2).byte().numpy()


def _write(root: Path, shapes: int, count: int) -> None:
    import h5py
    import trimesh
    from PIL import Image

    for number in range(shapes):
        label, key = number % len(_PARTS), rng.key(0, "shape", number)
        name, points = f"{[*_PARTS][label]}/{number:05d}", _cloud(key, label, max(count, 4096))
        (file := root / f"ShapeNet/{name}.ply").parent.mkdir(parents=True, exist_ok=True)
        trimesh.PointCloud(points[:count].numpy()).export(file)
        (folder := root / f"ShapeNetRendering/{name}/rendering").mkdir(parents=True)
        for view, angle in enumerate(rng.uniform(rng.fold(key, "views"), (_VIEWS,), 0, 2 * math.pi)):
            Image.fromarray(_render(points, angle, 32)).save(folder / f"{view:02d}.png")

    (folder := root / "modelnet40_ply_hdf5_2048").mkdir()
    (folder / "shape_names.txt").write_text("\n".join(_PARTS))
    labels = np.arange(shapes // 2) % len(_PARTS)
    for split in ("train", "test"):
        with h5py.File(folder / f"ply_data_{split}0.h5", "w") as file:
            file["data"] = np.stack(
                [_cloud(rng.key(0, split, i), x, count).numpy() for i, x in enumerate(labels.tolist())]
            )
            file["label"] = labels[:, None].astype(np.uint8)


def folder(config: ConfigDict) -> Path:
    """A data root with `data.synthetic_shapes` rendered shapes, and half as many in each labelled split."""
    shapes, count = config.data.synthetic_shapes, config.data.stored_points
    return cached_folder(
        config.data.cache_dir,
        f"synthetic-shapes-v1-{shapes}-{count}",
        lambda root: _write(root, shapes, count),
    )
