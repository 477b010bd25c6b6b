"""Small building blocks."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from core import rng

__all__ = ["Block", "ConvUnit", "DropPath", "channels_last", "global_average", "no_autocast", "per_row"]


class Block(nn.Module):
    """A module whose activations `train.recompute` may discard and compute again.

    Its `forward` takes positional arguments only.
    """


def per_row(values: Tensor, x: Tensor) -> Tensor:
    """Shapes per-example `values` [B] to broadcast against `x` [B·k, ...].

    A model that folds views or bodies into the batch axis keeps each example's k rows together.
    """
    rows = values[:, None].expand(-1, x.shape[0] // values.shape[0])
    return rows.reshape(-1, *[1] * (x.ndim - 1))


def no_autocast(like: Tensor) -> contextlib.AbstractContextManager:
    """Turns mixed precision off on a tensor's device."""
    return contextlib.nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)


def channels_last(images: Tensor) -> Tensor:
    """Images [B, C, H, W] in the memory layout that convolutions are fastest in, on CPUs and GPUs.

    `Tensor.contiguous` would leave grey images as they are, and has no rule under `vmap`.
    """
    batch, channels, height, width = images.shape
    return images.permute(0, 2, 3, 1).flatten().view(batch, height, width, channels).permute(0, 3, 1, 2)


def global_average(maps: Tensor) -> Tensor:
    """The spatial mean [B, C] of feature maps [B, C, H, W].

    Taken this way round, its gradient has channels last too. `maps.mean((2, 3))` gives one with
    channels first, and sends the layers below it down slow mixed-layout paths.
    """
    return maps.permute(0, 2, 3, 1).mean((1, 2))


class ConvUnit(nn.Module):
    """A bias-free convolution that keeps the size at stride 1, batch norm, and an optional activation."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        *,
        groups: int = 1,
        dilation: int = 1,
        activation: Callable[[Tensor], Tensor] | None = torch.relu_,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            inputs, outputs, kernel, stride, dilation * (kernel - 1) // 2, dilation, groups, bias=False
        )
        self.bn = nn.BatchNorm2d(outputs)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn(self.conv(x))
        return x if self.activation is None else self.activation(x)


class DropPath(nn.Module):
    """Stochastic depth (Huang et al., 2016): zeroes rows of a branch and divides the rest by 1 − rate.

    The train step supplies each example's key. In a plain module, torch's generator does.
    """

    example_keys: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        if rate > 0:
            self.register_buffer("example_keys", torch.empty(0, dtype=torch.int64), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return x
        keys = self.example_keys
        if keys.numel() == 0:
            keys = torch.randint(2**62, x.shape[:1], device=x.device)
        kept = rng.bernoulli(keys, 1 - self.rate, (x.shape[0] // keys.shape[0],))
        return x * (per_row(kept.flatten(), x).to(x.dtype) / (1 - self.rate))
