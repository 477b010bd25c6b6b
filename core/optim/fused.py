"""SGD and Adam as torch's fused kernels: one pass over the weights, in place, with the finite check inside.

The kernels take their hyperparameters as numbers, so schedules are worked out on the host.
"""

import collections
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from core import mirror, tree
from core.optim.applying import GROUP_BYTES
from core.optim.schedules import Clock
from core.optim.transforms import Stage, Transform, stages_of, updated
from core.tree import Params, Tree

_FUSABLE = re.compile(r"((weight_decay )?(momentum|adam)|adam weight_decay) rate( multipliers)?")
_DTYPES = (torch.float32, torch.float64)


def can_fuse(optimizer: Transform, state: Tree, grads: Params) -> bool:
    """Whether `apply` computes what the optimiser's own `update` does, up to rounding."""
    first = next(iter(grads.values()))
    if tree.is_traced() or not (first.is_cpu or first.is_cuda):
        return False
    return all(x.dtype in _DTYPES for x in grads.values()) and _is_fusable(optimizer, state)


def _is_fusable(optimizer: Transform, state: Tree) -> bool:
    if groups := getattr(optimizer.update, "groups", None):
        return all(_is_fusable(each, state["groups"][name]["state"]) for name, each in groups.items())
    entries = " ".join(stage.entry for stage in stages_of(optimizer) or ())
    return bool(_FUSABLE.fullmatch(entries)) and not state.get("adam", {}).get("missed")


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
        finite: If given, the tensors of `params` and `state` are updated in place, and only if this holds.
            The state's scalars are new in any case.
    """
    groups = getattr(optimizer.update, "groups", None)
    if groups is None:
        return _Update(optimizer, state, params, clock, finite).run(grads)
    changed = dict(state["groups"])
    for name, transform in groups.items():
        if own := {member: grads.pop(member) for member in changed[name]["mask"] if member in grads}:
            params, inner = apply(transform, own, changed[name]["state"], params, clock, finite=finite)
            changed[name] = changed[name] | {"state": inner}
    return params, state | {"groups": changed}


class _Update:
    """One update of one chain."""

    def __init__(
        self, optimizer: Transform, state: Tree, params: Params, clock: Clock, finite: Tensor | None
    ) -> None:
        self._stages: Mapping[str, Stage] = {stage.entry: stage for stage in stages_of(optimizer) or ()}
        self._state, self._params, self._clock, self._finite = state, dict(params), clock, finite
        self._entry = "adam" if "adam" in self._stages else "momentum"
        kinds = ("mean", "square") if self._entry == "adam" else ("velocity",)
        self._moments = {kind: dict(state[self._entry][kind]) for kind in kinds}
        rate = state["rate"]
        self._rate = self._stages["rate"].schedule(mirror.read(rate["hyper"]["lr"]), clock) * mirror.read(
            rate["factor"]
        )

    def run(self, grads: Params) -> tuple[Params, Tree]:
        device = self._state["rate"]["current"].device
        changes: dict[str, Any] = dict(self._moments)
        if self._entry == "adam":
            changes["count"] = self._state["adam"]["count"] + 1
        kernel = self._adam(changes["count"].float()) if self._entry == "adam" else self._sgd()
        on_host, in_place = device.type == "cpu", self._finite is not None
        if not (in_place and on_host and not self._finite):
            skip = None if on_host or self._finite is None else (~self._finite).float()
            # A CPU copies a few parameters at a time, and updates them while they are in its cache.
            for run in tree.in_runs(grads, GROUP_BYTES) if on_host and not in_place else [list(grads)]:
                for (decay, rate, _), names in self._by_settings(run, grads).items():
                    kernel(*self._operands(names, grads), weight_decay=decay, lr=rate, found_inf=skip)
        state = updated(self._state, self._entry, **changes)
        return self._params, updated(state, "rate", current=self._rate.to(device, non_blocking=True))

    def _number(self, entry: str, name: str) -> float:
        return float(mirror.read(self._state[entry]["hyper"][name]))

    def _by_settings(
        self, names: list[str], grads: Params
    ) -> dict[tuple[float, float, torch.dtype], list[str]]:
        """The names by their decay, their rate and their type."""
        decayed = self._state["weight_decay"]["mask"] if "weight_decay" in self._stages else ()
        scaled = self._state["multipliers"]["hyper"] if "multipliers" in self._stages else ()
        decay, rate = self._number("weight_decay", "decay") if decayed else 0.0, float(self._rate)
        found = collections.defaultdict(list)
        for name in names:
            multiplier = self._number("multipliers", name) if name in scaled else 1.0
            found[decay if name in decayed else 0.0, rate * multiplier, grads[name].dtype].append(name)
        return found

    def _operands(self, names: list[str], grads: Params) -> list[list[Tensor]]:
        """The parameters, gradients and moments. The kernels read memory in order, whatever the strides."""
        params = {name: self._params[name] for name in names}
        written = []
        for holder in (self._params, *self._moments.values()):
            tensors = {name: tree.laid_out_as(x, holder[name].to(x.dtype)) for name, x in params.items()}
            holder.update(tree.clone(tensors) if self._finite is None else tensors)
            written.append([holder[name] for name in names])
        operands = [
            written[0],
            [tree.laid_out_as(params[name], grads.pop(name)) for name in names],
            *written[1:],
        ]
        return [[x if x.is_contiguous() else x.T for x in tensors] for tensors in operands]

    def _adam(self, count: Tensor) -> Any:
        is_decoupled = list(self._stages)[:2] == ["adam", "weight_decay"]
        kernel: Any = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
        beta1, beta2, eps = (self._number("adam", name) for name in ("b1", "b2", "eps"))

        def call(*lists: list[Tensor], **settings: Any) -> None:
            counts = [count] * len(lists[0])
            kernel(
                *lists,
                [],
                counts,
                beta1=beta1,
                beta2=beta2,
                eps=eps,
                amsgrad=False,
                maximize=False,
                **settings,
            )

        return call

    def _sgd(self) -> Any:
        stage = self._stages["momentum"]
        momentum = float(
            stage.schedule(mirror.read(self._state["momentum"]["hyper"]["momentum"]), self._clock)
        )
        # Given 0, the kernel would not store the gradient as the velocity. This is far below any rounding.
        momentum = momentum or 1e-25
        kernel: Any = torch._fused_sgd_

        def call(*lists: list[Tensor], **settings: Any) -> None:
            fixed: dict[str, Any] = {"dampening": 0.0, "maximize": False, "is_first_step": False}
            kernel(*lists, momentum=momentum, nesterov=stage.nesterov, **fixed, **settings)

        return call
