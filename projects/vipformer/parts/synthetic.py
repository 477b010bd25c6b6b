"""The synthetic furniture with its parts labelled, written as ShapeNetPart's HDF5 files are."""

import itertools
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict

from core import rng
from core.data.cache import cached_folder
from projects.vipformer.synthetic import CLASSES, cloud_and_boxes

# For each class, which of its parts each of its boxes is. Four legs are one part.
_PART_OF_BOX = {
    "table": (0, 1, 1, 1, 1),
    "chair": (0, 1, 2, 2, 2, 2),
    "stool": (0, 1, 2),
    "shelf": (0, 0, 0, 1),
    "arch": (0, 1, 1),
    "lamp": (0, 1, 2),
}


def _write(root: Path, shapes: int, count: int) -> None:
    import h5py

    (root / "shape_names.txt").write_text("\n".join(CLASSES))
    firsts = [0, *itertools.accumulate(1 + max(_PART_OF_BOX[name]) for name in CLASSES)]
    for split, size in (("train", shapes), ("test", shapes // 2)):
        labels = np.arange(size) % len(CLASSES)
        clouds, parts = [], []
        for number, label in enumerate(labels.tolist()):
            points, boxes = cloud_and_boxes(rng.key(0, "parts", split, number), label, count)
            clouds.append(points)
            parts.append(firsts[label] + torch.tensor(_PART_OF_BOX[CLASSES[label]])[boxes])
        with h5py.File(root / f"ply_data_{split}0.h5", "w") as file:
            file["data"] = torch.stack(clouds).numpy()
            file["label"] = labels[:, None].astype(np.uint8)
            file["pid"] = torch.stack(parts).numpy().astype(np.uint8)


def folder(config: ConfigDict) -> Path:
    """A data root with `data.synthetic_shapes` training shapes, and half as many to test on."""
    shapes, count = config.data.synthetic_shapes, config.data.stored_points
    name = f"synthetic-parts-v1-{shapes}-{count}"
    return cached_folder(config.data.cache_dir, name, lambda root: _write(root, shapes, count))
