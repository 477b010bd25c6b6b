"""The synthetic furniture with its parts labelled, written as ShapeNetPart's HDF5 files are."""

import functools
from pathlib import Path

import numpy as np
import torch

from core import rng
from core.data.cache import cached_folder
from projects.vipformer.data.synthetic import CLASSES, sample_shape

# The part label of each of a class's boxes. Four legs are one part.
_PART_OF_BOX = {
    "table": (0, 1, 1, 1, 1),
    "chair": (2, 3, 4, 4, 4, 4),
    "stool": (5, 6, 7),
    "shelf": (8, 8, 8, 9),
    "arch": (10, 11, 11),
    "lamp": (12, 13, 14),
}


def folder(shapes: int, points: int, cache_dir: str) -> Path:
    """A data root with so many training shapes, and half as many to test on."""
    write = functools.partial(_write, shapes=shapes, points=points)
    return cached_folder(cache_dir, f"synthetic-parts-v1-{shapes}-{points}", write)


def _write(root: Path, shapes: int, points: int) -> None:
    (root / "shape_names.txt").write_text("\n".join(CLASSES))
    _write_split(root, "train", shapes, points)
    _write_split(root, "test", shapes // 2, points)


def _write_split(root: Path, split: str, shapes: int, count: int) -> None:
    import h5py

    labels = np.arange(shapes) % len(CLASSES)
    clouds = []
    parts = []
    for number, label in enumerate(labels.tolist()):
        points, boxes = sample_shape(rng.key(0, "parts", split, number), label, count)
        clouds.append(points)
        parts.append(torch.tensor(_PART_OF_BOX[CLASSES[label]])[boxes])
    with h5py.File(root / f"ply_data_{split}0.h5", "w") as file:
        file["data"] = torch.stack(clouds).numpy()
        file["label"] = labels[:, None].astype(np.uint8)
        file["pid"] = torch.stack(parts).numpy().astype(np.uint8)
