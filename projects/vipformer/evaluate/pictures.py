"""Draws clouds and features for the report, the audit and --mode=inspect."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from core.data import Batch, Source, augment
from core.data.images import resize
from core.reporting import Html, Tile, chart, dots, gallery

_MAPPED_CLASSES = 12
_SHOWN_QUERIES = 6
_SHOWN_MATCHES = 3
_SIDE = 128


def _cloud_pixels(points: Tensor) -> np.ndarray:
    """uint8 [side, side, 3] of a cloud [N, C]."""
    grey = dots(points[:, :3], _SIDE)
    return grey[:, :, None].repeat(3, 2)


def _image_pixels(image: Tensor) -> np.ndarray:
    """uint8 [side, side, 3] of an image [3, H, W], which is uint8 or has been normalised."""
    if image.is_floating_point():
        image = augment.to_pixels(image)
    return resize(image, _SIDE, _SIDE).permute(1, 2, 0).numpy()


def show_labelled(classes: Sequence[str], batch: Batch) -> list[Tile]:
    """Each cloud of a batch with its class's name, and in the colours of its parts if it has any."""
    part_labels = batch.get("parts", [None] * len(batch["label"]))
    examples = zip(batch["points"], part_labels, batch["label"], strict=True)
    return [Tile(dots(points[:, :3], labels=parts), classes[label]) for points, parts, label in examples]


def show_pairs(batch: Batch) -> list[Tile]:
    """Each cloud of a pretraining batch or, after augmentation, its two views; beside any rendering."""
    tiles = []
    for row, points in enumerate(batch["points"]):
        views = points if points.ndim == 3 else [points]
        panels = [_cloud_pixels(view) for view in views]
        if "image" in batch:
            panels.append(_image_pixels(batch["image"][row]))
        tiles.append(Tile(np.hstack(panels)))
    return tiles


def embedding_map(split: str, features: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> Html:
    """Plots the standardised features [n, 2D] of the largest classes on two principal components."""
    standardized = np.nan_to_num((features - features.mean(0)) / (features.std(0) + 1e-6))
    _, eigenvectors = np.linalg.eigh(standardized.T @ standardized)  # The largest come last.
    coordinates = standardized @ eigenvectors[:, [-1, -2]]
    counts = np.bincount(labels)
    largest = np.argsort(-counts, kind="stable")[:_MAPPED_CLASSES]
    series = {classes[label]: coordinates[labels == label] for label in largest if counts[label] > 0}
    return chart(f"Features of {split}", series, "first two principal components", lines=False)


def retrievals(source: Source, clouds: Tensor, images: Tensor) -> Html:
    """Shows evenly spaced clouds, each beside the renderings whose projections [n, D] are nearest to its."""
    tiles = []
    for row in range(0, len(clouds), math.ceil(len(clouds) / _SHOWN_QUERIES)):
        ranking = (normalize(images) @ clouds[row]).argsort(descending=True).tolist()
        batch = source.read(np.array([row, *ranking[:_SHOWN_MATCHES]]), None)
        panels = [_cloud_pixels(batch["points"][0])]
        panels += [_image_pixels(image) for image in batch["image"][1:]]
        caption = f"Its own rendering ranks {ranking.index(row) + 1} of {len(ranking)}."
        tiles.append(Tile(np.hstack(panels), caption))
    return gallery("Clouds, and their nearest renderings", tiles)
