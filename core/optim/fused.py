"""SGD and Adam as torch's fused kernels: one pass over the weights, in place, with the finite check inside.

This is a faster way to compute what the chains of `optimizers` define, on the same state. The kernels take
their hyperparameters as numbers, so schedules are worked out on the host.
"""

import collections
import functools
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
_DTYPES = (torch.float32, torch.float64)
# Given a momentum of 0, the kernel would not store the gradient as the velocity. This is far below rounding.
_NEGLIGIBLE_MOMENTUM = 1e-25

_Kernel: TypeAlias = Callable[..., None]


def can_fuse(optimizer: Transform, state: Tree, grads: Params) -> bool:
    """Whether `apply` computes what the optimiser's own `update` does, up to rounding."""
    first = next(iter(grads.values()))
    if tree.is_traced() or not (first.is_cpu or first.is_cuda):
        return False
    return all(x.dtype in _DTYPES for x in grads.values()) and _has_kernel(optimizer, state)


def _has_kernel(optimizer: Transform, state: Tree) -> bool:
    groups = groups_of(optimizer)
    if groups:
        return all(_has_kernel(group, state["groups"][name]["state"]) for name, group in groups.items())
    entries = [stage.entry for stage in stages_of(optimizer)]
    if entries and entries[-1] == "multipliers":
        entries.pop()
    # The kernel is given one step count, which is wrong for a parameter that has missed updates.
    has_missed_updates = bool(state.get("adam", {}).get("missed"))
    return entries in _FUSABLE_CHAINS and not has_missed_updates


def apply(
    optimizer: Transform,
    grads: Params,
    state: Tree,
    params: Params,
    clock: Clock,
    *,
    finite: Tensor | None = None,
) -> tuple[Params, Tree]:
    """The next parameters and optimiser state. `grads` is emptied on the way, to free its memory.

    Args:
        clock: On the host.
        finite: A boolean scalar. If given, the tensors of `params` and `state` are updated in place, and only
            if it is true. The state's scalars are new in any case.
    """
    groups = groups_of(optimizer)
    if not groups:
        return _FusedUpdate(optimizer, state, params, clock, finite).run(grads)
    group_states = dict(state["groups"])
    for name, transform in groups.items():
        group = group_states[name]
        group_grads = {member: grads.pop(member) for member in group["mask"] if member in grads}
        if group_grads:
            params, new_state = apply(transform, group_grads, group["state"], params, clock, finite=finite)
            group_states[name] = group | {"state": new_state}
    return params, state | {"groups": group_states}


class _FusedUpdate:
    """One update of one chain."""

    def __init__(
        self, optimizer: Transform, state: Tree, params: Params, clock: Clock, finite: Tensor | None
    ) -> None:
        self._stages = {stage.entry: stage for stage in stages_of(optimizer)}
        self._state = state
        self._params = dict(params)
        self._clock = clock
        self._finite = finite
        self._in_place = finite is not None
        self._device = state["rate"]["current"].device
        if "adam" in self._stages:
            self._moments = {name: dict(state["adam"][name]) for name in ("mean", "square")}
        else:
            self._moments = {"velocity": dict(state["momentum"]["velocity"])}
        scheduled_lr = self._stages["rate"].schedule(host_copies.read(state["rate"]["hyper"]["lr"]), clock)
        self._lr = _without_derivative(scheduled_lr * host_copies.read(state["rate"]["factor"]))

    def run(self, grads: Params) -> tuple[Params, Tree]:
        if "adam" in self._stages:
            count = self._state["adam"]["count"] + 1
            self._launch(self._adam_kernel(count.float()), grads)
            state = updated(self._state, "adam", count=count, **self._moments)
        else:
            self._launch(self._sgd_kernel(), grads)
            state = updated(self._state, "momentum", **self._moments)
        current_lr = self._lr.to(self._device, non_blocking=True)
        return self._params, updated(state, "rate", current=current_lr)

    def _adam_kernel(self, count: Tensor) -> _Kernel:
        is_decoupled = list(self._stages)[:2] == ["adam", "weight_decay"]
        fused_adam = internals.fused_adamw if is_decoupled else internals.fused_adam
        beta1, beta2, eps = (self._hyperparameter("adam", name) for name in ("b1", "b2", "eps"))

        def kernel(*operands: list[Tensor], **options: object) -> None:
            counts = [count] * len(operands[0])
            # The empty list is that of AMSGrad's maxima.
            fused_adam(*operands, [], counts, beta1=beta1, beta2=beta2, eps=eps, amsgrad=False, **options)

        return kernel

    def _sgd_kernel(self) -> _Kernel:
        stage = self._stages["momentum"]
        base_momentum = host_copies.read(self._state["momentum"]["hyper"]["momentum"])
        momentum = float(_without_derivative(stage.schedule(base_momentum, self._clock)))
        return functools.partial(
            internals.fused_sgd,
            momentum=momentum or _NEGLIGIBLE_MOMENTUM,
            nesterov=stage.nesterov,
            dampening=0.0,
            is_first_step=False,
        )

    def _launch(self, kernel: _Kernel, grads: Params) -> None:
        """Updates `self._params` and `self._moments`."""
        on_cpu = self._device.type == "cpu"
        found_inf = None
        if self._finite is not None:
            if not on_cpu:
                found_inf = (~self._finite).float()  # The kernel skips the update, with no wait for it.
            elif not self._finite:
                return
        # A CPU copies a few parameters at a time, and updates them while they are in its cache.
        in_chunks = on_cpu and not self._in_place
        chunks = tree.chunks_by_size(grads, GROUP_BYTES) if in_chunks else [list(grads)]
        for chunk in chunks:
            for (decay, lr, _), names in self._by_settings(chunk, grads).items():
                operands = self._operands(names, grads)
                kernel(*operands, lr=lr, weight_decay=decay, maximize=False, found_inf=found_inf)
                del operands  # The gradients are freed before the next copies are made.

    def _hyperparameter(self, entry: str, name: str) -> float:
        return float(host_copies.read(self._state[entry]["hyper"][name]))

    def _by_settings(self, names: list[str], grads: Params) -> dict[tuple, list[str]]:
        """The names by (weight decay, learning rate, dtype), which one call of a kernel has in common."""
        decayed = self._state["weight_decay"]["mask"] if "weight_decay" in self._stages else ()
        multiplied = self._state["multipliers"]["hyper"] if "multipliers" in self._stages else ()
        decay = self._hyperparameter("weight_decay", "decay") if decayed else 0.0
        lr = float(self._lr)
        grouped = collections.defaultdict(list)
        for name in names:
            own_decay = decay if name in decayed else 0.0
            multiplier = self._hyperparameter("multipliers", name) if name in multiplied else 1.0
            grouped[own_decay, lr * multiplier, grads[name].dtype].append(name)
        return grouped

    def _operands(self, names: list[str], grads: Params) -> list[list[Tensor]]:
        """A kernel's lists: the parameters, the gradients, and each moment.

        The kernels read memory in order whatever the strides, so all lists take the parameters' layout.
        """
        holders = [self._params, *self._moments.values()]
        if not self._in_place:
            for holder in holders:
                holder.update(tree.clone({name: holder[name] for name in names}))
        operands: list[list[Tensor]] = [[] for _ in range(len(holders) + 1)]
        for name in names:
            tensors = [holder[name] for holder in holders]
            tensors.insert(1, grads.pop(name))
            if not all(x.is_contiguous() and x.dtype == tensors[0].dtype for x in tensors):
                tensors = self._laid_out_alike(name, tensors, holders)
            for operand, tensor in zip(operands, tensors, strict=True):
                operand.append(tensor)
        return operands

    def _laid_out_alike(self, name: str, tensors: list[Tensor], holders: list[Params]) -> list[Tensor]:
        """One parameter's operands in its layout and dtype. Any copies replace the tensors in `holders`."""
        like = tensors[0]
        param, gradient, *moments = (tree.laid_out_as(like, x.to(like.dtype)) for x in tensors)
        for holder, tensor in zip(holders, (param, *moments), strict=True):
            holder[name] = tensor
        # A column-major matrix is passed as its transpose, which is a view.
        return [x if x.is_contiguous() else x.T for x in (param, gradient, *moments)]


def _without_derivative(scheduled: Tensor) -> Tensor:
    if isinstance(scheduled, Tensor) and scheduled.requires_grad:
        raise InvalidArgument(
            "A schedule uses a tensor that requires a gradient and is not in the state. Differentiate the "
            "step with torch.func.grad, or set the state's hyperparameter before each step."
        )
    return scheduled
