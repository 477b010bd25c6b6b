"""Decoding and resizing of single images, as uint8 tensors [C, H, W]."""

import contextlib
import functools
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.errors import UserError

__all__ = ["IMAGE_SUFFIXES", "decode_image", "encode_png", "image_size", "resize"]

IMAGE_SUFFIXES = frozenset(
    (".jpg", ".jpeg", ".jfif", ".png", ".ppm", ".pgm", ".pbm", ".bmp", ".tif", ".tiff", ".webp", ".gif")
)
_ORIENTATION = 0x0112


@contextlib.contextmanager
def _opened(file: Path | bytes, name: str) -> Iterator[Any]:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            yield image
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name or file!s} is not an image, or its header is damaged.") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {name or file!s}: {error}") from error


def image_size(path: Path, *, upright: bool = True) -> tuple[int, int]:
    """(height, width) as `decode_image` gives them, from the header alone."""
    with _opened(path, "") as image:
        turned = upright and image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)
        return (image.width, image.height) if turned else (image.height, image.width)


def encode_png(pixels: np.ndarray) -> bytes:
    """A PNG file of uint8 pixels [H, W] or [H, W, C]."""
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def decode_image(
    file: Path | bytes, channels: int = 3, name: str = "", *, ignore_alpha: bool = False, upright: bool = True
) -> Tensor:
    """The picture that a viewer shows, in grey (1 channel) or RGB (3).

    EXIF orientation is applied, 16-bit values are scaled, and transparency is laid over white.

    Args:
        name: What to call the file in an error, if not its path.
        ignore_alpha: Keeps the colours that are stored under transparent pixels instead.
        upright: False leaves the pixels as stored, which is what COCO's annotations refer to.
    """
    from PIL import Image, ImageOps

    with _opened(file, name) as image:
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(_to_eight_bits(image))
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if not ignore_alpha:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        pixels = np.array(image.convert("L" if channels == 1 else "RGB"))
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def _to_eight_bits(image: Any) -> np.ndarray:
    """Pillow's own conversion clips everything above 255 to white."""
    values = np.nan_to_num(np.asarray(image, np.float64))
    white = (1 if values.max() <= 1 else 255) if image.mode == "F" else 65535
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)


@functools.lru_cache(maxsize=1024)
def _area_taps(before: int, after: int) -> tuple[Tensor, Tensor]:
    """For each output pixel, the input pixels that it overlaps [after, taps] and their shares."""
    scale = before / after
    edges = torch.arange(after + 1, dtype=torch.float64) * scale
    pixels = edges[:-1, None].floor() + torch.arange(math.ceil(scale) + 1)
    overlap = torch.minimum(pixels + 1, edges[1:, None]) - torch.maximum(pixels, edges[:-1, None])
    return pixels.long().clamp(max=before - 1), (overlap.clamp(min=0) / scale).float()


def _shrink_rows(x: Tensor, rows: int) -> Tensor:
    pixels, shares = _area_taps(x.shape[-2], rows)
    result = x.new_zeros((*x.shape[:-2], rows, x.shape[-1]))
    for tap, share in zip(pixels.to(x.device).T, shares.to(x.device).T, strict=True):
        result.addcmul_(x.index_select(-2, tap), share[:, None])
    return result


def resize(images: Tensor, height: int, width: int) -> Tensor:
    """Resizes uint8 images [..., C, H, W] as OpenCV does.

    If both sides shrink, an output pixel is the mean over its area. Otherwise the filter is bilinear,
    with half-pixel centres and no antialiasing.
    """
    *lead, before_height, before_width = images.shape
    if (before_height, before_width) == (height, width):
        return images
    x = images.contiguous().float()
    if height < before_height and width < before_width:
        x = _shrink_rows(_shrink_rows(x, height).mT.contiguous(), width).mT
    else:
        x = torch.nn.functional.interpolate(x.reshape(-1, *x.shape[-3:]), (height, width), mode="bilinear")
    return x.round().to(torch.uint8).reshape(*lead, height, width)
