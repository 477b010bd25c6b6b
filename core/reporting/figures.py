"""Confusion matrices and galleries of pictures, for reports."""

import base64
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from core.data.images import encode_png, resize
from core.reporting.charts import PALETTE
from core.reporting.markup import Html, render, titled

_TILE_HEIGHT = 128
_LABEL_COLOURS = np.array([list(bytes.fromhex(colour[1:])) for colour in PALETTE[:7]], np.uint8)
_VIEW_FROM_A_CORNER = np.array([(0.8, -0.24, 0.55), (0, 0.92, 0.4), (-0.6, -0.32, 0.73)])
_FARTHEST_GREY = 190
_MAX_OPACITY = 0.6


class Tile(NamedTuple):
    """A picture, uint8 [H, W] or [H, W, 3], and the text under it."""

    pixels: np.ndarray
    caption: str = ""


def matrix(title: str, counts: np.ndarray, names: Sequence[str]) -> Html:
    """Counts [C, C] as a table with C names. The larger a cell's fraction of its row, the darker it is."""
    fractions = counts / np.maximum(1, counts.sum(1, keepdims=True))
    shading = (_MAX_OPACITY * np.sqrt(fractions)).tolist()
    are_long = max(map(len, names)) > 3
    cells = render("matrix", names=names, counts=counts.tolist(), shading=shading, has_long_names=are_long)
    return titled(title, cells)


def gallery(title: str, tiles: Iterable[Tile]) -> Html:
    """Pictures with their captions."""
    pictures = [(base64.b64encode(encode_png(tile.pixels)).decode(), tile.caption) for tile in tiles]
    return titled(title, render("gallery", pictures=pictures))


def thumbnail(image: Tensor) -> np.ndarray:
    """A tile's pixels from a uint8 image [C, H, W], at most 128 high."""
    _, height, width = image.shape
    scale = min(1, _TILE_HEIGHT / height)
    small = resize(image.cpu(), round(scale * height), max(1, round(scale * width)))
    return small.permute(1, 2, 0).squeeze(2).numpy()


def dots(points: Tensor, side: int = 128, labels: Tensor | None = None) -> np.ndarray:
    """A tile's pixels, `side` high and wide, from a cloud [N, 3] with y up, seen from above one corner.

    Nearer points are darker. Given `labels` [N], the picture is RGB, with a colour for each label.
    """
    rotated = points.cpu().double().numpy() @ _VIEW_FROM_A_CORNER
    centred = rotated - (rotated.max(0) + rotated.min(0)) / 2
    radius = max(np.abs(centred).max(), 1e-12)
    x, y, nearness = (centred / radius + 1).T / 2  # Each from 0 to 1.
    if labels is None:
        colours = (_FARTHEST_GREY * (1 - nearness)).astype(np.uint8)
        dot_size = 2
    else:
        colours = _LABEL_COLOURS[labels.cpu().numpy() % len(_LABEL_COLOURS)]
        dot_size = max(3, side // 96)
    pixels = np.full((side, side, *colours.shape[1:]), 255, np.uint8)
    tops = ((1 - y) * (side - dot_size)).astype(int)
    lefts = (x * (side - dot_size)).astype(int)
    for point in nearness.argsort():  # Nearer points cover farther ones.
        pixels[tops[point] : tops[point] + dot_size, lefts[point] : lefts[point] + dot_size] = colours[point]
    return pixels
