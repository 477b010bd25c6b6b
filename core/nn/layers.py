"""Small building blocks."""

import contextlib
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from core import rng, tree

_VALUES_AT_ONCE = 2**20


class Block(nn.Module):
    """A base class that marks a unit of activation checkpointing, for `train.recompute`."""


def per_row(values: Tensor, x: Tensor) -> Tensor:
    """Repeats per-example `values` [B] as [B·k, 1, ...], to broadcast against `x` [B·k, ...].

    A model that folds k views or bodies into the batch axis must keep each example's k rows together.
    """
    rows = values[:, None].expand(-1, x.shape[0] // values.shape[0])
    trailing_axes = [1] * (x.ndim - 1)
    return rows.reshape([-1, *trailing_axes])


def in_slices(function: Callable[..., Tensor], *inputs: Tensor, values_each: int) -> Tensor:
    """`function(*inputs)`, computed on a CPU in chunks of the batch, so that its temporaries fit the cache.

    On another device, or under `torch.compile` or `vmap`, it is one call.

    Args:
        function: Tensors [B, ...] → a tensor [B, ...], in which each row depends on that row's inputs alone.
        values_each: The number of elements in the function's largest temporary, for one row.
    """
    size = max(1, _VALUES_AT_ONCE // values_each)
    if not (inputs[0].is_cpu and tree.has_values()) or len(inputs[0]) <= size:
        return function(*inputs)
    split_inputs = [x.split(size) for x in inputs]
    return torch.cat([function(*chunk) for chunk in zip(*split_inputs, strict=True)])


def no_autocast(like: Tensor) -> contextlib.AbstractContextManager:
    """A context that turns mixed precision off on a tensor's device."""
    return contextlib.nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)


def full_precision(x: Tensor) -> Tensor:
    """Half-precision values as float32. float64 stays as it is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def channels_last(images: Tensor) -> Tensor:
    """Images [B, C, H, W] in the memory layout that convolutions are fastest in, on CPUs and GPUs.

    `Tensor.contiguous` would leave grey images as they are, and has no rule under `vmap`.
    """
    batch, channels, height, width = images.shape
    pixels = images.permute(0, 2, 3, 1).flatten()  # This is the copy.
    return pixels.view(batch, height, width, channels).permute(0, 3, 1, 2)


def global_average(maps: Tensor) -> Tensor:
    """Global average pooling: the spatial mean [B, C] of feature maps [B, C, H, W].

    Taken this way round, its gradient has channels last too. `maps.mean((2, 3))` gives one with
    channels first, and sends the layers below it down slow mixed-layout paths.
    """
    return maps.permute(0, 2, 3, 1).mean((1, 2))


class ConvUnit(nn.Module):
    """Convolution without bias, batch norm and an activation: [B, inputs, H, W] → [B, outputs, H', W'].

    An odd `kernel` is padded so that H' = ⌈H / stride⌉. The activation may be None.
    """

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
        padding = dilation * (kernel - 1) // 2
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias=False)
        self.bn = nn.BatchNorm2d(outputs)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn(self.conv(x))
        return x if self.activation is None else self.activation(x)


def keep_mask(like: Tensor, rate: float) -> Tensor:
    """A uint8 dropout mask of `like`'s shape on the CPU: 0 with probability `rate`, to within 2⁻¹⁷, else 1.

    Torch's generator is the slow part of dropout, so each of its 64-bit draws serves four elements.
    """
    count = like.numel()
    words = torch.empty(math.ceil(count / 4), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[:count].view(like.shape)  # Uniform on −2¹⁵ … 2¹⁵ − 1.
    dropped_levels = min(round(rate * 2**16), 2**16 - 1)
    return (draws >= dropped_levels - 2**15).view(torch.uint8)


class Dropout(nn.Dropout):
    """`nn.Dropout`, but faster on a CPU, where it draws 16 bits and stores one byte for each element."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and x.is_cpu and tree.has_values()):
            return super().forward(x)
        return (x * keep_mask(x, self.p)).mul_(1 / (1 - self.p))


class DropPath(nn.Module):
    """Stochastic depth (Huang et al., 2016): zeroes each row of `x` [B·k, ...] with probability `rate`.

    The other rows are divided by 1 − rate. The train step supplies a key for each of the B examples, so that
    the draws do not depend on the batching. In a plain module, the keys come from torch's generator.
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
        rows_per_example = x.shape[0] // keys.shape[0]
        kept = rng.bernoulli(keys, 1 - self.rate, (rows_per_example,))
        scale = per_row(kept.flatten(), x).to(x.dtype) / (1 - self.rate)
        return x * scale
