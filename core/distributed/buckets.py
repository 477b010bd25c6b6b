"""Sums gradients over processes while the backward pass is still running."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from core.distributed.group import communicating
from core.tree import Params

BUCKET_BYTES = 25 * 2**20


def _plan(leaves: Params, limit: int) -> list[list[str]]:
    """Groups names in reverse order of definition, which is roughly the order their gradients arrive."""
    buckets: list[list[str]] = []
    size = 0
    for name, leaf in reversed(leaves.items()):
        if not buckets or size >= limit or leaf.dtype != leaves[buckets[-1][0]].dtype:
            buckets.append([])
            size = 0
        buckets[-1].append(name)
        size += leaf.numel() * leaf.element_size()
    return buckets


class GradientBuckets:
    """Watches one backward pass, and starts each bucket's all-reduce as soon as it is full.

    Args:
        leaves: The tensors that the pass differentiates.
        earlier: This process's gradients from the update's earlier micro-batches, if any.
    """

    def __init__(self, leaves: Params, earlier: Params | None = None) -> None:
        self._leaves, self._earlier = leaves, earlier
        self._buckets = _plan(leaves, BUCKET_BYTES)
        self._arrived: Params = {}
        self._sent: list[tuple[Tensor, Any]] = []
        self._hooks = [leaf.register_hook(functools.partial(self._arrive, n)) for n, leaf in leaves.items()]

    def _arrive(self, name: str, gradient: Tensor) -> None:
        self._arrived[name] = gradient
        # Buckets leave in a fixed order, so that every process pairs up the same ones.
        while len(self._sent) < len(self._buckets):
            names = self._buckets[len(self._sent)]
            if any(name not in self._arrived for name in names):
                break
            self._send(names)

    def _send(self, names: list[str]) -> None:
        parts = []
        for name in names:
            part = self._arrived.pop(name, None)
            part = torch.zeros_like(self._leaves[name]) if part is None else part
            parts.append((part if self._earlier is None else part + self._earlier[name]).reshape(-1))
        flat = torch.cat(parts)
        with communicating():
            self._sent.append((flat, dist.all_reduce(flat, async_op=True)))

    def result(self) -> Params:
        """The summed gradients, once the pass has ended. A leaf that it never reached counts as zero."""
        for hook in self._hooks:
            hook.remove()
        for names in self._buckets[len(self._sent) :]:
            self._send(names)
        summed: Params = {}
        for names, (flat, work) in zip(self._buckets, self._sent, strict=True):
            with communicating():
                work.wait()
            parts = flat.split([self._leaves[name].numel() for name in names])
            summed |= {
                name: part.view_as(self._leaves[name]) for name, part in zip(names, parts, strict=True)
            }
        return {name: summed[name] for name in self._leaves}
