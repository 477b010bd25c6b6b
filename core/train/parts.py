"""The parts that every train step is composed of."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from core import distributed, tree
from core.data import Batch
from core.distributed import shards
from core.errors import InvalidArgument, suggest
from core.metrics import Term, Terms, add_terms, sum_terms_over_ranks
from core.optim import Clock, apply_gradients, chain
from core.optim.applying import with_missed
from core.optim.fused import Fused
from core.optim.groups import current_rates, members
from core.optim.transforms import clip_factor
from core.state import State, device_of, replace
from core.task import Context, Loss, Task
from core.train import objective, precision
from core.train.gradients import GradientFn, Gradients, make_gradient_fn, with_fixed_size
from core.train.initial import own_parts, trainable_names
from core.train.layer_norms import layer_norms
from core.train.layout import layout_of
from core.tree import Params

# The entries of the state that keep their old values in a skipped step.
_SKIPPABLE = ("params", "buffers", "opt", "ema", "extras", "epoch_loss")


class StepParts:
    """What `Task.make_step` is given. `core.train.step.usual_step` shows how the parts fit together.

    No method changes its arguments, and each can be differentiated and vmapped. The core seeds the global
    generators around a step, and advances the counts of steps and batches after it.

    Args:
        backend: The `torch.compile` backend, if the recipe compiles.
        donate: For the usual step alone: lets `update` and `finish` reuse the memory of their arguments.
        by_layer: Adds `layer_norms` to the metrics. It cannot go with `donate`.

    Attributes:
        layout: Which tensors are sharded across processes.
    """

    def __init__(
        self, task: Task, *, backend: str = "inductor", donate: bool = False, by_layer: bool = False
    ) -> None:
        self._by_layer = by_layer
        self.task = task
        self._trainable = trainable_names(task)
        self.layout = layout_of(task, self._trainable)
        self._backend = backend
        self._donate = donate
        self._fused = Fused(task.optimizer)
        self._chain = chain(task.optimizer)

    def gradient_fn(self, loss: Loss | None = None, group: str = "") -> GradientFn:
        """Builds (state, micro-batches) → the `Gradients` of their mean loss over all processes.

        Augmentation, mixed precision, recomputation and compilation are as the recipe has them. float16's
        loss scale is already divided out of the result.

        Args:
            loss: In place of the task's.
            group: One of the optimiser's `optim.partition`. Only its parameters get gradients, and updates.
        """
        names = self._group_members(group) if group else self._trainable
        backend = self._backend if self.task.recipe.compile else None
        return make_gradient_fn(self.task, loss=loss, names=names, backend=backend, is_plain=self._donate)

    def prepare(self, state: State, batches: Sequence[Batch]) -> list[tuple[Batch, Context]]:
        """Each micro-batch as a loss would be given it: augmented, in the model's dtype, with its context."""
        return [
            objective.prepare(self.task, replace(state, batches=state["batches"] + number), batch)
            for number, batch in enumerate(batches)
        ]

    def own_gradients(self, state: State, batches: Sequence[Batch], sums: Params, terms: Terms) -> Gradients:
        """`Gradients` for `update` and `finish`, from gradients that the step has worked out by itself.

        Args:
            sums: By parameter name, the sum over this process's examples in all of `batches`.
            terms: The metrics of those examples. The result is the sum over all processes, divided by the
                size of the term "loss".
        """
        objective.check_terms(terms)
        unknown = sums.keys() - set(self._trainable)
        if unknown:
            raise InvalidArgument(f"The gradients {sorted(unknown)} are not of parameters that train.")
        cuts = self.layout.params
        terms = with_fixed_size(state, sum_terms_over_ranks(add_terms({}, terms)))
        totals = {name: x if name in cuts else distributed.all_reduce(x) for name, x in sums.items()}
        size = terms["loss"].size
        grads = tree.multiply(totals, Term(torch.ones_like(size), size).mean())
        return Gradients(grads, terms, state["buffers"], batches=len(batches), cuts=cuts)

    def clock(self, state: State, batches: int = 1) -> Clock:
        """The clock of an update from `state` over so many micro-batches, on the state's device."""
        return self._host_clock(state, batches).to(device_of(state))

    def clip(self, state: State, grads: Params) -> Params:
        """The gradients, scaled down to the recipe's `clip_norm`. `update` does this."""
        clipped = dict(grads)
        self._clip(clipped, state)
        return clipped

    def update(self, state: State, found: Gradients, grads: Params | None = None) -> State:
        """The state after clipping and the optimiser, with the buffers and extras that `found` has.

        Args:
            grads: In place of those of `found`, for the same parameters.
        """
        if grads is None:
            grads = found.grads if self._donate else dict(found.grads)
            norm = found.norm
        elif grads.keys() == found.grads.keys():
            grads = dict(grads)
            norm = None
        else:
            differing = sorted(grads.keys() ^ found.grads.keys())
            raise InvalidArgument(f"The gradients differ in their names: {differing}.")
        self._clip(grads, state, norm)

        state = replace(
            state,
            params=state["params"] | found.written,
            buffers=found.buffers,
            extras=state["extras"] if found.extras is None else found.extras,
            opt=with_missed(state["opt"], found.unused),
        )
        return self._optimize(state, found, grads)

    def average(self, state: State, batches: int = 1) -> State:
        """The state with its EMA advanced, if the recipe has one. `finish` does this."""
        return self._average(state, batches, None)

    def is_finite(self, *found: Gradients) -> Tensor:
        """Whether every loss, gradient and running statistic is finite, as a scalar on the device."""
        return functools.reduce(operator.and_, [each.is_finite for each in found])

    def finish(self, old: State, new: State, *found: Gradients) -> tuple[State, dict[str, Tensor]]:
        """Ends a step that went from `old` to `new`.

        The choice between them is made in tensor operations, since an `if` would wait for the device.

        Args:
            found: Every gradient that the step took. Where several have a metric of one name, the first's
                is reported.

        Returns:
            The next state and the step's metrics. If all of `found` are finite, the state is `new` with its
            EMA advanced. Otherwise it is `old`, with only counters and the loss scale changed.
        """
        if not found:
            raise InvalidArgument("finish needs the step's gradients, to check that they are finite.")
        terms: Terms = {}
        for each in reversed(found):
            terms |= each.terms
        metrics = {name: term.mean().float() for name, term in terms.items()}
        metrics |= {"grad_norm": found[0].norm} | current_rates(new["opt"])
        if self._by_layer:
            metrics |= layer_norms(old["params"], new["params"], found)

        # The two states need the same entries for counting missed updates.
        unused = [name for each in found for name in each.unused]
        old = replace(old, opt=with_missed(old["opt"], unused))
        epoch_loss = {name: x + getattr(terms["loss"], name) for name, x in old["epoch_loss"].items()}
        new = replace(new, opt=with_missed(new["opt"], unused), epoch_loss=epoch_loss)
        finite = self.is_finite(*found)
        state = replace(old, **tree.select(finite, {k: x for k, x in new.items() if k in _SKIPPABLE}, old))
        state = self._average(state, found[0].batches, finite)

        if tree.on_host(finite) and finite and not (old["loss_scale"] or old["bad_steps"]):
            return state, metrics  # Nothing below would change.
        is_skipped = ~finite
        is_bad = is_skipped  # A streak of bad steps ends the run as diverged.
        if old["loss_scale"]:
            metrics["loss_scale"] = old["loss_scale"]["scale"]
            forward_finite = functools.reduce(operator.and_, [each.is_forward_finite for each in found])
            # An overflow that a smaller loss scale might cure is routine.
            is_bad = is_skipped & ~(forward_finite & (old["loss_scale"]["scale"] > precision.MIN_SCALE))
            interval = self.task.recipe.scale_growth_interval
            state["loss_scale"] = precision.update_loss_scale(old["loss_scale"], finite, interval)
        # Each flag counts as 0 or 1, so a step that is not skipped resets the streak.
        state["skipped"] = old["skipped"] + is_skipped
        state["bad_steps"] = (old["bad_steps"] + is_bad) * is_skipped
        return state, metrics

    def _clip(self, grads: Params, state: State, norm: Tensor | None = None) -> None:
        """Replaces the dict's gradients by clipped ones. `norm` is that of them all, if it is known."""
        mask = state["opt"]["clip"]["mask"] if self.task.recipe.clip_norm else ()
        names = [name for name in mask if name in grads]
        if not names:
            return
        if norm is None or len(names) < len(grads):
            norm = shards.global_norm({name: grads[name] for name in names}, self.layout.params)
        tree.rescale(grads, clip_factor(norm, state["opt"]), names)

    def _optimize(self, state: State, found: Gradients, grads: Params) -> State:
        """Applies the optimiser, by torch's fused kernels where they compute the same. It empties `grads`."""
        # A donated state is overwritten before `finish` can choose, so the kernel itself has to.
        in_place_if = found.is_finite if self._donate else None
        clock = self._host_clock(state, found.batches)
        # With `Recipe.shard_optimizer`, each process updates only its own shard of these parameters.
        cuts = {name: cut for name, cut in self.layout.moments.items() if name in grads}
        params = state["params"]
        if cuts:
            grads.update(own_parts(grads, cuts))
            params = own_parts(params, cuts)
        opt_state = dict(state["opt"])
        clipping = {"clip": opt_state.pop("clip")} if self.task.recipe.clip_norm else {}

        is_plain = in_place_if is not None or not tree.is_differentiated(grads, params, opt_state)
        if is_plain and not found.unused and self._fused.takes(opt_state, grads):
            params, opt_state = self._fused.apply(grads, opt_state, params, clock, finite=in_place_if)
        else:
            in_place_if = None
            clock = clock.to(device_of(state))
            params, opt_state = apply_gradients(self._chain, grads, opt_state, params, clock, found.unused)

        if cuts:  # Every process needs the whole parameters again.
            gathered = {name: state["params"][name] for name in cuts}
            if in_place_if is None:
                gathered = tree.map_leaves(torch.empty_like, gathered)
            shards.all_gather_into({name: params[name] for name in cuts}, gathered, cuts)
            params |= gathered
        return replace(state, params=params, opt=clipping | opt_state)

    def _average(self, state: State, batches: int, only_if: Tensor | None) -> State:
        """e ← e + (1 − decay) · (θ − e) for parameters and buffers, unless the scalar `only_if` is false."""
        ema = self.task.recipe.average
        if ema is None:
            return state
        clock = self._host_clock(state, batches)
        device = device_of(state)
        if tree.is_traced():  # Only eager operators accept a host scalar beside a device tensor.
            clock = clock.to(device)
        # The decay's schedule counts only the steps that were not skipped.
        applied_clock = clock._replace(step=clock.step - state["skipped"])
        decay = ema.schedule(torch.zeros_like(clock.step) + ema.decay, applied_clock)
        weight = 1 - decay.to(device, non_blocking=True)
        if only_if is not None:
            weight = weight * only_if
        averages = state["ema"]
        if self._donate:
            tree.lerp_in_place(
                averages["params"] | averages["buffers"], state["params"] | state["buffers"], weight
            )
            return state
        params = tree.lerp(averages["params"], state["params"], weight)
        buffers = tree.lerp(averages["buffers"], state["buffers"], weight)
        return replace(state, ema={"params": params, "buffers": buffers})

    def _host_clock(self, state: State, batches: int) -> Clock:
        """An update over several micro-batches reads the clock at its last."""
        step, batch = objective.counts(state)
        return self.task.recipe.clock(step, batch + (batches - 1))

    def _group_members(self, group: str) -> list[str]:
        shapes = self.task.blueprint.shapes()["params"]
        groups = members(self.task.optimizer.init({name: shapes[name] for name in self._trainable}))
        if group not in groups:
            raise InvalidArgument(f"The optimiser has no group {group!r}.{suggest(group, groups)}")
        return groups[group]
