"""RandAugment (Cubuk et al., 2020) on whole batches, with torchvision's operations and ranges.

Every example draws its own operations. All of them are computed for the batch with a strength of zero where
they were not drawn, so nothing waits for the device.
"""

import math

import torch
from torch import Tensor

from core import rng
from core.data.augment import where_rows

__all__ = ["OPERATIONS", "apply_operations", "rand_augment"]

OPERATIONS = (
    *("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate"),
    *("brightness", "color", "contrast", "sharpness", "posterize", "solarize", "autocontrast", "equalize"),
)
_LEVELS = 30
_SHEAR, _TRANSLATION, _ROTATION, _ENHANCEMENT = 0.3, 150 / 331, math.radians(30), 0.9


def rand_augment(images: Tensor, keys: Tensor, operations: int = 2, magnitude: float = 9) -> Tensor:
    """float32 [B, C, H, W] in 0 … 255, after so many random `OPERATIONS` at a `magnitude` of 0 … 30.

    Args:
        images: [B, C, H, W], grey or RGB, with whole values in 0 … 255.
        keys: [B], the examples' keys.
    """
    keys = rng.fold(keys, "randaugment")
    chosen = rng.randint(rng.fold(keys, "operation"), len(OPERATIONS), (operations,))
    signs = 2.0 * rng.bernoulli(rng.fold(keys, "sign"), 0.5, (operations,)) - 1
    images = images.float()
    for operation, sign in zip(chosen.unbind(1), signs.unbind(1), strict=True):
        images = apply_operations(images, operation, sign, magnitude / _LEVELS)
    return images


def apply_operations(images: Tensor, operation: Tensor, sign: Tensor, strength: float) -> Tensor:
    """Gives each float image its `operation` [B], in the direction `sign` [B], at a `strength` of 0 … 1."""
    drawn = {name: operation == number for number, name in enumerate(OPERATIONS)}
    amounts = {name: is_drawn * sign * strength for name, is_drawn in drawn.items()}
    images = _enhanced(_moved(images, amounts), amounts)
    step = 2 ** round(4 * strength)
    images = where_rows(drawn["posterize"], (images / step).floor() * step, images)
    images = where_rows(
        drawn["solarize"], torch.where(images >= 255 * (1 - strength), 255 - images, images), images
    )
    images = where_rows(drawn["autocontrast"], _stretched(images), images)
    return where_rows(drawn["equalize"], _equalized(images), images)


def _moved(images: Tensor, amounts: dict[str, Tensor]) -> Tensor:
    """Shears, shifts and turns about the centre, to the nearest pixel and with black outside."""
    height, width = images.shape[2:]
    shear_x, shear_y, right, down, turn = (amounts[name][:, None, None] for name in OPERATIONS[1:6])
    y, x = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in (height, width))
    y, turn = y[:, None], turn * _ROTATION
    source_x = turn.cos() * x + (_SHEAR * shear_x - turn.sin()) * y - (_TRANSLATION * width * right).trunc()
    source_y = turn.cos() * y + (_SHEAR * shear_y + turn.sin()) * x - (_TRANSLATION * height * down).trunc()
    grid = torch.stack([2 * source_x / width, 2 * source_y / height], -1)
    return torch.nn.functional.grid_sample(images, grid, mode="nearest", align_corners=False)


def _enhanced(images: Tensor, amounts: dict[str, Tensor]) -> Tensor:
    """Moves each image away from black, its own greys, its mean grey or a blurred copy, as Pillow does."""
    grey = images
    if images.shape[1] == 3:
        red, green, blue = images.split(1, dim=1)
        grey = 0.299 * red + 0.587 * green + 0.114 * blue
    references: dict[str, Tensor | float] = {
        "brightness": 0.0,
        "color": grey,
        "contrast": grey.mean((2, 3), keepdim=True),
        "sharpness": _blurred(images),
    }
    changes = (amounts[name].view(-1, 1, 1, 1) * (images - x) for name, x in references.items())
    return (images + _ENHANCEMENT * sum(changes)).round().clamp(0, 255)


def _blurred(images: Tensor) -> Tensor:
    """With the weights 5 for a pixel and 1 for its eight neighbours. The border stays."""
    if min(images.shape[2:]) < 3:
        return images
    inner = images[:, :, 1:-1, 1:-1]
    blurred = (9 * torch.nn.functional.avg_pool2d(images, 3, stride=1) + 4 * inner) / 13
    return images + torch.nn.functional.pad(blurred - inner, (1, 1, 1, 1))


def _stretched(images: Tensor) -> Tensor:
    """Each channel's range becomes 0 … 255."""
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high > low, ((images - low) * 255 / (high - low).clamp(min=1)).floor(), images)


def _equalized(images: Tensor) -> Tensor:
    """Flattens each channel's histogram, by Pillow's rule."""
    values = images.long().flatten(2)
    counts = values.new_zeros((*values.shape[:2], 256)).scatter_add(2, values, torch.ones_like(values))
    step = (values.shape[2] - counts.gather(2, values.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)).clamp(max=255)
    return torch.where(step > 0, table.gather(2, values), values).view_as(images).to(images.dtype)
