"""SGD and Adam as torch's fused kernels: one pass over the weights, in place, with the finite check inside.

This is a faster way to compute what the chains of `optimizers` define, on the same state. The kernels take
their hyperparameters as numbers, so schedules are worked out on the host.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from core import host_copies, tree
from core import torch_internals as internals
from core.errors import InvalidArgument
from core.optim.applying import GROUP_BYTES
from core.optim.groups import groups_of
from core.optim.schedules import Clock
from core.optim.transforms import Transform, stages_of, updated
from core.tree import Params, Tree

# The chains that have a kernel, by their entries in the state. Each may be followed by "multipliers".
_FUSABLE_CHAINS = (
    ["momentum", "rate"],
    ["weight_decay", "momentum", "rate"],
    ["adam", "rate"],
    ["weight_decay", "adam", "rate"],
    ["adam", "weight_decay", "rate"],
)
_DTYPES = {torch.float32, torch.float64}
_dtype_of = operator.attrgetter("dtype")
# Given a momentum of 0, the kernel would not store the gradient as the velocity. This is far below rounding.
_NEGLIGIBLE_MOMENTUM = 1e-25

_Kernel: TypeAlias = Callable[..., None]


class Fused:
    """An optimiser as calls of those kernels. What its chain says is worked out once, here."""

    def __init__(self, optimizer: Transform) -> None:
        self._groups = {name: Fused(group) for name, group in groups_of(optimizer).items()}
        self._stages = {stage.entry: stage for stage in stages_of(optimizer)}
        entries = [stage.entry for stage in stages_of(optimizer)]
        self._is_known = entries[: -1 if entries[-1:] == ["multipliers"] else None] in _FUSABLE_CHAINS
        self._is_decoupled = entries[:2] == ["adam", "weight_decay"]

    def takes(self, state: Tree, grads: Params) -> bool:
        """Whether `apply` computes what the optimiser's own `update` does, up to rounding."""
        first = next(iter(grads.values()))
        if tree.is_traced() or not (first.is_cpu or first.is_cuda):
            return False
        return _DTYPES.issuperset(map(_dtype_of, grads.values())) and self._has_kernel(state)

    def _has_kernel(self, state: Tree) -> bool:
        if self._groups:
            return all(x._has_kernel(state["groups"][name]["state"]) for name, x in self._groups.items())
        # The kernel is given one step count, which is wrong for a parameter that has missed updates.
        return self._is_known and not state.get("adam", {}).get("missed")

    def apply(
        self, grads: Params, state: Tree, params: Params, clock: Clock, *, finite: Tensor | None = None
    ) -> tuple[Params, Tree]:
        """The next parameters and optimiser state. `grads` is emptied on the way, to free its memory.

        Args:
            clock: On the host.
            finite: A boolean scalar. If given, the tensors of `params` and `state` are updated in place, and
                only if it is true. The state's scalars are new in any case.
        """
        if not self._groups:
            return self._apply_chain(grads, state, dict(params), clock, finite)
        group_states = dict(state["groups"])
        for name, fused in self._groups.items():
            group = group_states[name]
            group_grads = {member: grads.pop(member) for member in group["mask"] if member in grads}
            if group_grads:
                params, new_state = fused.apply(group_grads, group["state"], params, clock, finite=finite)
                group_states[name] = group | {"state": new_state}
        return params, state | {"groups": group_states}

    def _apply_chain(
        self, grads: Params, state: Tree, params: Params, clock: Clock, finite: Tensor | None
    ) -> tuple[Params, Tree]:
        rate = state["rate"]
        lr = self._scheduled("rate", rate["hyper"]["lr"], clock)
        factor = host_copies.read(rate["factor"])
        if factor.item() != 1:
            lr = lr * factor
        if "adam" in self._stages:
            entry = state["adam"] | {"count": state["adam"]["count"] + 1}
            moments = {name: dict(entry[name]) for name in ("mean", "square")}
            state = state | {"adam": entry | moments}
            kernel = self._adam_kernel(entry)
        else:
            moments = {"velocity": dict(state["momentum"]["velocity"])}
            state = updated(state, "momentum", **moments)
            kernel = self._sgd_kernel(state["momentum"], clock)
        _launch(kernel, lr.item(), state, grads, [params, *moments.values()], finite)
        current = lr.to(rate["current"].device, non_blocking=True, copy=True)
        return params, updated(state, "rate", current=current)

    def _scheduled(self, entry: str, base: Tensor, clock: Clock) -> Tensor:
        given = host_copies.read(base).clone()  # A schedule may say `value *= 0.1`.
        value = torch.as_tensor(self._stages[entry].schedule(given, clock), dtype=base.dtype)
        if value.requires_grad:
            raise InvalidArgument(
                "A schedule uses a tensor that requires a gradient and is not in the state. Differentiate "
                "the step with torch.func.grad, or set the state's hyperparameter before each step."
            )
        return value

    def _adam_kernel(self, entry: Tree) -> _Kernel:
        fused_adam = internals.fused_adamw if self._is_decoupled else internals.fused_adam
        beta1, beta2, eps = (_number(entry["hyper"][name]) for name in ("b1", "b2", "eps"))
        count = entry["count"].float()

        def kernel(*operands: list[Tensor], **options: object) -> None:
            counts = [count] * len(operands[0])
            # The empty list is that of AMSGrad's maxima.
            fused_adam(*operands, [], counts, beta1=beta1, beta2=beta2, eps=eps, amsgrad=False, **options)

        return kernel

    def _sgd_kernel(self, entry: Tree, clock: Clock) -> _Kernel:
        momentum = self._scheduled("momentum", entry["hyper"]["momentum"], clock).item()
        return functools.partial(
            internals.fused_sgd,
            momentum=momentum or _NEGLIGIBLE_MOMENTUM,
            nesterov=self._stages["momentum"].nesterov,
            dampening=0.0,
            is_first_step=False,
        )


def _number(hyperparameter: Tensor) -> float:
    return host_copies.read(hyperparameter).item()


def _launch(
    kernel: _Kernel, lr: float, state: Tree, grads: Params, holders: list[Params], finite: Tensor | None
) -> None:
    """Updates `holders`, which are the parameters and each moment: their tensors if `finite` is given."""
    on_cpu = state["rate"]["current"].is_cpu
    if finite is not None and on_cpu and not finite:
        return
    # On a GPU the kernel skips the update, with no wait for it.
    found_inf = None if finite is None or on_cpu else (~finite).float()
    # A CPU copies a few parameters at a time, and updates them while they are in its cache.
    chunks = tree.chunks_by_size(grads, GROUP_BYTES) if on_cpu and finite is None else [list(grads)]
    for chunk in chunks:
        for (decay, multiplier, _), names in _by_settings(state, chunk, grads).items():
            if finite is None:
                for holder in holders:
                    holder.update(tree.clone({name: holder[name] for name in names}))
            operands = _operands(names, grads, holders)
            kernel(*operands, lr=lr * multiplier, weight_decay=decay, maximize=False, found_inf=found_inf)
            del operands  # The gradients are freed before the next copies are made.


def _by_settings(state: Tree, names: list[str], grads: Params) -> dict[tuple, list[str]]:
    """The names by (weight decay, factor on the rate, dtype), which one call of a kernel has in common."""
    decayed = state["weight_decay"]["mask"] if "weight_decay" in state else ()
    multipliers = state["multipliers"]["hyper"] if "multipliers" in state else {}
    decay = _number(state["weight_decay"]["hyper"]["decay"]) if decayed else 0.0
    grouped = collections.defaultdict(list)
    for name in names:
        multiplier = _number(multipliers[name]) if name in multipliers else 1.0
        grouped[decay if name in decayed else 0.0, multiplier, grads[name].dtype].append(name)
    return grouped


def _operands(names: list[str], grads: Params, holders: list[Params]) -> list[list[Tensor]]:
    """A kernel's lists: the parameters, the gradients, and each moment.

    The kernels read memory in order whatever the strides, so all lists take the parameters' layout and dtype.
    Any copies that this takes replace the tensors in `holders`.
    """
    operands = [list(map(holder.__getitem__, names)) for holder in holders]
    operands.insert(1, list(map(grads.pop, names)))
    tensors = list(itertools.chain.from_iterable(operands))
    if all(map(Tensor.is_contiguous, tensors)) and len(set(map(_dtype_of, tensors))) == 1:
        return operands
    for place, (name, like) in enumerate(zip(names, operands[0], strict=True)):
        for operand, holder in zip(operands, [holders[0], {}, *holders[1:]], strict=True):
            holder[name] = x = tree.laid_out_as(like, operand[place].to(like.dtype))
            # A column-major matrix is passed as its transpose, which is a view.
            operand[place] = x if x.is_contiguous() else x.T
    return operands
