"""One micro-batch's loss: its context, its augmentation, and the scalar that is differentiated."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core import distributed
from core.data import Batch, batch_key, example_keys
from core.data.sampling import DRAW
from core.inference import cast_floats
from core.state import State, device_of
from core.task import Context, Task


class Scaled(NamedTuple):
    """A micro-batch's loss.

    Attributes:
        value: Its total over `divisor`, times any loss scale.
        terms: Each term's (total, size), without gradients.
    """

    value: Tensor
    terms: dict[str, tuple[Tensor, Tensor]]
    divisor: Tensor


def with_defaults(batch: Batch) -> Batch:
    """A batch made by hand needs neither indices nor weights."""
    first = next(iter(batch.values()))
    if "index" not in batch:
        batch = batch | {"index": distributed.own_rows(len(first), first.device)}
    if "weight" not in batch:
        batch = batch | {"weight": torch.ones(len(first), device=first.device)}
    return batch


def prepare(task: Task, state: State, batch: Batch) -> tuple[Batch, Context]:
    """What the task's loss is given: the augmented batch in the model's dtype, and the context."""
    device = device_of(state)
    seed, step, count = (
        x.to(device, non_blocking=True) for x in (state["seed"], state["step"], state["batches"])
    )
    per_epoch = task.recipe.batches_per_epoch
    context = Context(
        key=batch_key(seed, count),
        keys=example_keys(seed, count // per_epoch, batch.get(DRAW, batch["index"])),
        clock=task.recipe.clock(step, count),
        extras=state["extras"],
        ema=state["ema"],
    )
    if task.augment:
        batch = task.augment(batch, context)
    return cast_floats(batch, state["params"]), context


def autocast(state: State, dtype: torch.dtype) -> contextlib.AbstractContextManager:
    """Mixed precision on the state's device, unless `dtype` is float32."""
    if dtype == torch.float32:
        return contextlib.nullcontext()
    return torch.autocast(device_of(state).type, dtype)


def scale(terms: Any, state: State, divisor: Tensor | None, shares: int = 1) -> Scaled:
    """Divides the "loss" term by `divisor` or, in an update's first batch, by `shares` times its size."""
    if not (
        isinstance(terms, dict) and "loss" in terms and all(isinstance(x, tuple) for x in terms.values())
    ):
        raise TypeError('A loss returns terms by name: {"loss": metrics.weighted(values, batch["weight"])}.')
    loss = terms["loss"]
    if divisor is None:
        dtype = torch.promote_types(loss.total.dtype, torch.float32)
        divisor = distributed.all_reduce(loss.size.detach().to(dtype))
        divisor = torch.where(divisor > 0, divisor, 1)
        divisor = divisor * shares if shares > 1 else divisor
    value = loss.total / divisor
    if state["loss_scale"]:
        value = value * state["loss_scale"]["scale"]
    pairs = {name: (term.total.detach(), term.size.detach()) for name, term in terms.items()}
    return Scaled(value, pairs, divisor)
