"""Each example's own loss and gradient."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from core import rng, tree
from core.data import Batch
from core.errors import UnsupportedModule, UserError, abridge
from core.isolation import isolated
from core.model import Skeleton, Variables, transformed
from core.task import Task
from core.torch_internals import BatchNormBase
from core.train.initial import frozen_norm_layers, trainable_names
from core.train.passes import collect_gradients, with_zeros_for_missing
from core.tree import Params

_MAX_CHUNK_BYTES = 2**28
_MAX_CHUNK_SIZE = 32
PerExampleFn: TypeAlias = Callable[[Variables, Batch], Iterator[tuple[Tensor, Params]]]
_is_inside_step = contextvars.ContextVar("is_inside_step", default=False)


@contextlib.contextmanager
def inside_step() -> Iterator[None]:
    """Marks a call of a task's own step, in which per-example gradients are for training."""
    token = _is_inside_step.set(True)
    try:
        yield
    finally:
        _is_inside_step.reset(token)


def make_per_example_fn(task: Task, chunk_size: int = 0, *, training: bool | None = None) -> PerExampleFn:
    """Builds (variables, batch) → the losses [n] and gradients [n, ...] of each chunk of n examples in turn.

    The loss is the task's `example_loss`, in full precision.

    Args:
        chunk_size: Examples whose gradients are held at once. 0 is up to 32, within 256 MiB.
        training: The model's mode, in which each example has its own dropout mask. By default it is on inside
            a task's own step, and off elsewhere.
    """
    if task.example_loss is None:
        raise UserError(
            "This task has no loss for an example by itself: a contrastive loss depends on the batch, "
            "and a masked one on its mask.\nPer-example gradients need a supervised task, like fine-tuning."
        )
    by_mode: dict[bool, _PerExampleGradients] = {}

    def per_example(variables: Variables, batch: Batch) -> Iterator[tuple[Tensor, Params]]:
        mode = _is_inside_step.get() if training is None else training
        if mode not in by_mode:
            by_mode[mode] = _PerExampleGradients(task, task.example_loss, chunk_size, training=mode)
        return by_mode[mode]({"params": variables["params"], "buffers": variables["buffers"]}, batch)

    return per_example


def gradient_norms(grads: Params) -> Tensor:
    """The L2 norm [n] of each example's whole gradient, from gradients [n, ...] by parameter name."""
    return torch.func.vmap(tree.global_norm)(grads)


class _PerExampleGradients:
    """Uses `vmap`, which is faster, if the model can be vmapped. Otherwise it takes the examples in turn."""

    def __init__(self, task: Task, example_loss: Any, chunk_size: int, *, training: bool) -> None:
        settled = frozen_norm_layers(task)
        layers = task.blueprint.module.named_modules()
        mixing = [
            name for name, x in layers if isinstance(x, BatchNormBase) and x.training and name not in settled
        ]
        if training and mixing:
            raise UnsupportedModule(
                f"In training, the batch norm {abridge(mixing)} mixes examples, so none has a gradient of "
                "its own.\nUse group or layer norm, or freeze it with train.freeze_statistics."
            )
        self._example_loss = example_loss
        self._chunk_size = chunk_size
        self._skeleton = Skeleton(task.blueprint, training=training, settled=settled)
        self._names = trainable_names(task)
        self._can_vmap: bool | None = None

    def __call__(self, variables: Variables, batch: Batch) -> Iterator[tuple[Tensor, Params]]:
        is_plain = not (tree.is_traced() or tree.is_differentiated(variables, batch))
        if is_plain and self._can_vmap is None:
            self._can_vmap = self._try_vmap(variables, _rows(batch, 0, 1))
        compute = self._one_by_one if is_plain and not self._can_vmap else self._with_vmap
        gradient_bytes = sum(variables["params"][name].nbytes for name in self._names)
        size = self._chunk_size or min(_MAX_CHUNK_SIZE, max(1, _MAX_CHUNK_BYTES // gradient_bytes))
        for start in range(0, _length(batch), size):
            yield compute(variables, _rows(batch, start, start + size))

    def _try_vmap(self, variables: Variables, example: Batch) -> bool:
        device = next(iter(variables["params"].values())).device
        try:
            with isolated(rng.TRIAL_KEY, device, torch.get_default_dtype()):
                self._with_vmap(variables, example)
        except (RuntimeError, UnsupportedModule):
            return False
        return True

    def _with_vmap(self, variables: Variables, chunk: Batch) -> tuple[Tensor, Params]:
        self._skeleton.check_transformable()
        differentiated = tree.is_differentiated(variables, chunk)
        trainable = {name: variables["params"][name] for name in self._names}

        def of_example(example: Batch) -> tuple[Tensor, Params]:
            def run(leaves: Params) -> tuple[Tensor, Params]:
                with self._skeleton.lend({**variables, "params": variables["params"] | leaves}) as loan:
                    loss = self._example_loss(loan.module, {name: x[None] for name, x in example.items()})[0]
                    grads = transformed.gradient(loss, leaves, differentiated=differentiated)
                return loss, with_zeros_for_missing(grads, leaves, self._names)

            return transformed.at_own_level(run, trainable, differentiated=differentiated)

        return torch.func.vmap(of_example, randomness="different")(chunk)

    def _one_by_one(self, variables: Variables, chunk: Batch) -> tuple[Tensor, Params]:
        losses = []
        gradients = []
        for row in range(_length(chunk)):
            with torch.enable_grad(), self._skeleton.lend(variables, trainable=set(self._names)) as loan:
                loss = self._example_loss(loan.module, _rows(chunk, row, row + 1))[0]
                loss.backward()
                grads = collect_gradients(loan.params)
            losses.append(loss.detach())
            gradients.append(with_zeros_for_missing(grads, variables["params"], self._names))
        return torch.stack(losses), tree.stack(gradients)


def _length(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _rows(batch: Batch, start: int, stop: int) -> Batch:
    return {name: x[start:stop] for name, x in batch.items()}
