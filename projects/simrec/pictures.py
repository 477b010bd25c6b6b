"""Draws predictions on images."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

_PREDICTED, _TRUE, _SIDE, _CAPTION = (255, 0, 255), (255, 255, 255), 320, 20


def draw(
    image: Tensor, box: Sequence[float], mask: Tensor | None, truth: Sequence[float] = (), side: int = 0
) -> np.ndarray:
    """[H', W', 3]: an image [3, H, W] with predicted corners and mask in magenta, and true ones in white.

    Args:
        side: The result's longer side. By default the image's own, if that is not small.
    """
    from PIL import Image, ImageDraw

    pixels = image.permute(1, 2, 0).numpy().copy()
    if mask is not None:
        pixels[mask.numpy()] = (pixels[mask.numpy()] + np.array(_PREDICTED)) // 2
    zoom = (side or max(_SIDE, *pixels.shape)) / max(pixels.shape)
    width, height = round(zoom * pixels.shape[1]), round(zoom * pixels.shape[0])
    canvas = Image.fromarray(pixels).resize((max(1, width), max(1, height)))
    pen = ImageDraw.Draw(canvas)
    for corners, colour in ((truth, _TRUE), (box, _PREDICTED)):
        if len(corners) and np.isfinite(corners).all():
            pen.rectangle(
                np.clip(zoom * np.array(corners), 0, [width - 1, height - 1] * 2).tolist(),
                outline=colour,
                width=2,
            )
    return np.asarray(canvas)


def captioned(pixels: np.ndarray, sentence: str) -> np.ndarray:
    """A picture with its sentence drawn under it, for where it is shown alone."""
    from PIL import Image, ImageDraw

    canvas = Image.fromarray(np.pad(pixels, ((0, _CAPTION), (0, 0), (0, 0))))
    ImageDraw.Draw(canvas).text((4, len(pixels) + 3), " ".join(sentence.split()), font_size=13)
    return np.asarray(canvas)


def sheet(pictures: Sequence[np.ndarray], columns: int = 4) -> np.ndarray:
    """Pictures of any sizes in a grid."""
    height, width = np.max([picture.shape[:2] for picture in pictures], 0) + 4
    grid = np.zeros((height * -(-len(pictures) // columns), width * min(columns, len(pictures)), 3), np.uint8)
    for place, picture in enumerate(pictures):
        top, left = height * (place // columns), width * (place % columns)
        grid[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return grid
