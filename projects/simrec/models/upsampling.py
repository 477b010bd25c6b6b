"""Bilinear upsampling whose backward pass can be deterministic on a GPU."""

import torch
from torch import Tensor, nn

from core.losses import full_precision
from core.nn import no_autocast


def upsample(maps: Tensor, factor: int) -> Tensor:
    """[B, C, factor · H, factor · W] from `maps` [B, C, H, W], with the corners aligned.

    torch's own backward pass adds in any order, and its deterministic one sorts an index for every pixel.
    Interpolation is a product with a fixed matrix along each axis, which needs neither.
    """
    if not torch.are_deterministic_algorithms_enabled():
        return nn.functional.interpolate(maps, scale_factor=factor, mode="bilinear", align_corners=True)
    with no_autocast(maps):
        values = full_precision(maps)
        down, across = (_weights(side, factor, values) for side in maps.shape[2:])
        return (down.T @ values @ across).to(maps.dtype)


def _weights(side: int, factor: int, like: Tensor) -> Tensor:
    """[side, factor · side]: how much each input adds to each output."""
    places = torch.linspace(0, side - 1, factor * side, dtype=like.dtype, device=like.device)
    return (1 - (places - torch.arange(side, device=like.device)[:, None]).abs()).clamp(min=0)


class Doubling(nn.Module):
    """`upsample` by 2."""

    def forward(self, maps: Tensor) -> Tensor:
        return upsample(maps, 2)
