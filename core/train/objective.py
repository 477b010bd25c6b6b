"""One micro-batch's loss: its context, its augmentation, and the scalar that is differentiated."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from core import distributed, mirror, rng, tree
from core.data import Batch, batch_key
from core.data.loader import epoch_key
from core.data.sampling import DRAW
from core.inference import cast_floats
from core.state import State, device_of
from core.task import Context, Task

SAMPLED = "sampled"
"""The entry that a state has during a step, if the task has `Sampled` parameters."""
_COMPOSITE = (torch.nn.functional.scaled_dot_product_attention, torch.einsum)
_NORMS = (torch.nn.functional.layer_norm, torch.nn.functional.group_norm)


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
    device, counters = device_of(state), (state["seed"], state["step"], state["batches"])
    # The host works out what depends on the counters alone, which spares a GPU a hundred tiny kernels.
    seed, step, count = (x.to(device) for x in counters) if torch.compiler.is_compiling() else counters
    roots = torch.stack([batch_key(seed, count), epoch_key(seed, count // task.recipe.batches_per_epoch)])
    key, examples_key = mirror.unbind(mirror.send(roots, device))
    context = Context(
        key=key,
        keys=rng.fold(examples_key, batch.get(DRAW, batch["index"])),
        clock=task.recipe.clock(step, count).to(device),
        extras=state["extras"],
        ema=state["ema"],
        sampled=dict(state).get(SAMPLED, {}),  # type: ignore[arg-type]
    )
    if task.augment:
        batch = task.augment(batch, context)
    return cast_floats(batch, state["params"]), context


def autocast(state: State, dtype: torch.dtype) -> contextlib.AbstractContextManager:
    """Mixed precision on the state's device, unless `dtype` is float32."""
    if dtype == torch.float32:
        return contextlib.nullcontext()
    if tree.is_traced() and not torch.compiler.is_compiling():
        return _autocast_under_vmap(device_of(state).type, dtype)
    return torch.autocast(device_of(state).type, dtype)


class _CompositeCast(TorchFunctionMode):
    """Under `vmap`, these functions' gradients cannot follow autocast's mixed types. This casts first."""

    def __init__(self, device_type: str, dtype: torch.dtype) -> None:
        super().__init__()
        self._device_type, self._dtype = device_type, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NORMS and args and args[0].dtype == self._dtype:
            return func(args[0].float(), *args[1:], **(kwargs or {}))  # As autocast does on a GPU.
        if not (func in _COMPOSITE and torch.is_autocast_enabled(self._device_type)):
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Tensor, self._cast, (args, kwargs or {}))
        with torch.autocast(self._device_type, enabled=False):
            return func(*args, **kwargs)

    def _cast(self, x: Tensor) -> Tensor:
        return x.to(self._dtype) if x.is_floating_point() and x.dtype != torch.float64 else x


@contextlib.contextmanager
def _autocast_under_vmap(device_type: str, dtype: torch.dtype) -> Iterator[None]:
    with torch.autocast(device_type, dtype), _CompositeCast(device_type, dtype):
        yield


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
