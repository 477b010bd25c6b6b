"""Synthetic scenes of coloured shapes, written as a RefCOCO release is.

A scene has one shape in each quarter. Two are identical twins, which only a position word tells apart. The
third differs from them in colour alone, and the fourth in shape alone.
"""

import itertools
import json
import math
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from torch import Tensor

from core import rng
from core.data.cache import cached_folder

T = TypeVar("T")

SIDE = 128
_BACKGROUND = (30, 30, 30)
_COLOURS = {"red": (225, 50, 45), "green": (50, 190, 70), "blue": (60, 100, 240), "yellow": (240, 220, 50)}
_OUTLINES = {
    "circle": [(math.cos(i * math.pi / 12), math.sin(i * math.pi / 12)) for i in range(24)],
    "square": [(-1, -1), (1, -1), (1, 1), (-1, 1)],
    "triangle": [(0, -1), (1, 1), (-1, 1)],
}
_QUARTERS = list(itertools.product(("left", "right"), ("top", "bottom")))
_SMALLEST_RADIUS = 0.13  # As a fraction of the side.
_RADIUS_RANGE = 0.08
_MOST_HELD_OUT = 200  # Scenes in each of val and test.


def _shuffled(key: Tensor, options: Sequence[T]) -> list[T]:
    return [options[index] for index in rng.permutation(key, len(options)).tolist()]


def _polygon(kind: str, quarter: tuple[str, str], uniforms: Sequence[float]) -> np.ndarray:
    """A shape that lies wholly in its quarter. Three numbers in 0 … 1 give its size and its place there."""
    size, shift_x, shift_y = uniforms
    radius = SIDE * (_SMALLEST_RADIUS + _RADIUS_RANGE * size)
    corner = SIDE / 2 * np.array([quarter[0] == "right", quarter[1] == "bottom"])
    free_space = SIDE / 2 - 2 * radius
    centre = corner + radius + free_space * np.array([shift_x, shift_y])
    return (centre + radius * np.array(_OUTLINES[kind])).round(2)


def _scene(number: int) -> Iterator[tuple[str, np.ndarray, list[str]]]:
    """Each shape's colour, its polygon [n, 2] in pixels, and its sentences."""
    key = rng.key(0, "scene", number)
    twins_colour, other_colour = _shuffled(rng.fold(key, 0), list(_COLOURS))[:2]
    twins_kind, other_kind = _shuffled(rng.fold(key, 1), list(_OUTLINES))[:2]
    quarters = _shuffled(rng.fold(key, 2), _QUARTERS)
    uniforms = rng.uniform(rng.fold(key, "layout"), (4, 3)).tolist()
    colours = [twins_colour, twins_colour, other_colour, twins_colour]
    kinds = [twins_kind, twins_kind, twins_kind, other_kind]

    for index, (colour, kind) in enumerate(zip(colours, kinds, strict=True)):
        name = f"{colour} {kind}"
        sentences = [name, f"the {kind} that is {colour}"]
        if index < 2:  # A twin gets the position words that fit its quarter and not the other twin's.
            positions = [word for word in quarters[index] if word not in quarters[1 - index]]
            sentences = [*(f"{word} {name}" for word in positions), f"the {name} at the {positions[-1]}"]
        yield colour, _polygon(kind, quarters[index], uniforms[index]), sentences


def _write(root: Path, training_scenes: int) -> None:
    from PIL import Image, ImageDraw

    (root / "images").mkdir()
    (root / "synthetic").mkdir()
    held_out = min(_MOST_HELD_OUT, max(2, training_scenes // 4))
    splits = ["val"] * held_out + ["test"] * held_out + ["train"] * training_scenes

    images = []
    annotations: list[dict[str, object]] = []
    refs = []
    for image_id, split in enumerate(splits):
        image = Image.new("RGB", (SIDE, SIDE), _BACKGROUND)
        images.append({"id": image_id, "file_name": f"{image_id}.png", "height": SIDE, "width": SIDE})
        for colour, polygon, phrases in _scene(image_id):
            # Pillow's coordinates are those of pixels' centres, and COCO's those of their corners.
            ImageDraw.Draw(image).polygon((polygon - 0.5).ravel().tolist(), _COLOURS[colour])
            ann_id = len(annotations)
            box = [*polygon.min(0), *np.ptp(polygon, axis=0)]
            outline = polygon.ravel().tolist()
            sentences = [{"sent": phrase} for phrase in phrases]
            annotations.append({"id": ann_id, "image_id": image_id, "bbox": box, "segmentation": [outline]})
            refs.append({"ann_id": ann_id, "image_id": image_id, "split": split, "sentences": sentences})
        image.save(root / f"images/{image_id}.png")

    instances = {"images": images, "annotations": annotations}
    (root / "synthetic/instances.json").write_text(json.dumps(instances))
    (root / "synthetic/refs(synthetic).p").write_bytes(pickle.dumps(refs))


def folder(scenes: int, cache_dir: str) -> Path:
    """A data root with so many training scenes, and others for validation and test."""
    return cached_folder(cache_dir, f"synthetic-scenes-v1-{scenes}", lambda root: _write(root, scenes))
