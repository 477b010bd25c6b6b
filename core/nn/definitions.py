"""Torch's normalisations, written out in elementary operators, for a step that is differentiated or vmapped.

Torch's own kernels treat their saved statistics as constants from the third derivative on, or from the
second for weight normalisation. They move running statistics without a derivative, too.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from core.nn.layers import full_precision

# The positional arguments of `torch.batch_norm`, whose order is not that of `nn.functional.batch_norm`.
_TORCH_ORDER = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")
BATCH_NORMS = (nn.functional.batch_norm, torch.batch_norm)


@dataclasses.dataclass
class NormArguments:
    """The arguments of `torch.nn.functional.batch_norm`: an `input` [N, C, ...], and tensors [C]."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float | Tensor = 0.1
    eps: float = 1e-5

    @staticmethod
    def of(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "NormArguments":
        """Those of a call of one of `BATCH_NORMS`, or of `torch.nn.functional.instance_norm`."""
        if function is not torch.batch_norm:
            named = {"training" if name == "use_input_stats" else name: x for name, x in kwargs.items()}
            return NormArguments(*args, **named)
        given = dict(zip(_TORCH_ORDER, args, strict=False)) | kwargs
        return NormArguments(**{name: given[name] for name in _TORCH_ORDER})


def channel_norm(call: NormArguments, constant: Callable[[Tensor], Tensor], *, per_example: bool) -> Tensor:
    """Batch norm or, `per_example`, instance norm: γ · (x − mean) / √(variance + ε) + β, as [N, C, ...].

    Args:
        constant: Applied to the statistics before they join the running ones, to keep a gradient from them.
    """
    x = full_precision(call.input)
    channels = [-1] + [1] * (x.ndim - 2)  # The shape in which [C] broadcasts against x.
    if call.training:
        axes = [*([] if per_example else [0]), *range(2, x.ndim)]
        mean, variance = _moments(x, axes)
        count = x.numel() // mean.numel()
        for running, new in ((call.running_mean, mean), (call.running_var, variance * count / (count - 1))):
            if running is not None:
                target = constant(new.mean(0).flatten()).to(running.dtype)
                running.copy_(running + call.momentum * (target - running))
    else:
        assert call.running_mean is not None and call.running_var is not None
        mean, variance = call.running_mean.view(channels), call.running_var.view(channels)
    weight, bias = (None if each is None else each.view(channels) for each in (call.weight, call.bias))
    return _normalized(x, mean, variance, weight, bias, call.eps).to(call.input.dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """The same formula over the last axes, with the arguments of `torch.layer_norm`."""
    x = full_precision(input)
    mean, variance = _moments(x, range(-len(normalized_shape), 0))
    # Laid out as torch's result is, since a dropout mask that follows is drawn in the order of memory.
    return _normalized(x, mean, variance, weight, bias, eps).to(input.dtype).contiguous()


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """g · v / ‖v‖, with the norm over every axis but `dim` (Salimans and Kingma, 2016)."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, with the axes kept."""
    mean = x.mean(list(axes), keepdim=True)
    return mean, (x - mean).square().mean(list(axes), keepdim=True)


def _normalized(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    scale = torch.rsqrt(variance + eps)
    if weight is not None:
        scale = scale * weight
    output = (x - mean) * scale
    return output if bias is None else output + bias
