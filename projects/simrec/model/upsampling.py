"""Bilinear upsampling whose backward pass can be deterministic on a GPU."""

import torch
from torch import Tensor, nn

from core.losses import full_precision
from core.nn import no_autocast


def upsample(maps: Tensor, factor: int) -> Tensor:
    """[B, C, factor · H, factor · W] from `maps` [B, C, H, W], with the corners aligned.

    On a GPU, the backward pass of `interpolate` adds in any order, and its deterministic version is slow. So
    where determinism is asked for, this multiplies by a fixed matrix along each axis instead.
    """
    if not torch.are_deterministic_algorithms_enabled():
        return nn.functional.interpolate(maps, scale_factor=factor, mode="bilinear", align_corners=True)
    with no_autocast(maps):
        values = full_precision(maps)
        vertical = _interpolation_matrix(maps.shape[2], factor, values)
        horizontal = _interpolation_matrix(maps.shape[3], factor, values)
        return (vertical.T @ values @ horizontal).to(maps.dtype)


def _interpolation_matrix(side: int, factor: int, like: Tensor) -> Tensor:
    """[side, factor · side]: how much each input adds to each output."""
    output_positions = torch.linspace(0, side - 1, factor * side, dtype=like.dtype, device=like.device)
    input_positions = torch.arange(side, device=like.device)
    distances = (output_positions - input_positions[:, None]).abs()
    return (1 - distances).clamp(min=0)
