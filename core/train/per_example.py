"""Each example's own loss and gradient, with the model in evaluation mode."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from core import tree
from core.data import Batch
from core.errors import UserError
from core.model import Skeleton, Variables
from core.task import Task
from core.train.initial import trainable_names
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
    skeleton, names = Skeleton(task.model, training=False), trainable_names(task)

    def loss(trainable: Params, variables: Variables, example: Batch) -> Tensor:
        alone = {name: x[None] for name, x in example.items()}
        own: Variables = {"params": variables["params"] | trainable, "buffers": variables["buffers"]}
        values, _ = skeleton.apply(own, example_loss, alone)
        return values[0]

    each = torch.func.vmap(torch.func.grad_and_value(loss), (None, None, 0))

    def chunks(variables: Variables, batch: Batch) -> Iterator[tuple[Tensor, Params]]:
        trainable = {name: variables["params"][name] for name in names}
        size = chunk_size or min(
            _LARGEST_CHUNK, max(1, _CHUNK_BYTES // sum(x.nbytes for x in trainable.values()))
        )
        for start in range(0, len(next(iter(batch.values()))), size):
            chunk = {name: x[start : start + size] for name, x in batch.items()}
            with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no rule under vmap.
                grads, losses = each(trainable, variables, chunk)
            yield losses, grads

    return chunks


def gradient_norms(grads: Params) -> Tensor:
    """[n]: the L2 norm of each example's whole gradient."""
    return torch.func.vmap(tree.global_norm)(grads)
