"""What a loss is given for one micro-batch, and what is made of its terms and its new extras."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from core import distributed, host_copies, rng, tree
from core.data import Batch, batch_key
from core.data.loader import epoch_key
from core.data.sampling import DRAW, draw_numbers
from core.errors import InvalidArgument, suggest
from core.inference import cast_floats
from core.state import State, device_of
from core.task import Context, Task
from core.tree import Tree

SAMPLED = "sampled"
"""The entry that a state has during a step, if the task has `Sampled` parameters."""


def prepare(task: Task, state: State, batch: Batch) -> tuple[Batch, Context]:
    """What the task's loss is given: the augmented batch in the model's dtype, and the context."""
    batch = with_defaults(batch, state)
    context = context_of(task, state, batch)
    return augmented(task.augment, state, batch, context), context


def counts(state: State) -> tuple[Any, Any]:
    """The counts of steps and of micro-batches: as Python's integers, which are cheaper, unless traced."""
    if tree.is_traced():
        return state["step"], state["batches"]
    return int(state["step"]), int(state["batches"])


def with_defaults(batch: Batch, state: State) -> Batch:
    """The batch with "index" [B] and "weight" [B], which one made by hand may lack."""
    first = next((x for x in batch.values() if x.ndim), torch.ones(1))
    if "index" not in batch:
        # Nothing says which examples these are, so each counts as a new one, with a key of its own.
        rows = distributed.own_rows(len(first), torch.device("cpu"))
        numbered = {"index": rows, DRAW: draw_numbers(state["batches"], rows)}
        batch = {name: host_copies.send(x, first.device) for name, x in numbered.items()} | batch
    if "weight" not in batch:
        batch = batch | {"weight": torch.ones(len(first), device=first.device)}
    return batch


def context_of(task: Task, state: State, batch: Batch) -> Context:
    """The context of the state's next micro-batch."""
    device = device_of(state)
    step, batch_count = counts(state)
    # The counters live on the host, and hashing them there spares a GPU a hundred tiny kernels.
    key_of_batch = batch_key(state["seed"], batch_count)
    key_of_epoch = epoch_key(state["seed"], batch_count // task.recipe.batches_per_epoch)
    if device.type != "cpu":  # One copy for the two.
        key_of_batch, key_of_epoch = host_copies.unbind(
            host_copies.send(torch.stack([key_of_batch, key_of_epoch]), device)
        )
    # Weighted sampling may draw an example twice in an epoch, and then numbers each draw.
    example_numbers = batch.get(DRAW, batch["index"])
    return Context(
        key=key_of_batch,
        keys=rng.fold(key_of_epoch, example_numbers),
        clock=task.recipe.clock(step, batch_count).to(device),
        extras=state["extras"],
        ema=state["ema"],
        sampled=state.get(SAMPLED, {}),  # type: ignore[arg-type]
    )


def augmented(
    augment: Callable[[Batch, Context], Batch] | None, state: State, batch: Batch, context: Context
) -> Batch:
    """The batch after any augmentation, in the model's dtype."""
    return cast_floats(augment(batch, context) if augment else batch, state["params"])


def check_terms(terms: Any) -> None:
    """Refuses what is not terms by name, with one named "loss"."""
    is_terms = isinstance(terms, dict) and all(isinstance(term, tuple) for term in terms.values())
    if not is_terms or "loss" not in terms:
        raise TypeError('A loss returns terms by name: {"loss": metrics.weighted(values, batch["weight"])}.')


def split_result(result: Any, extras: Tree) -> tuple[Any, Tree]:
    """From what a loss returned: its terms, and `extras` with any new values that came beside them."""
    if type(result) is tuple and len(result) == 2:
        terms, new_values = result
        return terms, _merged(extras, new_values, "extras")
    return result, extras


def _merged(old: Tree, new: Tree, path: str) -> Tree:
    """`old` with the leaves of `new`, which must fit them. `path` is for error messages."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in new:
            if name not in old:
                raise InvalidArgument(
                    f"The loss returns {path}/{name}, which Task.extras has not made.{suggest(name, old)}"
                )
        return old | {name: _merged(old[name], value, f"{path}/{name}") for name, value in new.items()}
    if not (isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape):
        raise InvalidArgument(
            f"The loss returns {_describe(new)} as {path}, which is {_describe(old)}. A state's shapes are "
            "fixed, so Task.extras makes each tensor at its full size."
        )
    if new is old:
        return old
    if new.is_floating_point() and not old.is_floating_point():
        raise InvalidArgument(f"The loss returns fractions as {path}, which Task.extras made {old.dtype}.")
    # A copy, since it may be a view of anything: the batch, or a parameter that is about to change.
    return new.detach().to(old.dtype).clone(memory_format=torch.contiguous_format)


def _describe(value: Any) -> str:
    return f"a tensor {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
