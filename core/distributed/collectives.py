"""Differentiable collectives.

The objective is the sum of every process's `total`, so the gradient of a shared value is the sum of
every process's gradient for it. Each backward pass here makes that sum.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from core.distributed.group import communicating, rank, world_size


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return all_reduce_in_place(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing to save. Having this method is what lets `torch.func` use the function."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return all_reduce(gradient)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        gathered = x.new_empty((world_size(), *x.shape))
        with communicating():
            dist.all_gather(list(gathered.unbind()), x.contiguous())
        return gathered

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing to save."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return all_reduce(gradient)[rank()]


def all_reduce(x: Tensor) -> Tensor:
    """The sum of `x` over all processes. It is differentiable."""
    return x if world_size() == 1 else _AllReduce.apply(x)


def all_reduce_in_place(x: Tensor) -> Tensor:
    """Adds the other processes' values to a contiguous `x`, without a gradient, and returns it."""
    if world_size() > 1:
        with communicating():
            dist.all_reduce(x)
    return x


def all_gather(x: Tensor) -> Tensor:
    """Every process's `x` [B, ...] joined in rank order, [processes · B, ...]. It is differentiable.

    Shards of a batch have one size. Gather the batch's `weight` too, to tell which rows are padding.
    """
    return x if world_size() == 1 else _AllGather.apply(x).flatten(0, 1)


def broadcast(x: Tensor) -> Tensor:
    """Rank 0's `x`, without a gradient."""
    if world_size() == 1:
        return x
    shared = x.detach().clone(memory_format=torch.contiguous_format)
    with communicating():
        dist.broadcast(shared, 0)
    return shared


def own_rows(size: int, device: torch.device) -> Tensor:
    """The indices [size] of this process's `size` rows in the result of `all_gather`."""
    return torch.arange(size, device=device) + rank() * size
