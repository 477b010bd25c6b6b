"""Resizing of images with OpenCV's filters, which the original implementations use."""

import functools
import math

import torch
from torch import Tensor


def resize(images: Tensor, height: int, width: int) -> Tensor:
    """Resizes images [..., C, H, W] to [..., C, height, width]: integers to uint8, and floats to float32.

    If both sides shrink, an output pixel is the mean over its area (OpenCV's INTER_AREA). Otherwise the
    filter is bilinear, with half-pixel centres and no antialiasing (INTER_LINEAR).
    """
    *leading, old_height, old_width = images.shape
    if (old_height, old_width) == (height, width):
        return images
    x = images.contiguous().float()
    if height < old_height and width < old_width:
        x = _shrink_rows(x, height)
        x = _shrink_rows(x.mT.contiguous(), width).mT
    else:
        batch = x.reshape(-1, *x.shape[-3:])
        x = torch.nn.functional.interpolate(batch, (height, width), mode="bilinear")
    x = x if images.is_floating_point() else x.round().to(torch.uint8)
    return x.reshape(*leading, height, width)


def _shrink_rows(x: Tensor, rows: int) -> Tensor:
    """[..., H, W] → [..., rows, W], by area averaging."""
    indices, weights = _area_filter(x.shape[-2], rows)
    result = x.new_zeros((*x.shape[:-2], rows, x.shape[-1]))
    for index, weight in zip(indices.to(x.device).T, weights.to(x.device).T, strict=True):
        result.addcmul_(x.index_select(-2, index), weight[:, None])
    return result


@functools.lru_cache(maxsize=1024)
def _area_filter(old_size: int, new_size: int) -> tuple[Tensor, Tensor]:
    """For each output pixel, the indices of the input pixels under it and their weights: [new_size, taps]."""
    scale = old_size / new_size
    edges = torch.arange(new_size + 1, dtype=torch.float64) * scale
    starts = edges[:-1, None]
    ends = edges[1:, None]
    pixels = starts.floor() + torch.arange(math.ceil(scale) + 1)
    overlap = torch.minimum(pixels + 1, ends) - torch.maximum(pixels, starts)
    weights = overlap.clamp(min=0) / scale
    return pixels.long().clamp(max=old_size - 1), weights.float()
