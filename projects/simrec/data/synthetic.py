"""Synthetic scenes of coloured shapes, written as a RefCOCO release is.

Each scene has two identical shapes, which only a position word tells apart. Of its other two, one shares
their colour and one their shape.
"""

import itertools
import json
import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from core import rng
from core.data.cache import cached_folder

SIDE = 128
_COLOURS = {"red": (225, 50, 45), "green": (50, 190, 70), "blue": (60, 100, 240), "yellow": (240, 220, 50)}
_OUTLINES = {
    "circle": [(math.cos(i * math.pi / 12), math.sin(i * math.pi / 12)) for i in range(24)],
    "square": [(-1, -1), (1, -1), (1, 1), (-1, 1)],
    "triangle": [(0, -1), (1, 1), (-1, 1)],
}
_QUARTERS = list(itertools.product(("left", "right"), ("top", "bottom")))


def _scene(number: int) -> list[tuple[str, np.ndarray, list[str]]]:
    """Each object's colour, polygon [n, 2] and sentences. There is one in each quarter."""
    key = rng.key(0, "scene", number)
    choices: list[list[Any]] = [[*_COLOURS], [*_OUTLINES], _QUARTERS]
    colours, shapes, quarters = (
        [options[i] for i in rng.permutation(rng.fold(key, place), len(options))]
        for place, options in enumerate(choices)
    )
    objects = []
    for place, (size, *shifts) in enumerate(rng.uniform(rng.fold(key, "layout"), (4, 3)).tolist()):
        colour, shape, quarter = colours[place == 2], shapes[place == 3], quarters[place]
        radius, far = SIDE * (0.13 + 0.08 * size), np.array([quarter[0] == "right", quarter[1] == "bottom"])
        centre = SIDE / 2 * far + radius + (SIDE / 2 - 2 * radius) * np.array(shifts)
        if place < 2:
            sides = [word for word, twin in zip(quarter, quarters[1 - place], strict=True) if word != twin]
            sentences = [f"{side} {colour} {shape}" for side in sides] + [
                f"the {colour} {shape} at the {sides[-1]}"
            ]
        else:
            sentences = [f"{colour} {shape}", f"the {shape} that is {colour}"]
        objects.append((colour, (centre + radius * np.array(_OUTLINES[shape])).round(2), sentences))
    return objects


def _write(root: Path, scenes: int) -> None:
    from PIL import Image, ImageDraw

    (root / "images").mkdir()
    (folder := root / "synthetic").mkdir()
    held = min(200, max(2, scenes // 4))
    refs: list[dict[str, Any]] = []
    instances: dict[str, list[dict[str, Any]]] = {"images": [], "annotations": []}
    for number, split in enumerate(["val"] * held + ["test"] * held + ["train"] * scenes):
        canvas = ImageDraw.Draw(image := Image.new("RGB", (SIDE, SIDE), (30, 30, 30)))
        for colour, polygon, sentences in _scene(number):
            canvas.polygon((polygon - 0.5).ravel().tolist(), _COLOURS[colour])
            box, outline = [*polygon.min(0), *np.ptp(polygon, axis=0)], polygon.ravel().tolist()
            instances["annotations"].append(
                {"id": len(refs), "image_id": number, "bbox": box, "segmentation": [outline]}
            )
            refs.append(
                {
                    "ann_id": len(refs),
                    "image_id": number,
                    "split": split,
                    "sentences": [{"sent": x} for x in sentences],
                }
            )
        image.save(root / f"images/{number}.png")
        instances["images"].append(
            {"id": number, "file_name": f"{number}.png", "height": SIDE, "width": SIDE}
        )
    (folder / "instances.json").write_text(json.dumps(instances))
    (folder / "refs(synthetic).p").write_bytes(pickle.dumps(refs))


def folder(config: ConfigDict) -> Path:
    """A data root with `data.synthetic_scenes` training scenes, and others for validation and test."""
    scenes = config.data.synthetic_scenes
    return cached_folder(
        config.data.cache_dir, f"synthetic-scenes-v1-{scenes}", lambda root: _write(root, scenes)
    )
