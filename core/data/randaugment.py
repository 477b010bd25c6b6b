"""RandAugment (Cubuk et al., 2020) on whole batches, with torchvision's operations and ranges.

Every example draws its own operations. All of them are computed for the batch with a strength of zero where
they were not drawn, so nothing waits for the device.
"""

import math

import torch
from torch import Tensor

from core import rng
from core.data.augment import centred_coordinates, luma, where_rows

_GEOMETRIC = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
_ENHANCING = ("brightness", "color", "contrast", "sharpness")
OPERATIONS = ("identity", *_GEOMETRIC, *_ENHANCING, "posterize", "solarize", "autocontrast", "equalize")
_MAX_MAGNITUDE = 30
# What the operations do at that magnitude.
_MAX_SHEAR = 0.3
_MAX_TRANSLATION = 150 / 331  # As a fraction of the side.
_MAX_ROTATION = math.radians(30)
_MAX_ENHANCEMENT = 0.9
_MAX_DROPPED_BITS = 4


def rand_augment(images: Tensor, keys: Tensor, operations: int = 2, magnitude: float = 9) -> Tensor:
    """Applies random `OPERATIONS` to each image, and returns float32 [B, C, H, W] in 0 … 255.

    Args:
        images: [B, C, H, W], grey or RGB, with whole values in 0 … 255.
        keys: [B], the examples' RNG keys.
        operations: How many to apply in turn: the paper's N.
        magnitude: Their strength, in 0 … 30: the paper's M.
    """
    keys = rng.fold(keys, "randaugment")
    chosen = rng.randint(rng.fold(keys, "operation"), len(OPERATIONS), (operations,))
    is_positive = rng.bernoulli(rng.fold(keys, "sign"), 0.5, (operations,))
    signs = torch.where(is_positive, 1.0, -1.0)
    images = images.float()
    for operation, sign in zip(chosen.unbind(1), signs.unbind(1), strict=True):
        images = apply_operations(images, operation, sign, magnitude / _MAX_MAGNITUDE)
    return images


def apply_operations(images: Tensor, operation: Tensor, sign: Tensor, strength: float) -> Tensor:
    """Applies one operation to each image.

    Args:
        images: [B, C, H, W], floating point, with whole values in 0 … 255.
        operation: [B], indices into `OPERATIONS`.
        sign: [B], +1 or −1: the direction of a geometric or enhancing operation.
        strength: The magnitude, scaled to 0 … 1.
    """
    is_drawn = {name: operation == number for number, name in enumerate(OPERATIONS)}
    amounts = {name: torch.where(mask, sign * strength, 0) for name, mask in is_drawn.items()}
    images = _affine(images, amounts)
    images = _enhanced(images, amounts)
    step = 2 ** round(_MAX_DROPPED_BITS * strength)  # Posterising zeroes each value's lowest bits.
    images = where_rows(is_drawn["posterize"], (images / step).floor() * step, images)
    is_bright = images >= 255 * (1 - strength)  # Solarising inverts those.
    images = where_rows(is_drawn["solarize"], torch.where(is_bright, 255 - images, images), images)
    images = where_rows(is_drawn["autocontrast"], _autocontrasted(images), images)
    return where_rows(is_drawn["equalize"], _equalized(images), images)


def _affine(images: Tensor, amounts: dict[str, Tensor]) -> Tensor:
    """Shears, translates and rotates about the centre, to the nearest pixel and with black outside."""
    height, width = images.shape[2:]
    amounts = {name: amounts[name][:, None, None] for name in _GEOMETRIC}
    shear_x = _MAX_SHEAR * amounts["shear_x"]
    shear_y = _MAX_SHEAR * amounts["shear_y"]
    right = (_MAX_TRANSLATION * width * amounts["translate_x"]).trunc()
    down = (_MAX_TRANSLATION * height * amounts["translate_y"]).trunc()
    angle = amounts["rotate"] * _MAX_ROTATION
    y, x = centred_coordinates(images)
    source_x = angle.cos() * x + (shear_x - angle.sin()) * y - right
    source_y = angle.cos() * y + (shear_y + angle.sin()) * x - down
    grid = torch.stack([2 * source_x / width, 2 * source_y / height], -1)
    return torch.nn.functional.grid_sample(images, grid, mode="nearest", align_corners=False)


def _enhanced(images: Tensor, amounts: dict[str, Tensor]) -> Tensor:
    """Moves each image away from black, its own greys, its mean grey or a blurred copy, as Pillow does."""
    grey = luma(images) if images.shape[1] == 3 else images
    references: dict[str, Tensor | float] = {
        "brightness": 0.0,
        "color": grey,
        "contrast": grey.mean((2, 3), keepdim=True),
        "sharpness": _blurred(images),
    }
    changes = (amounts[name].view(-1, 1, 1, 1) * (images - references[name]) for name in _ENHANCING)
    return (images + _MAX_ENHANCEMENT * sum(changes)).round().clamp(0, 255)


def _blurred(images: Tensor) -> Tensor:
    """With the weights 5 for a pixel and 1 for its eight neighbours. The border stays."""
    if min(images.shape[2:]) < 3:
        return images
    inner = images[:, :, 1:-1, 1:-1]
    blurred = (9 * torch.nn.functional.avg_pool2d(images, 3, stride=1) + 4 * inner) / 13
    return images + torch.nn.functional.pad(blurred - inner, (1, 1, 1, 1))


def _autocontrasted(images: Tensor) -> Tensor:
    """Stretches each channel's range to 0 … 255."""
    low = images.amin((2, 3), keepdim=True)
    high = images.amax((2, 3), keepdim=True)
    stretched = (images - low) * 255 / (high - low).clamp(min=1)
    return torch.where(high > low, stretched.floor(), images)


def _equalized(images: Tensor) -> Tensor:
    """Flattens each channel's histogram, by Pillow's rule."""
    values = images.long().flatten(2)
    histogram = values.new_zeros((*values.shape[:2], 256)).scatter_add(2, values, torch.ones_like(values))
    brightest_count = histogram.gather(2, values.amax(2, keepdim=True))
    pixels_per_level = (values.shape[2] - brightest_count) // 255
    darker_counts = histogram.cumsum(2) - histogram
    levels = (darker_counts + pixels_per_level // 2) // pixels_per_level.clamp(min=1)
    equalized = torch.where(pixels_per_level > 0, levels.clamp(max=255).gather(2, values), values)
    return equalized.view_as(images).to(images.dtype)
