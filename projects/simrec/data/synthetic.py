"""Synthetic scenes of coloured shapes, written as a RefCOCO release is.

A scene has one shape in each quarter. Two are identical twins, which only a position word tells apart. The
third differs from them in colour alone, and the fourth in shape alone.
"""

import functools
import itertools
import json
import math
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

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


class _Shape(NamedTuple):
    """An object, whose polygon is [n, 2] in pixels."""

    colour: str
    polygon: np.ndarray
    sentences: list[str]


def _shuffled(key: Tensor, options: Sequence[T]) -> list[T]:
    return [options[index] for index in rng.permutation(key, len(options)).tolist()]


def _polygon(kind: str, quarter: tuple[str, str], uniforms: Sequence[float]) -> np.ndarray:
    """A shape that lies wholly in its quarter. Three numbers in 0 … 1 give its size and its place there."""
    size, shift_x, shift_y = uniforms
    radius = SIDE * (_SMALLEST_RADIUS + _RADIUS_RANGE * size)
    quarter_left = SIDE / 2 if quarter[0] == "right" else 0.0
    quarter_top = SIDE / 2 if quarter[1] == "bottom" else 0.0
    free_space = SIDE / 2 - 2 * radius
    centre = np.array([quarter_left, quarter_top]) + radius + free_space * np.array([shift_x, shift_y])
    return (centre + radius * np.array(_OUTLINES[kind])).round(2)


def _twin_sentences(name: str, quarter: tuple[str, str], twins_quarter: tuple[str, str]) -> list[str]:
    """Sentences with the position words that fit this quarter and not the twin's."""
    positions = [word for word in quarter if word not in twins_quarter]
    sentences = [f"{position} {name}" for position in positions]
    return [*sentences, f"the {name} at the {positions[-1]}"]


def _scene(number: int) -> list[_Shape]:
    key = rng.key(0, "scene", number)
    twins_colour, other_colour = _shuffled(rng.fold(key, 0), list(_COLOURS))[:2]
    twins_kind, other_kind = _shuffled(rng.fold(key, 1), list(_OUTLINES))[:2]
    quarters = _shuffled(rng.fold(key, 2), _QUARTERS)
    uniforms = rng.uniform(rng.fold(key, "layout"), (4, 3)).tolist()
    colours = [twins_colour, twins_colour, other_colour, twins_colour]
    kinds = [twins_kind, twins_kind, twins_kind, other_kind]

    shapes = []
    for index, (colour, kind) in enumerate(zip(colours, kinds, strict=True)):
        if index < 2:
            sentences = _twin_sentences(f"{colour} {kind}", quarters[index], quarters[1 - index])
        else:
            sentences = [f"{colour} {kind}", f"the {kind} that is {colour}"]
        shapes.append(_Shape(colour, _polygon(kind, quarters[index], uniforms[index]), sentences))
    return shapes


def _draw(shapes: Sequence[_Shape], path: Path) -> None:
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (SIDE, SIDE), _BACKGROUND)
    pen = ImageDraw.Draw(image)
    for shape in shapes:
        # Pillow's coordinates are those of pixels' centres, and COCO's those of their corners.
        pen.polygon((shape.polygon - 0.5).ravel().tolist(), _COLOURS[shape.colour])
    image.save(path)


def _write(root: Path, training_scenes: int) -> None:
    (root / "images").mkdir()
    (root / "synthetic").mkdir()
    held_out = min(_MOST_HELD_OUT, max(2, training_scenes // 4))
    splits = ["val"] * held_out + ["test"] * held_out + ["train"] * training_scenes

    images = []
    annotations: list[dict[str, object]] = []
    refs = []
    for image_id, split in enumerate(splits):
        shapes = _scene(image_id)
        _draw(shapes, root / f"images/{image_id}.png")
        images.append({"id": image_id, "file_name": f"{image_id}.png", "height": SIDE, "width": SIDE})
        for shape in shapes:
            ann_id = len(annotations)
            box = [*shape.polygon.min(0), *np.ptp(shape.polygon, axis=0)]
            outline = shape.polygon.ravel().tolist()
            sentences = [{"sent": sentence} for sentence in shape.sentences]
            annotations.append({"id": ann_id, "image_id": image_id, "bbox": box, "segmentation": [outline]})
            refs.append({"ann_id": ann_id, "image_id": image_id, "split": split, "sentences": sentences})

    instances = {"images": images, "annotations": annotations}
    (root / "synthetic/instances.json").write_text(json.dumps(instances))
    (root / "synthetic/refs(synthetic).p").write_bytes(pickle.dumps(refs))


def folder(scenes: int, cache_dir: str) -> Path:
    """A data root with so many training scenes, and others for validation and test."""
    write = functools.partial(_write, training_scenes=scenes)
    return cached_folder(cache_dir, f"synthetic-scenes-v1-{scenes}", write)
