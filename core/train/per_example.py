"""Each example's own loss and gradient, with the model in evaluation mode."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from core import tree
from core.data import Batch
from core.errors import UserError
from core.model import Skeleton, Variables
from core.model.loan import copy_on_write
from core.task import Task
from core.train.initial import trainable_names
from core.train.passes import collect_gradients, completed
from core.tree import Params

_CHUNK_BYTES, _LARGEST_CHUNK = 2**28, 32


def make_per_example_fn(
    task: Task, chunk_size: int = 0
) -> Callable[[Variables, Batch], Iterator[tuple[Tensor, Params]]]:
    """Builds (variables, batch) → the losses [n] and gradients [n, ...] of each chunk of n examples in turn.

    The batch is as the source reads it for evaluation, and the loss is the task's `example_loss`.

    Args:
        chunk_size: Examples whose gradients are held at once. 0 is up to 32, within 256 MiB.
    """
    if (example_loss := task.example_loss) is None:
        raise UserError(
            "This task has no loss for an example by itself: a contrastive loss depends on the batch, "
            "and a masked one on its mask.\nPer-example gradients need a supervised task, like fine-tuning."
        )
    skeleton, names = Skeleton(task.blueprint, training=False), trainable_names(task)

    def loss(trainable: Params, variables: Variables, example: Batch) -> Tensor:
        alone = {name: x[None] for name, x in example.items()}
        own: Variables = {"params": variables["params"] | trainable, "buffers": variables["buffers"]}
        values, _ = skeleton.apply(own, example_loss, alone)
        return values[0]

    def together(variables: Variables, chunk: Batch) -> tuple[Tensor, Params]:
        trainable = {name: variables["params"][name] for name in names}
        each = torch.func.vmap(torch.func.grad_and_value(loss), (None, None, 0))
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no rule under vmap.
            grads, losses = each(trainable, variables, chunk)
        return losses, grads

    def one_by_one(variables: Variables, chunk: Batch) -> tuple[Tensor, Params]:
        losses, rows = [], []
        for row in range(len(next(iter(chunk.values())))):
            with torch.enable_grad(), skeleton.lend(variables, trainable=set(names)) as loan:
                value = example_loss(loan.module, {name: x[row : row + 1] for name, x in chunk.items()})[0]
                value.backward()
                grads = collect_gradients(loan.params)
            losses.append(value.detach())
            rows.append(completed(grads, {name: variables["params"][name] for name in names}))
        return torch.stack(losses), tree.map_leaves(lambda *x: torch.stack(x), *rows)

    def choose(variables: Variables, example: Batch) -> Callable[[Variables, Batch], tuple[Tensor, Params]]:
        """`vmap` is faster, if it agrees with plain autograd on this module."""
        expected_loss, expected = one_by_one(variables, example)
        try:
            found_loss, found = together(tree.map_leaves(copy_on_write, _only(variables)), example)
        except RuntimeError:
            return one_by_one
        pairs = ((found_loss, expected_loss), (gradient_norms(found), gradient_norms(expected)))
        agrees = all(torch.allclose(ours, theirs, rtol=1e-2, atol=1e-6) for ours, theirs in pairs)
        return together if agrees else one_by_one

    method: Callable[..., tuple[Tensor, Params]] | None = (
        one_by_one if task.blueprint.has_gradient_hooks() else None
    )

    def chunks(variables: Variables, batch: Batch) -> Iterator[tuple[Tensor, Params]]:
        nonlocal method
        method = method or choose(variables, {name: x[:1] for name, x in batch.items()})
        each_bytes = sum(variables["params"][name].nbytes for name in names)
        size = chunk_size or min(_LARGEST_CHUNK, max(1, _CHUNK_BYTES // each_bytes))
        for start in range(0, len(next(iter(batch.values()))), size):
            own = tree.map_leaves(copy_on_write, _only(variables))
            yield method(own, {name: x[start : start + size] for name, x in batch.items()})

    return chunks


def _only(variables: Variables) -> Variables:
    """A whole state may stand in for its variables."""
    return {"params": variables["params"], "buffers": variables["buffers"]}


def gradient_norms(grads: Params) -> Tensor:
    """[n]: the L2 norm of each example's whole gradient."""
    return torch.func.vmap(tree.global_norm)(grads)
