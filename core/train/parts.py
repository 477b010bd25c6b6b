"""The parts that a train step is composed of, ours or a task's own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from core import tree
from core.data import Batch
from core.distributed import shards
from core.errors import InvalidArgument, suggest
from core.metrics import Term, Terms
from core.optim import Clock, apply_gradients, fused
from core.optim.applying import with_missed
from core.optim.groups import current_rates, members
from core.optim.transforms import clip_factor
from core.state import State, device_of, replace
from core.task import Average, Loss, Task
from core.train import precision
from core.train.agreement import running_statistics
from core.train.compiling import CompiledGradients, compiled
from core.train.gradients import Gradients, make_gradient_fn
from core.train.initial import own_parts, trainable_names
from core.train.layout import layout_of
from core.tree import Params, Tree

TrainStep: TypeAlias = Callable[[State, Any], tuple[State, dict[str, Tensor]]]
"""(state, a batch or a sequence of micro-batches) → (state, metrics)."""
GradientFn: TypeAlias = Callable[[State, Sequence[Batch]], Gradients]
_PROPOSED = ("params", "buffers", "opt", "ema", "extras", "epoch_loss")


class StepParts:
    """What `Task.make_step` is given. No method changes its arguments. The usual step is:

        found = gradients(state, batches)  # gradients = parts.gradient_fn(), made once.
        return parts.finish(state, parts.update(state, found), found)

    The core seeds torch's generators around a step, and advances the counts of steps and batches after it.

    Args:
        functional: Takes gradients with `torch.func`, for a step that will be vmapped.
        backend: The `torch.compile` backend, if the recipe compiles.

    Attributes:
        layout: What each process holds only a part of.
        objectives: For each gradient function so far, the task with its loss, and what it differentiates.
    """

    def __init__(self, task: Task, *, functional: bool = False, backend: str = "inductor") -> None:
        self.task = task
        self.objectives: list[tuple[Task, list[str]]] = []
        self._trainable = trainable_names(task)
        self.layout = layout_of(task, self._trainable)
        self._functional, self._backend = functional, backend
        self._compiles = task.recipe.compile and not functional

    def gradient_fn(self, loss: Loss | None = None, group: str = "") -> GradientFn:
        """(state, micro-batches) → `Gradients` of their mean loss over all processes, with no loss scale.

        Augmentation, mixed precision, recomputation and compilation are as the recipe has them.

        Args:
            loss: In place of the task's.
            group: One of the optimiser's `optim.partition`. Only its parameters get gradients, and updates.
        """
        task = self.task.with_loss(loss) if loss else self.task
        names = self._members(group) if group else self._trainable
        self.objectives.append((task, names))
        if self._compiles:
            return CompiledGradients(task, names, self._backend)
        return make_gradient_fn(task, functional=self._functional, names=names)

    def _members(self, group: str) -> list[str]:
        shapes = self.task.blueprint.shapes()["params"]
        groups = members(self.task.optimizer.init({name: shapes[name] for name in self._trainable}))
        if group not in groups:
            raise InvalidArgument(f"The optimiser has no group {group!r}.{suggest(group, groups)}")
        return groups[group]

    def clock(self, state: State, batches: int = 1) -> Clock:
        """The clock of an update from `state` over so many micro-batches, on the state's device."""
        return self._host_clock(state, batches).to(device_of(state))

    def _host_clock(self, state: State, batches: int) -> Clock:
        return self.task.recipe.clock(state["step"], state["batches"] + (batches - 1))

    def clip(self, state: State, grads: Params) -> Params:
        """The gradients, within the recipe's `clip_norm`. `update` does this."""
        clipped = dict(grads)
        self._clip(clipped, state["opt"])
        return clipped

    def update(self, state: State, found: Gradients, grads: Params | None = None) -> State:
        """The state after clipping and the optimiser, with the buffers and extras that `found` has.

        Args:
            grads: In place of those of `found`, for the same parameters.
        """
        grads = found.grads if grads is None else grads
        if grads.keys() != found.grads.keys():
            raise InvalidArgument(
                f"The gradients differ in their names: {sorted(grads.keys() ^ found.grads)}."
            )
        return self._optimize(
            _after_passes(state, found), dict(grads), found.unused, self._host_clock(state, found.batches)
        )

    def average(self, state: State, batches: int = 1) -> State:
        """The state with its moving average (EMA) advanced, if the recipe has one. `finish` does this."""
        return self._average(state, self._host_clock(state, batches))

    def is_finite(self, *found: Gradients) -> Tensor:
        """Whether every loss, gradient and running statistic is finite, as a scalar on the device."""
        each = [_is_forward_finite(x.terms, x.buffers) & x.norm.isfinite() for x in found]
        return torch.stack(each).all()

    def finish(self, old: State, new: State, *found: Gradients) -> tuple[State, dict[str, Tensor]]:
        """Ends a step from `old`: the result is `new` with its average advanced, and the step's metrics.

        Unless all of `found` are finite, it is `old` instead, with only counters and the loss scale changed.
        Where several have a metric of one name, the first's is reported.
        """
        if not found:
            raise InvalidArgument(
                "finish needs the gradients that the step took, to check that they are finite."
            )
        terms = {name: term for x in reversed(found) for name, term in x.terms.items()}
        forward_finite = torch.stack([_is_forward_finite(x.terms, x.buffers) for x in found]).all()
        new = self._average(new, self._host_clock(old, found[0].batches))
        old = replace(old, opt=with_missed(old["opt"], [name for x in found for name in x.unused]))
        new = replace(new, opt=with_missed(new["opt"], [name for x in found for name in x.unused]))
        changes, metrics = self._conclude(
            old, new, terms, found[0].norm, forward_finite, self.is_finite(*found)
        )
        return replace(old, **changes), metrics

    def usual_step(self, *, donate: bool = False) -> TrainStep:
        """`finish` after `update`, compiled if the recipe says so. It frees each gradient once it is used.

        Args:
            donate: Updates the old state's tensors in place, where the optimiser has a fused kernel.
        """
        gradients = self.gradient_fn()
        is_one_graph = self._compiles and not self.layout  # A layout's update stops to communicate.
        whole = compiled(self._apply, backend=self._backend, fullgraph=True) if is_one_graph else None

        def step(state: State, micro_batches: Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
            found = gradients(state, micro_batches)
            passed, clock = _after_passes(state, found), self._host_clock(state, found.batches)
            if found.unused:
                state = replace(state, opt=passed["opt"])
            operands = (state, passed, found.grads, found.terms, found.unused)
            if whole and not found.unused:  # Each set of those would be compiled anew.
                changes, metrics = whole(*operands, clock.to(device_of(state)), False)
            else:
                # What the forward pass wrote to parameters could not be taken back from the old ones.
                changes, metrics = self._apply(*operands, clock, donate and not found.written)
            return replace(state, **changes), metrics

        return step

    def _apply(
        self,
        old: State,
        passed: State,
        grads: Params,
        terms: Terms,
        unused: tuple[str, ...],
        clock: Clock,
        in_place: bool,
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        norm = shards.global_norm(grads, self.layout.params)
        forward_finite = _is_forward_finite(terms, passed["buffers"])
        finite = forward_finite & (norm < math.inf)
        new = self._optimize(passed, grads, unused, clock, finite if in_place else None)
        if in_place and self._fuses(passed, unused):
            new = replace(new, buffers=tree.select(finite, new["buffers"], old["buffers"]))
            old = replace(old, buffers=new["buffers"])
            self._average_in_place(new, clock, finite)
        else:
            new = self._average(new, clock)
        return self._conclude(old, new, terms, norm, forward_finite, finite)

    def _clip(self, grads: Params, opt: Tree) -> None:
        """Replaces the dict's gradients by clipped ones."""
        clipped = opt["clip"]["mask"] if self.task.recipe.clip_norm else ()
        if names := [name for name in clipped if name in grads]:
            norm = shards.global_norm({name: grads[name] for name in names}, self.layout.params)
            tree.rescale(grads, clip_factor(norm, opt), names)

    def _fuses(self, state: State, unused: tuple[str, ...]) -> bool:
        trainable = {name: state["params"][name] for name in self._trainable}
        return not unused and fused.can_fuse(self.task.optimizer, state["opt"], trainable)

    def _optimize(
        self, state: State, grads: Params, unused: tuple[str, ...], clock: Clock, finite: Tensor | None = None
    ) -> State:
        """It uses up `grads`. Given `finite`, it may write to the state's tensors if that holds."""
        self._clip(grads, state["opt"])
        cuts, fuses = (
            {n: cut for n, cut in self.layout.moments.items() if n in grads},
            self._fuses(state, unused),
        )
        grads.update(own_parts(grads, cuts))
        operands = (self.task.optimizer, grads, state["opt"], own_parts(state["params"], cuts))
        if fuses:
            params, opt = fused.apply(*operands, clock, finite=finite)
        else:
            params, opt = apply_gradients(*operands, clock.to(device_of(state)), unused)
        if cuts:
            wholes = {name: state["params"][name] for name in cuts}
            wholes = wholes if fuses and finite is not None else tree.map_leaves(torch.empty_like, wholes)
            shards.share_parts({name: params[name] for name in cuts}, wholes, cuts)
            params |= wholes
        return replace(state, params=params, opt=opt)

    def _average(self, state: State, clock: Clock) -> State:
        if (average := self.task.recipe.average) is None:
            return state
        weight, ema = _share_of_new(average, state, clock), state["ema"]
        params = tree.lerp(ema["params"], state["params"], weight)
        return replace(
            state, ema={"params": params, "buffers": tree.lerp(ema["buffers"], state["buffers"], weight)}
        )

    def _average_in_place(self, state: State, clock: Clock, finite: Tensor) -> None:
        if average := self.task.recipe.average:
            weight = _share_of_new(average, state, clock) * finite
            averages = state["ema"]["params"] | state["ema"]["buffers"]
            tree.lerp_in_place(averages, state["params"] | state["buffers"], weight)

    def _conclude(
        self,
        old: State,
        new: State,
        terms: Terms,
        norm: Tensor,
        forward_finite: Tensor,
        finite: Tensor,
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The entries of `old` that the step changes, and its metrics."""
        loss = {"total": terms["loss"].total, "size": terms["loss"].size}
        new = replace(new, epoch_loss=tree.add(old["epoch_loss"], loss))
        totals, sizes = torch.stack([x for term in terms.values() for x in term]).view(-1, 2).unbind(1)
        metrics = dict(zip(terms, Term(totals, sizes).mean().float().unbind(), strict=True))
        metrics |= {"grad_norm": norm} | current_rates(new["opt"])
        bad = withheld = ~finite
        if old["loss_scale"]:
            metrics["loss_scale"] = old["loss_scale"]["scale"]
            # An overflow is routine for as long as a smaller scale might cure it.
            bad = bad & (~forward_finite | (old["loss_scale"]["scale"] <= precision.MIN_SCALE))

        proposed = {name: entry for name, entry in new.items() if name in _PROPOSED}
        growth_interval = self.task.recipe.scale_growth_interval
        changes = tree.select(finite, proposed, old) | {
            "loss_scale": precision.update_loss_scale(old["loss_scale"], finite, growth_interval),
            "skipped": old["skipped"] + withheld,
            "bad_steps": (old["bad_steps"] + bad) * withheld,
        }
        return changes, metrics


def _after_passes(state: State, found: Gradients) -> State:
    """The state with what the forward passes changed."""
    return replace(
        state,
        params=state["params"] | found.written,
        buffers=found.buffers,
        extras=state["extras"] if found.extras is None else found.extras,
        opt=with_missed(state["opt"], found.unused),
    )


def _share_of_new(average: Average, state: State, clock: Clock) -> Tensor:
    """1 − decay. The schedule counts the updates that were applied, which only the device knows."""
    if tree.is_traced():  # Otherwise a scalar of the host's can meet the device's as it is.
        clock = clock.to(device_of(state))
    applied = Clock(clock.step - state["skipped"], clock.batch, clock.epoch)
    return 1 - average.schedule(torch.full_like(clock.step, average.decay), applied).to(
        device_of(state), non_blocking=True
    )


def _is_forward_finite(terms: Terms, buffers: Params) -> Tensor:
    values = torch.cat([x.flatten() for x in (terms["loss"].total, *running_statistics(buffers).values())])
    return torch.linalg.vector_norm(values, math.inf) < math.inf  # Fewer kernels than `isfinite` takes.
