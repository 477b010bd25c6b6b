"""Draws boxes, masks and sentences on images. A picture is a uint8 array [H, W, 3]."""

import math
from collections.abc import Sequence

import numpy as np
from einops import rearrange
from torch import Tensor

from core.data import Batch
from core.reporting import Tile
from projects.simrec.data.text import Tokenizer
from projects.simrec.model.boxes import corners

_MAGENTA = (255, 0, 255)
_WHITE = (255, 255, 255)
_SHEET_COLUMNS = 4
# In pixels:
_SMALLEST_SIDE = 320
_LINE_WIDTH = 2
_CAPTION_HEIGHT = 20
_GAP = 4


def draw(
    image: Tensor, box: Sequence[float], mask: Tensor | None, truth: Sequence[float] = (), side: int = 0
) -> np.ndarray:
    """A picture of an image with a prediction on it.

    Args:
        image: uint8 [3, H, W].
        box: Corners to draw in magenta, or empty.
        mask: Booleans [H, W] to tint magenta.
        truth: Corners to draw in white, or empty.
        side: The picture's longer side. By default the image's own, but at least 320.
    """
    from PIL import Image, ImageDraw

    pixels = image.permute(1, 2, 0).numpy().copy()
    if mask is not None:
        inside = mask.numpy()
        pixels[inside] = (pixels[inside] + np.array(_MAGENTA)) // 2

    own_side = max(pixels.shape[:2])
    zoom = (side or max(_SMALLEST_SIDE, own_side)) / own_side
    width = max(1, round(zoom * pixels.shape[1]))
    height = max(1, round(zoom * pixels.shape[0]))
    canvas = Image.fromarray(pixels).resize((width, height))

    pen = ImageDraw.Draw(canvas)
    for rectangle, colour in ((truth, _WHITE), (box, _MAGENTA)):
        if len(rectangle) and np.isfinite(rectangle).all():
            visible = np.clip(zoom * np.array(rectangle), 0, [width - 1, height - 1] * 2)
            pen.rectangle(visible.tolist(), outline=colour, width=_LINE_WIDTH)
    return np.asarray(canvas)


def captioned(pixels: np.ndarray, sentence: str) -> np.ndarray:
    """The picture, with the sentence written under it."""
    from PIL import Image, ImageDraw

    canvas = Image.fromarray(np.pad(pixels, ((0, _CAPTION_HEIGHT), (0, 0), (0, 0))))
    one_line = " ".join(sentence.split())
    ImageDraw.Draw(canvas).text((4, len(pixels) + 3), one_line, font_size=13)
    return np.asarray(canvas)


def sheet(tiles: Sequence[Tile]) -> np.ndarray:
    """One picture that holds tiles of any sizes in a grid, each with its caption."""
    pictures = [captioned(tile.pixels, tile.caption) for tile in tiles]
    height, width = (_GAP + max(picture.shape[axis] for picture in pictures) for axis in (0, 1))
    columns = min(_SHEET_COLUMNS, len(pictures))
    cells = np.zeros((math.ceil(len(pictures) / columns) * columns, height, width, 3), np.uint8)
    for cell, picture in zip(cells, pictures, strict=False):
        cell[: picture.shape[0], : picture.shape[1]] = picture
    return rearrange(cells, "(row column) y x c -> (row y) (column x) c", column=columns)


def show_examples(batch: Batch, tokenizer: Tokenizer) -> list[Tile]:
    """Each example of a training batch, augmented or not, with its true box and mask and its sentence."""
    images = batch["image"]
    if images.is_floating_point():
        images = (255 * images).round().byte()
    side = images.shape[-1]
    tiles = []
    for row, image in enumerate(images):
        mask = batch["mask"][row] > 0.5 if "mask" in batch else None
        truth = corners(batch["box"][row] * side).tolist()
        sentence = tokenizer.decode(batch["tokens"][row].tolist())
        tiles.append(Tile(draw(image, (), mask, truth), sentence))
    return tiles
