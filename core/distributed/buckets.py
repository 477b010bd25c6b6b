"""Sums gradients over processes while the backward pass is still running, as DistributedDataParallel does."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from core.distributed.group import communicating
from core.errors import UnsupportedModule
from core.tree import Params

BUCKET_BYTES = 25 * 2**20


def _plan_buckets(leaves: Params, limit: int) -> list[list[str]]:
    """Groups names in reverse order of definition, which is roughly the order their gradients arrive."""
    buckets: list[list[str]] = []
    size = 0
    for name, leaf in reversed(leaves.items()):
        fits_last_bucket = bool(buckets) and size < limit and leaf.dtype == leaves[buckets[-1][0]].dtype
        if not fits_last_bucket:
            buckets.append([])
            size = 0
        buckets[-1].append(name)
        size += leaf.numel() * leaf.element_size()
    return buckets


class GradientBuckets:
    """Inside `with`, watches one backward pass and starts each bucket's all-reduce as soon as it is full.

    Args:
        leaves: The tensors that the pass differentiates. Their gradients are taken from `.grad`, which may
            hold those of earlier micro-batches.
        overlap: False holds every bucket back until the pass has ended. A pass with collectives of its own
            needs that, since a bucket may fill before one of them here, and after it elsewhere.
    """

    def __init__(self, leaves: Params, *, overlap: bool = True) -> None:
        self._leaves = leaves
        self._overlap = overlap
        self._buckets = _plan_buckets(leaves, BUCKET_BYTES)
        self._arrived: set[str] = set()
        self._used: dict[str, bool] = {}  # For each leaf that has been sent, whether it had a gradient.
        self._sent: list[tuple[Tensor, Any]] = []  # Each bucket so far, with its pending all-reduce.
        self._hooks: list[Any] = []

    def __enter__(self) -> "GradientBuckets":
        for name, leaf in self._leaves.items() if self._overlap else ():
            hook = functools.partial(self._on_gradient, name)
            self._hooks.append(leaf.register_post_accumulate_grad_hook(hook))
        return self

    def __exit__(self, *error: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _on_gradient(self, name: str, leaf: Tensor) -> None:
        if name in self._used:
            raise UnsupportedModule(
                f"The gradient of {name} came in two parts, and the first has gone to the other processes.\n"
                "A reentrant checkpoint does that to a shared weight. Call it with use_reentrant=False."
            )
        self._arrived.add(name)
        # Buckets leave in a fixed order, so that every process pairs up the same ones.
        while len(self._sent) < len(self._buckets):
            names = self._buckets[len(self._sent)]
            if not self._arrived.issuperset(names):
                break
            self._send(names)

    def _send(self, names: list[str]) -> None:
        parts = []
        for name in names:
            leaf = self._leaves[name]
            self._used[name] = leaf.grad is not None
            gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()
            parts.append(gradient.reshape(-1))
            leaf.grad = None
        if len(self._sent) == len(self._buckets) - 1:
            # The last bucket also counts the processes that used each leaf.
            used = [self._used[name] for name in self._leaves]
            # `new_ones` needs no copy from the host.
            flags = parts[0].new_ones(len(used)) if all(used) else parts[0].new_tensor(used)
            parts.append(flags)
        flat = torch.cat(parts)
        with communicating():
            self._sent.append((flat, dist.all_reduce(flat, async_op=True)))

    def result(self) -> Params:
        """The summed gradients, once the pass has ended. A leaf that no process used is left out."""
        for names in self._buckets[len(self._sent) :]:
            self._send(names)
        summed: Params = {}
        for names, (flat, work) in zip(self._buckets, self._sent, strict=True):
            with communicating():
                work.wait()
            sizes = [self._leaves[name].numel() for name in names]
            # What follows the gradients is empty, except in the last bucket.
            *parts, use_counts = flat.split([*sizes, len(flat) - sum(sizes)])
            for name, part in zip(names, parts, strict=True):
                summed[name] = part.view_as(self._leaves[name])
        # Reading the counts waits for a GPU, so a process that has used every leaf does without.
        if all(self._used.values()):
            return {name: summed[name] for name in self._leaves}
        used = (use_counts != 0).tolist()
        return {name: summed[name] for name, is_used in zip(self._leaves, used, strict=True) if is_used}
