"""The parts that a train step is composed of, and the usual way to compose them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from core import tree
from core.data import Batch
from core.distributed import shards
from core.errors import InvalidArgument, suggest
from core.metrics import Terms
from core.optim import Clock
from core.optim.applying import with_missed
from core.optim.groups import members
from core.state import State, device_of, replace
from core.task import Loss, Task
from core.train.committing import commit, is_forward_finite
from core.train.compiling import CompiledGradients, compiled
from core.train.ema import update_ema, update_ema_in_place
from core.train.gradients import GradientFn, Gradients, make_gradient_fn
from core.train.initial import trainable_names
from core.train.layout import layout_of
from core.train.updating import Updater
from core.tree import Params, Tree

TrainStep: TypeAlias = Callable[[State, Any], tuple[State, dict[str, Tensor]]]
"""(state, a batch or a sequence of micro-batches) → (state, metrics)."""


class StepParts:
    """What `Task.make_step` is given. No method changes its arguments. The usual step amounts to:

        found = gradients(state, batches)  # gradients = parts.gradient_fn(), made once.
        return parts.finish(state, parts.update(state, found), found)

    The core seeds torch's generators around a step, and advances the counts of steps and batches after it.

    Args:
        functional: Takes gradients with `torch.func`, for a step that will be vmapped.
        backend: The `torch.compile` backend, if the recipe compiles.

    Attributes:
        layout: Which tensors are sharded across processes.
        objectives: For each `gradient_fn` so far, the task with its loss, and the names of the parameters
            that it differentiates.
    """

    def __init__(self, task: Task, *, functional: bool = False, backend: str = "inductor") -> None:
        self.task = task
        self.objectives: list[tuple[Task, list[str]]] = []
        self._trainable = trainable_names(task)
        self.layout = layout_of(task, self._trainable)
        self._updater = Updater(task, self._trainable, self.layout)
        self._functional = functional
        self._backend = backend
        self._compiles = task.recipe.compile and not functional

    def gradient_fn(self, loss: Loss | None = None, group: str = "") -> GradientFn:
        """Builds (state, micro-batches) → the `Gradients` of their mean loss over all processes.

        Augmentation, mixed precision, recomputation and compilation are as the recipe has them. float16's
        loss scale is already divided out of the result.

        Args:
            loss: In place of the task's.
            group: One of the optimiser's `optim.partition`. Only its parameters get gradients, and updates.
        """
        task = self.task.with_loss(loss) if loss else self.task
        names = self._group_members(group) if group else self._trainable
        self.objectives.append((task, names))
        if self._compiles:
            return CompiledGradients(task, names, self._backend)
        return make_gradient_fn(task, functional=self._functional, names=names)

    def clock(self, state: State, batches: int = 1) -> Clock:
        """The clock of an update from `state` over so many micro-batches, on the state's device."""
        return self._host_clock(state, batches).to(device_of(state))

    def clip(self, state: State, grads: Params) -> Params:
        """The gradients, scaled down to the recipe's `clip_norm`. `update` does this."""
        clipped = dict(grads)
        self._updater.clip(clipped, state["opt"])
        return clipped

    def update(self, state: State, found: Gradients, grads: Params | None = None) -> State:
        """The state after clipping and the optimiser, with the buffers and extras that `found` has.

        Args:
            grads: In place of those of `found`, for the same parameters.
        """
        if grads is None:
            grads = found.grads
        if grads.keys() != found.grads.keys():
            differing = sorted(grads.keys() ^ found.grads.keys())
            raise InvalidArgument(f"The gradients differ in their names: {differing}.")
        after_forward = _with_forward_results(state, found)
        clock = self._host_clock(state, found.batches)
        return self._updater.apply(after_forward, dict(grads), found.unused, clock)

    def average(self, state: State, batches: int = 1) -> State:
        """The state with its EMA advanced, if the recipe has one. `finish` does this."""
        return update_ema(self.task.recipe.average, state, self._host_clock(state, batches))

    def is_finite(self, *found: Gradients) -> Tensor:
        """Whether every loss, gradient and running statistic is finite, as a scalar on the device."""
        flags = [is_forward_finite(each.terms, each.buffers) & each.norm.isfinite() for each in found]
        return torch.stack(flags).all()

    def finish(self, old: State, new: State, *found: Gradients) -> tuple[State, dict[str, Tensor]]:
        """Ends a step that went from `old` to `new`.

        Args:
            found: Every gradient that the step took. Where several have a metric of one name, the first's
                is reported.

        Returns:
            The next state and the step's metrics. If all of `found` are finite, the state is `new` with its
            EMA advanced. Otherwise it is `old`, with only counters and the loss scale changed.
        """
        if not found:
            raise InvalidArgument(
                "finish needs the gradients that the step took, to check that they are finite."
            )
        terms: Terms = {}
        for each in reversed(found):
            terms |= each.terms
        forward_finite = torch.stack([is_forward_finite(each.terms, each.buffers) for each in found]).all()
        new = update_ema(self.task.recipe.average, new, self._host_clock(old, found[0].batches))

        # `commit` chooses between the two states leaf by leaf, so they need the same entries.
        unused = [name for each in found for name in each.unused]
        old = replace(old, opt=with_missed(old["opt"], unused))
        new = replace(new, opt=with_missed(new["opt"], unused))
        grad_norm = found[0].norm
        finite = self.is_finite(*found)
        changes, metrics = commit(self.task.recipe, old, new, terms, grad_norm, forward_finite, finite)
        return replace(old, **changes), metrics

    def usual_step(self, *, donate: bool = False) -> TrainStep:
        """`finish` after `update`, compiled if the recipe says so. It frees each gradient once it is used.

        Args:
            donate: Updates the old state's tensors in place, where the optimiser has a fused kernel.
        """
        gradients = self.gradient_fn()
        compiled_update = None
        if self._compiles and not self.layout:  # A sharded update stops to communicate.
            compiled_update = compiled(self._update_and_finish, backend=self._backend, fullgraph=True)

        def step(state: State, micro_batches: Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
            found = gradients(state, micro_batches)
            after_forward = _with_forward_results(state, found)
            clock = self._host_clock(state, found.batches)
            if found.unused:  # As in `finish`, both states need the entries that count missed updates.
                state = replace(state, opt=after_forward["opt"])

            # Each new set of unused parameters would need a graph of its own, so such a step stays eager.
            if compiled_update and not found.unused:
                update = compiled_update
                clock = clock.to(device_of(state))
                in_place = False
            else:
                update = self._update_and_finish
                # A skipped step must also undo what the forward pass wrote, which needs the old parameters.
                in_place = donate and not found.written
            changes, metrics = update(
                state, after_forward, found.grads, found.terms, found.unused, clock, in_place
            )
            return replace(state, **changes), metrics

        return step

    def _update_and_finish(
        self,
        old: State,
        after_forward: State,
        grads: Params,
        terms: Terms,
        unused: tuple[str, ...],
        clock: Clock,
        in_place: bool,
    ) -> tuple[dict[str, Tree], dict[str, Tensor]]:
        """The usual step after its backward pass, with `commit`'s result. It empties `grads`."""
        recipe = self.task.recipe
        grad_norm = shards.global_norm(grads, self.layout.params)
        forward_finite = is_forward_finite(terms, after_forward["buffers"])
        finite = forward_finite & (grad_norm < math.inf)

        if in_place and self._updater.can_fuse(after_forward, unused):
            # The old values are about to be overwritten, so each write checks `finite` for itself.
            new = self._updater.apply(after_forward, grads, unused, clock, in_place_if=finite)
            buffers = tree.select(finite, new["buffers"], old["buffers"])
            new = replace(new, buffers=buffers)
            old = replace(old, buffers=buffers)
            update_ema_in_place(recipe.average, new, clock, finite)
        else:
            new = self._updater.apply(after_forward, grads, unused, clock)
            new = update_ema(recipe.average, new, clock)
        return commit(recipe, old, new, terms, grad_norm, forward_finite, finite)

    def _host_clock(self, state: State, batches: int) -> Clock:
        """An update over several micro-batches reads the clock at its last."""
        last_batch = state["batches"] + (batches - 1)
        return self.task.recipe.clock(state["step"], last_batch)

    def _group_members(self, group: str) -> list[str]:
        shapes = self.task.blueprint.shapes()["params"]
        groups = members(self.task.optimizer.init({name: shapes[name] for name in self._trainable}))
        if group not in groups:
            raise InvalidArgument(f"The optimiser has no group {group!r}.{suggest(group, groups)}")
        return groups[group]


def _with_forward_results(state: State, found: Gradients) -> State:
    """The state with what the forward passes changed: buffers, extras, and any parameter they wrote to."""
    return replace(
        state,
        params=state["params"] | found.written,
        buffers=found.buffers,
        extras=state["extras"] if found.extras is None else found.extras,
        opt=with_missed(state["opt"], found.unused),
    )
