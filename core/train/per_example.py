"""Each example's own loss and gradient, with the model in evaluation mode."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from core import tree
from core.data import Batch
from core.errors import UserError
from core.model import Skeleton, Variables
from core.model.lazy_copies import copy_on_write
from core.task import Task
from core.train.initial import trainable_names
from core.train.passes import collect_gradients, with_zeros_for_missing
from core.tree import Params

_MAX_CHUNK_BYTES = 2**28
_MAX_CHUNK_SIZE = 32
_ChunkFn: TypeAlias = Callable[[Variables, Batch], tuple[Tensor, Params]]
PerExampleFn: TypeAlias = Callable[[Variables, Batch], Iterator[tuple[Tensor, Params]]]


def make_per_example_fn(task: Task, chunk_size: int = 0) -> PerExampleFn:
    """Builds (variables, batch) → the losses [n] and gradients [n, ...] of each chunk of n examples in turn.

    The batch is as the source reads it for evaluation, and the loss is the task's `example_loss`.

    Args:
        chunk_size: Examples whose gradients are held at once. 0 is up to 32, within 256 MiB.
    """
    if task.example_loss is None:
        raise UserError(
            "This task has no loss for an example by itself: a contrastive loss depends on the batch, "
            "and a masked one on its mask.\nPer-example gradients need a supervised task, like fine-tuning."
        )
    return _PerExampleGradients(task, task.example_loss, chunk_size)


def gradient_norms(grads: Params) -> Tensor:
    """The L2 norm [n] of each example's whole gradient, from gradients [n, ...] by parameter name."""
    return torch.func.vmap(tree.global_norm)(grads)


class _PerExampleGradients:
    """Uses `vmap`, which is faster, if that agrees with plain autograd on the first example."""

    def __init__(self, task: Task, example_loss: Callable[[Any, Batch], Tensor], chunk_size: int) -> None:
        self._example_loss = example_loss
        self._chunk_size = chunk_size
        self._skeleton = Skeleton(task.blueprint, training=False)
        self._names = trainable_names(task)
        # `torch.func` would drop gradient hooks. None is undecided.
        self._uses_vmap: bool | None = False if task.blueprint.has_gradient_hooks() else None

    def __call__(self, variables: Variables, batch: Batch) -> Iterator[tuple[Tensor, Params]]:
        if self._uses_vmap is None:
            self._uses_vmap = self._vmap_agrees(variables, _rows(batch, 0, 1))
        compute: _ChunkFn = self._with_vmap if self._uses_vmap else self._one_by_one
        size = self._chunk_size or self._default_chunk_size(variables)
        for start in range(0, _length(batch), size):
            yield compute(_lazy_copy(variables), _rows(batch, start, start + size))

    def _default_chunk_size(self, variables: Variables) -> int:
        gradient_bytes = sum(variables["params"][name].nbytes for name in self._names)
        return min(_MAX_CHUNK_SIZE, max(1, _MAX_CHUNK_BYTES // gradient_bytes))

    def _trainable(self, variables: Variables) -> Params:
        return {name: variables["params"][name] for name in self._names}

    def _with_vmap(self, variables: Variables, chunk: Batch) -> tuple[Tensor, Params]:
        def loss(trainable: Params, variables: Variables, example: Batch) -> Tensor:
            batch_of_one = {name: x[None] for name, x in example.items()}
            merged: Variables = {"params": variables["params"] | trainable, "buffers": variables["buffers"]}
            values, _ = self._skeleton.apply(merged, self._example_loss, batch_of_one)
            return values[0]

        over_examples = torch.func.vmap(torch.func.grad_and_value(loss), in_dims=(None, None, 0))
        with sdpa_kernel(SDPBackend.MATH):  # The fused attention kernels have no rule under vmap.
            grads, losses = over_examples(self._trainable(variables), variables, chunk)
        return losses, grads

    def _one_by_one(self, variables: Variables, chunk: Batch) -> tuple[Tensor, Params]:
        losses = []
        gradients = []
        for row in range(_length(chunk)):
            with torch.enable_grad(), self._skeleton.lend(variables, trainable=set(self._names)) as loan:
                loss = self._example_loss(loan.module, _rows(chunk, row, row + 1))[0]
                loss.backward()
                grads = collect_gradients(loan.params)
            losses.append(loss.detach())
            gradients.append(with_zeros_for_missing(grads, self._trainable(variables)))
        return torch.stack(losses), tree.stack(gradients)

    def _vmap_agrees(self, variables: Variables, example: Batch) -> bool:
        expected_loss, expected_grads = self._one_by_one(variables, example)
        try:
            loss, grads = self._with_vmap(_lazy_copy(variables), example)
        except RuntimeError:
            return False
        pairs = [(loss, expected_loss), (gradient_norms(grads), gradient_norms(expected_grads))]
        return all(torch.allclose(found, expected, rtol=1e-2, atol=1e-6) for found, expected in pairs)


def _length(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _rows(batch: Batch, start: int, stop: int) -> Batch:
    return {name: x[start:stop] for name, x in batch.items()}


def _lazy_copy(variables: Variables) -> Variables:
    """Copies that a forward pass may write to. `variables` may be a whole state, whose rest is dropped."""
    return tree.map_leaves(copy_on_write, {"params": variables["params"], "buffers": variables["buffers"]})
