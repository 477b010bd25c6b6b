"""Draws predictions on images."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

_PREDICTED, _TRUE, _SIDE, _CAPTION = (255, 0, 255), (255, 255, 255), 320, 20


def draw(
    image: Tensor, sentence: str, box: Sequence[float], mask: Tensor | None, truth: Sequence[float] = ()
) -> np.ndarray:
    """[H', W', 3]: an image [3, H, W] above its sentence, with the predicted corners and mask in magenta.

    Any true corners are white. A small image is enlarged.
    """
    from PIL import Image, ImageDraw

    pixels = image.permute(1, 2, 0).numpy().copy()
    if mask is not None:
        pixels[mask.numpy()] = (pixels[mask.numpy()] + np.array(_PREDICTED)) // 2
    zoom = max(1, _SIDE / max(pixels.shape))
    width, height = round(zoom * pixels.shape[1]), round(zoom * pixels.shape[0])
    canvas = Image.new("RGB", (width, height + _CAPTION))
    canvas.paste(Image.fromarray(pixels).resize((width, height)))
    pen = ImageDraw.Draw(canvas)
    for corners, colour in ((truth, _TRUE), (box, _PREDICTED)):
        if len(corners) and np.isfinite(corners).all():
            pen.rectangle(
                np.clip(zoom * np.array(corners), 0, [width - 1, height - 1] * 2).tolist(),
                outline=colour,
                width=2,
            )
    pen.text((4, height + 3), " ".join(sentence.split()), font_size=13)
    return np.asarray(canvas)


def sheet(pictures: Sequence[np.ndarray], columns: int = 4) -> np.ndarray:
    """Pictures of any sizes in a grid."""
    height, width = np.max([picture.shape[:2] for picture in pictures], 0) + 4
    grid = np.zeros((height * -(-len(pictures) // columns), width * min(columns, len(pictures)), 3), np.uint8)
    for place, picture in enumerate(pictures):
        top, left = height * (place // columns), width * (place % columns)
        grid[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return grid
