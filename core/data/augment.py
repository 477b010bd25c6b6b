"""Augmentation of whole batches of images.

`images` are [B, C, H, W], and `keys` [B] are the examples' RNG keys (`core.rng`). An image's result depends
only on its own key, and has the image's shape unless a function says otherwise.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from core import rng

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_CROP_TRIES = 10
_BRIGHTNESS, _CONTRAST, _SATURATION = range(3)


def where_rows(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The examples of `a` [B, ...] where `condition` [B] holds, and those of `b` elsewhere."""
    return torch.where(broadcast_rows(condition, a), a, b)


def broadcast_rows(values: Tensor, like: Tensor) -> Tensor:
    """Views `values` [B] as [B, 1, ..., 1], with as many axes as `like`."""
    ones = (1,) * (like.ndim - 1)
    return values.view(-1, *ones)


def luma(images: Tensor) -> Tensor:
    """The grey levels [B, 1, H, W] of RGB images, with the weights of ITU-R BT.601."""
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def centred_coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    """The pixels' y [H, 1] and x [W], measured from the image's centre."""
    height, width = images.shape[2:]
    y = torch.arange(height, device=images.device) - (height - 1) / 2
    x = torch.arange(width, device=images.device) - (width - 1) / 2
    return y[:, None], x


def normalize(
    images: Tensor, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
) -> Tensor:
    """(pixel / 255 − mean) / std for each channel, as float32."""
    scales = [1 / (255 * s) for s in std]
    shifts = [-m / s for m, s in zip(mean, std, strict=True)]
    both = torch.tensor([scales, shifts]).to(images.device, non_blocking=True)  # In one copy.
    scale, shift = both[:, :, None, None]
    return images * scale + shift


def to_pixels(
    images: Tensor, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
) -> Tensor:
    """The inverse of `normalize`: uint8 images to look at."""
    scale, shift = torch.tensor([std, mean], device=images.device)[:, :, None, None]
    return (255 * (images * scale + shift)).round().clamp(0, 255).byte()


def flip(images: Tensor, keys: Tensor, probability: float = 0.5) -> Tensor:
    """Mirrors each image left to right with this probability."""
    is_flipped = rng.bernoulli(rng.fold(keys, "flip"), probability)
    return where_rows(is_flipped, images.flip(-1), images)


def pad_and_crop(images: Tensor, keys: Tensor, padded: int, size: int) -> Tensor:
    """Uniformly placed crops [B, C, size, size], after padding each side that is below `padded` up to it.

    The padding is black and centred, with an odd pixel at the end.
    """
    return shifted_crop(images, rng.Draws(keys, ("top", "left")), padded, size)


def shifted_crop(images: Tensor, draws: rng.Draws, padded: int, size: int) -> Tensor:
    """`pad_and_crop`, from draws that include "top" and "left"."""
    batch, channels, height, width = images.shape
    extra_rows = max(0, padded - height)
    extra_columns = max(0, padded - width)
    above = extra_rows // 2
    before = extra_columns // 2
    images = torch.nn.functional.pad(images, (before, extra_columns - before, above, extra_rows - above))
    padded_height, padded_width = images.shape[2:]
    top = draws.randint("top", padded_height - size + 1)
    left = draws.randint("left", padded_width - size + 1)
    # Indices into the flattened image: each crop's first pixel, and the window's pixels relative to it.
    corners = left.add(top, alpha=padded_width)
    window = torch.arange(size, device=images.device)
    offsets = window.add(window[:, None], alpha=padded_width)
    pixels = (corners[:, None, None] + offsets.flatten()).expand(-1, channels, -1)
    return images.flatten(2).gather(2, pixels).view(batch, channels, size, size)


def warp(images: Tensor, keys: Tensor, strength: float) -> Tensor:
    """Translates, zooms and rotates floating-point images at random, repeating their edges.

    With strength s, the shift is up to s of each side, the zoom within 1 ± s, and the angle up to s radians.
    """
    dx, dy, zoom, angle = rng.uniform(rng.fold(keys, "warp"), (4, 1, 1), -strength, strength).unbind(1)
    height, width = images.shape[2:]
    # In pixels, so that a rotation does not shear an image that is not square.
    y, x = centred_coordinates(images)
    cos = (1 + zoom) * angle.cos()
    sin = (1 + zoom) * angle.sin()
    source_x = (cos * x - sin * y) / width + dx
    source_y = (sin * x + cos * y) / height + dy
    grid = 2 * torch.stack([source_x, source_y], -1).to(images.dtype)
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
        grey = luma(images)
        reference = torch.where(kind == _CONTRAST, grey.mean((2, 3), keepdim=True), 0)
        reference = torch.where(kind == _SATURATION, grey, reference)
        images = (images * factor + reference * (1 - factor)).clamp(0, 255)
    return images


class Box(NamedTuple):
    """A part of an image, in pixels."""

    top: int
    left: int
    height: int
    width: int

    @staticmethod
    def central(whole_height: int, whole_width: int, height: int, width: int) -> "Box":
        return Box((whole_height - height) // 2, (whole_width - width) // 2, height, width)

    def of(self, image: Tensor) -> Tensor:
        """That part of `image` [C, H, W]."""
        return image[:, self.top : self.top + self.height, self.left : self.left + self.width]


class AreaCrops:
    """Inception-style crops (Szegedy et al., 2015) for a batch of images whose sizes are not yet known.

    The fraction of the area is U(min_area, 1) and the aspect ratio log-uniform in [3/4, 4/3]. After ten
    draws that don't fit, the crop is the largest central one with such a ratio.
    """

    def __init__(self, keys: Tensor, min_area: float = 0.08) -> None:
        areas = rng.uniform(rng.fold(keys, "area"), (_CROP_TRIES,), min_area, 1)
        ratios = (4 / 3) ** rng.uniform(rng.fold(keys, "ratio"), (_CROP_TRIES,), -1, 1).double()
        self._tries = torch.stack([areas, ratios], -1).tolist()
        self._corners = rng.uniform(rng.fold(keys, "corner"), (2,)).tolist()

    def box(self, row: int, height: int, width: int) -> Box:
        """The crop of an image of this size, which is example number `row` of the batch."""
        for area, ratio in self._tries[row]:
            crop_height = round(math.sqrt(area * height * width / ratio))
            crop_width = round(math.sqrt(area * height * width * ratio))
            if 0 < crop_height <= height and 0 < crop_width <= width:
                y, x = self._corners[row]
                top = int(y * (height - crop_height + 1))
                left = int(x * (width - crop_width + 1))
                return Box(top, left, crop_height, crop_width)
        crop_height, crop_width = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
        return Box.central(height, width, crop_height, crop_width)


def erase(images: Tensor, keys: Tensor, probability: float, side: float = 0.4) -> Tensor:
    """Cutout (DeVries and Taylor, 2017): with this probability, zeroes a box around a uniform centre.

    `side` is the box's size as a fraction of each side of the image, before it is clipped at the edges.
    """
    keys = rng.fold(keys, "erase")
    masks = []
    for axis, length in enumerate(images.shape[2:]):
        centre = rng.uniform(rng.fold(keys, axis), (1,), 0, length)
        distance = (torch.arange(length, device=images.device) + 0.5 - centre).abs()
        masks.append(distance < side * length / 2)
    in_rows, in_columns = masks
    is_erased = rng.bernoulli(keys, probability)
    box = in_rows[:, :, None] & in_columns[:, None, :] & is_erased[:, None, None]
    return images.masked_fill(box[:, None], 0)
