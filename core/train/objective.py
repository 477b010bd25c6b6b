"""One micro-batch's loss: its context, its augmentation, and the scalar that is differentiated."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from core import distributed, mirror, rng
from core.data import Batch, batch_key
from core.data.loader import epoch_key
from core.data.sampling import DRAW
from core.inference import cast_floats
from core.state import State, device_of
from core.task import Context, Task

SAMPLED = "sampled"
"""The entry that a state has during a step, if the task has `Sampled` parameters."""


class ScaledLoss(NamedTuple):
    """A micro-batch's loss, ready for the backward pass.

    Attributes:
        value: The scalar to differentiate: the "loss" term's total over `divisor`, times any loss scale.
        terms: Each term's (total, size), without gradients.
        divisor: The same for all micro-batches of an update.
    """

    value: Tensor
    terms: dict[str, tuple[Tensor, Tensor]]
    divisor: Tensor


def with_defaults(batch: Batch) -> Batch:
    """The batch with "index" [B] and "weight" [B], which one made by hand may lack."""
    first = next(iter(batch.values()))
    if "index" not in batch:
        batch = batch | {"index": distributed.own_rows(len(first), first.device)}
    if "weight" not in batch:
        batch = batch | {"weight": torch.ones(len(first), device=first.device)}
    return batch


def prepare(task: Task, state: State, batch: Batch) -> tuple[Batch, Context]:
    """What the task's loss is given: the augmented batch in the model's dtype, and the context."""
    context = _context(task, state, batch)
    if task.augment:
        batch = task.augment(batch, context)
    return cast_floats(batch, state["params"]), context


def _context(task: Task, state: State, batch: Batch) -> Context:
    device = device_of(state)
    seed = state["seed"]
    step = state["step"]
    batch_count = state["batches"]
    # The counters live on the host, and hashing them there spares a GPU a hundred tiny kernels. A compiled
    # graph fuses those kernels, so it takes the counters to the device first.
    if torch.compiler.is_compiling():
        seed = seed.to(device)
        step = step.to(device)
        batch_count = batch_count.to(device)

    key_of_batch = batch_key(seed, batch_count)
    key_of_epoch = epoch_key(seed, batch_count // task.recipe.batches_per_epoch)
    both_keys = mirror.send(torch.stack([key_of_batch, key_of_epoch]), device)  # One copy for the two.
    key_of_batch, key_of_epoch = mirror.unbind(both_keys)
    # Weighted sampling may draw an example twice in an epoch, and then numbers each draw.
    example_numbers = batch.get(DRAW, batch["index"])
    return Context(
        key=key_of_batch,
        keys=rng.fold(key_of_epoch, example_numbers),
        clock=task.recipe.clock(step, batch_count).to(device),
        extras=state["extras"],
        ema=state["ema"],
        sampled=dict(state).get(SAMPLED, {}),  # type: ignore[arg-type]
    )


def scale_loss(terms: Any, state: State, divisor: Tensor | None, micro_batches: int = 1) -> ScaledLoss:
    """Turns what a task's loss returned into the scalar to differentiate.

    Args:
        terms: Checked to be terms by name, with one named "loss".
        divisor: That of the update's first micro-batch, or None for the first itself. It then becomes the
            size of the "loss" term over all processes, times `micro_batches`.
    """
    is_terms = isinstance(terms, dict) and all(isinstance(term, tuple) for term in terms.values())
    if not is_terms or "loss" not in terms:
        raise TypeError('A loss returns terms by name: {"loss": metrics.weighted(values, batch["weight"])}.')
    loss = terms["loss"]
    if divisor is None:
        dtype = torch.promote_types(loss.total.dtype, torch.float32)
        size = distributed.all_reduce(loss.size.detach().to(dtype))
        divisor = torch.where(size > 0, size, 1)
        if micro_batches > 1:
            divisor = divisor * micro_batches
    value = loss.total / divisor
    if state["loss_scale"]:
        value = value * state["loss_scale"]["scale"]
    detached = {name: (term.total.detach(), term.size.detach()) for name, term in terms.items()}
    return ScaledLoss(value, detached, divisor)
