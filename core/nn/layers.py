"""Small building blocks."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from core import rng, tree

_VALUES_AT_ONCE = 2**20


class Block(nn.Module):
    """A module whose activations `train.recompute` discards and computes again, without being named."""


def per_row(values: Tensor, x: Tensor) -> Tensor:
    """Shapes per-example `values` [B] to broadcast against `x` [B·k, ...].

    A model that folds views or bodies into the batch axis keeps each example's k rows together.
    """
    rows = values[:, None].expand(-1, x.shape[0] // values.shape[0])
    return rows.reshape(-1, *[1] * (x.ndim - 1))


def in_slices(function: Callable[..., Tensor], *inputs: Tensor, values_each: int) -> Tensor:
    """`function(*inputs)`, for one that treats the rows of axis 0 apart and makes `values_each` for each.

    A CPU takes a few rows at a time, so that the temporaries fit its cache and the holes in its heap.
    """
    size = max(1, _VALUES_AT_ONCE // values_each)
    if not tree.on_host(inputs[0]) or len(inputs[0]) <= size:
        return function(*inputs)
    return torch.cat([function(*rows) for rows in zip(*(x.split(size) for x in inputs), strict=True)])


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


def keep_mask(like: Tensor, rate: float) -> Tensor:
    """uint8 of `like`'s shape, from torch's generator: 0 with probability `rate`, to within 2⁻¹⁷, else 1."""
    words = torch.empty(-(-like.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    levels = words.view(torch.int16)[: like.numel()].view(like.shape)
    return (levels >= min(round(rate * 2**16), 2**16 - 1) - 2**15).view(torch.uint8)


class Dropout(nn.Dropout):
    """torch's dropout, but on a CPU three times as fast, and with a byte for each value of its mask."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and tree.on_host(x)):
            return super().forward(x)
        return (x * keep_mask(x, self.p)).mul_(1 / (1 - self.p))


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
