"""Augmentation of whole batches of images [B, C, H, W], each from its own key [B]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from core import rng

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "AreaCrops",
    "color_jitter",
    "erase",
    "flip",
    "normalize",
    "pad_and_crop",
    "shifted_crop",
    "to_pixels",
    "warp",
    "where_rows",
]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def where_rows(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a`'s examples where `condition` [B] holds, else `b`'s."""
    return torch.where(condition.view(-1, *[1] * (a.ndim - 1)), a, b)


def normalize(
    images: Tensor, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
) -> Tensor:
    """(pixel / 255 − mean) / std for each channel, as float32."""
    table = [[1 / (255 * s) for s in std], [-m / s for m, s in zip(mean, std, strict=True)]]
    scale, shift = torch.tensor(table).to(images.device, non_blocking=True)[:, :, None, None]
    return images * scale + shift


def to_pixels(
    images: Tensor, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
) -> Tensor:
    """uint8 images from normalised ones, to look at."""
    scale, shift = torch.tensor([std, mean], device=images.device)[:, :, None, None]
    return (255 * (images * scale + shift)).round().clamp(0, 255).byte()


def flip(images: Tensor, keys: Tensor, probability: float = 0.5) -> Tensor:
    """Mirrors some images left to right."""
    return where_rows(rng.bernoulli(rng.fold(keys, "flip"), probability), images.flip(-1), images)


def pad_and_crop(images: Tensor, keys: Tensor, padded: int, size: int) -> Tensor:
    """Pads each side that is below `padded` up to it, and cuts a uniformly placed `size` × `size` window.

    The padding is black and centred, with an odd pixel at the end.
    """
    return shifted_crop(images, rng.Draws(keys, ("top", "left")), padded, size)


def shifted_crop(images: Tensor, draws: rng.Draws, padded: int, size: int) -> Tensor:
    """`pad_and_crop`, from draws that include "top" and "left"."""
    batch, channels, height, width = images.shape
    rows, columns = max(0, padded - height), max(0, padded - width)
    images = torch.nn.functional.pad(
        images, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
    )
    window, stride = torch.arange(size, device=images.device), width + columns
    top, left = draws.randint("top", height + rows - size + 1), draws.randint("left", stride - size + 1)
    corners, offsets = left.add(top, alpha=stride), window.add(window[:, None], alpha=stride)
    pixels = (corners[:, None, None] + offsets.flatten()).expand(-1, channels, -1)
    return images.flatten(2).gather(2, pixels).view(batch, channels, size, size)


def warp(images: Tensor, keys: Tensor, strength: float) -> Tensor:
    """Shifts, zooms and turns floating-point images, repeating their edges.

    With strength s, the shift is up to s of each side, the zoom within 1 ± s, and the turn up to s radians.
    """
    dx, dy, zoom, turn = rng.uniform(rng.fold(keys, "warp"), (4, 1, 1), -strength, strength).unbind(1)
    height, width = images.shape[2:]
    # In pixels from the centre, so that a turn does not shear an image that is not square.
    y, x = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in (height, width))
    cos, sin = (1 + zoom) * turn.cos(), (1 + zoom) * turn.sin()
    across, down = (cos * x - sin * y[:, None]) / width + dx, (sin * x + cos * y[:, None]) / height + dy
    grid = 2 * torch.stack([across, down], -1).to(images.dtype)
    return torch.nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def color_jitter(images: Tensor, keys: Tensor, strength: float) -> Tensor:
    """Scales the brightness, contrast and saturation of RGB values in 0 … 255, in a random order.

    Each factor f is U(1 − strength, 1 + strength), and gives f · x + (1 − f) · reference, clipped. The
    reference is black, the image's mean grey, or each pixel's grey.
    """
    keys = rng.fold(keys, "color")
    factors = rng.uniform(keys, (3, 1, 1, 1), 1 - strength, 1 + strength).unbind(1)
    kinds = rng.permutation(rng.fold(keys, "order"), 3)[..., None, None, None].unbind(1)
    for factor, kind in zip(factors, kinds, strict=True):
        red, green, blue = images.split(1, dim=1)
        grey = 0.299 * red + 0.587 * green + 0.114 * blue
        reference = (kind == 1) * grey.mean((2, 3), keepdim=True) + (kind == 2) * grey
        images = (images * factor + reference * (1 - factor)).clamp(0, 255)
    return images


class AreaCrops:
    """Inception-style crops (Szegedy et al., 2015) for a batch of images whose sizes are not yet known.

    The share of the area is U(min_area, 1) and the aspect ratio log-uniform in [3/4, 4/3]. After ten
    draws that don't fit, the crop is the largest central one with such a ratio.
    """

    def __init__(self, keys: Tensor, min_area: float = 0.08) -> None:
        areas = rng.uniform(rng.fold(keys, "area"), (10,), min_area, 1)
        ratios = (4 / 3) ** rng.uniform(rng.fold(keys, "ratio"), (10,), -1, 1).double()
        self._tries = torch.stack([areas, ratios], -1).tolist()
        self._corners = rng.uniform(rng.fold(keys, "corner"), (2,)).tolist()

    def crop(self, row: int, image: Tensor) -> Tensor:
        """The crop of the batch's image number `row`, [C, H, W]."""
        height, width = image.shape[1:]
        for area, ratio in self._tries[row]:
            h = round(math.sqrt(area * height * width / ratio))
            w = round(math.sqrt(area * height * width * ratio))
            if 0 < h <= height and 0 < w <= width:
                y, x = self._corners[row]
                top, left = int(y * (height - h + 1)), int(x * (width - w + 1))
                break
        else:
            h, w = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
            top, left = (height - h) // 2, (width - w) // 2
        return image[:, top : top + h, left : left + w]


def erase(images: Tensor, keys: Tensor, probability: float, side: float = 0.4) -> Tensor:
    """Cutout (DeVries and Taylor, 2017): zeroes a box around a uniform centre in some images.

    Args:
        side: The box's sides as a share of the image's, before clipping at the edges.
    """
    keys = rng.fold(keys, "erase")
    inside = []
    for axis, length in enumerate(images.shape[2:]):
        centre = rng.uniform(rng.fold(keys, axis), (1,), 0, length)
        inside.append((torch.arange(length, device=images.device) + 0.5 - centre).abs() < side * length / 2)
    box = inside[0][:, :, None] & inside[1][:, None, :] & rng.bernoulli(keys, probability)[:, None, None]
    return images.masked_fill(box[:, None], 0)
