"""The pure train step: one optimiser update, from one batch or from several micro-batches."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from core import distributed, rng, tree
from core.data import Batch
from core.errors import InvalidArgument
from core.isolation import isolated, torch_defaults
from core.model.transformed import Transformed
from core.state import State, check_same_structure, device_of, replace
from core.task import Task, TrainStep
from core.torch_internals import never_compiled, outside_transforms, underlying
from core.train.compiling import can_record
from core.train.layer_norms import MEASURES
from core.train.parts import StepParts
from core.train.per_example import inside_step
from core.train.recording import Recorded
from core.train.sampled import with_sampling

_SMALL_MODEL_PARAMETERS = 2**20


def usual_step(parts: StepParts) -> TrainStep:
    """The step of a task that has no `make_step`. One that has is written in the same way."""
    gradient_of_loss = parts.gradient_fn(parts.task.loss)

    def step(state: State, batches: Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        # Forward and backward: the gradient of the mean loss, over all micro-batches and processes.
        found = gradient_of_loss(state, batches)
        # Clipping, then the optimiser.
        updated = parts.update(state, found)
        # Keeps the update if all was finite, advances the EMA, and reports the loss's terms.
        new_state, metrics = parts.finish(state, updated, found)
        return new_state, metrics

    return step


def make_train_step(task: Task, *, backend: str = "inductor", donate: bool = False) -> TrainStep:
    """Builds `step(state, batch) -> (state, metrics)`: the task's own step, or else `usual_step`.

    The step is a pure function. It changes neither argument, and neither the global generators nor the
    caller's autocast reach it. It runs under `torch.func.vmap`, and autograd and `torch.func` differentiate
    it in any floating tensor of the state or the batch.

    Given a list of batches, it accumulates their gradients and makes one update. If the loss or gradient is
    not finite, only counters and the loss scale change.

    The metrics are scalar tensors: the mean of each of the loss's terms, "grad_norm" (before
    clipping), "lr", and under float16 "loss_scale".

    Args:
        backend: The `torch.compile` backend, if the recipe compiles.
        donate: Lets the step write the new state into the old one's memory, with the same numbers. The old
            state, and whatever shares its tensors, must not be used again, so no derivative can be taken.
            SGD, Adam and AdamW do so, unless the task has a step of its own.
    """
    counted_step = make_unseeded_step(task, backend=backend, donate=donate)
    dtype = task.blueprint.default_dtype
    whole = None
    if task.recipe.compile and can_record(task) and is_small(task) and not (task.make_step or task.sampled):
        whole = Recorded(make_unseeded_step(task), backend=backend, fallback="The update is not compiled.")

    def step(state: State, batch: Batch | Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        batches = _micro_batches(batch)
        device = device_of(state)
        # A graph for each number of micro-batches would take long to compile, and gain little.
        if whole and len(batches) == 1 and device.type == "cpu" and not tree.is_traced():
            with torch_defaults(dtype):
                if result := whole(state, batches, seeding=lambda: rng.seeded(dropout_key(state))):
                    return result
        if donate and (tree.is_traced() or tree.is_differentiated(state, batches)):
            raise InvalidArgument("A step with donate=True cannot be differentiated or vmapped.")
        with isolated(dropout_key(state), device, dtype):
            return counted_step(state, batches)

    @functools.wraps(step)
    def entry(state: State, batch: Batch | Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        # A caller's `torch.compile` could not follow the seeding. `Recipe.compile` works from inside.
        return uncompiled(state, batch) if torch.compiler.is_compiling() else step(state, batch)

    uncompiled = never_compiled(step)
    return entry


def make_layer_probe(task: Task, every: int) -> Callable[[State, Sequence[Batch]], dict[str, Tensor]]:
    """Builds (state, micro-batches) → the `layer_norms` of the first step and of every `every`-th, or none.

    It takes such a step on the side, so that the run's own is the same with it and without.
    """
    step = make_unseeded_step(task, by_layer=True)

    def probe(state: State, batches: Sequence[Batch]) -> dict[str, Tensor]:
        if state["step"] and (state["step"] + 1) % every:
            return {}
        with isolated(dropout_key(state), device_of(state), task.blueprint.default_dtype):
            return {name: x for name, x in step(state, batches)[1].items() if name.startswith(MEASURES)}

    return probe


def make_unseeded_step(
    task: Task, *, backend: str = "inductor", donate: bool = False, by_layer: bool = False
) -> TrainStep:
    """The step on a list of micro-batches, with the counts of steps and batches advanced after it."""
    parts = StepParts(task, backend=backend, donate=donate and task.make_step is None, by_layer=by_layer)
    update = (task.make_step or usual_step)(parts)
    if task.sampled:
        update = with_sampling(task, update, parts.layout.params, donate=donate)

    def step(state: State, batches: Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        if task.make_step:
            # Its own code between the parts needs the care that a loss gets.
            differentiated = tree.is_differentiated(state, batches)
            with (
                inside_step(),
                Transformed(differentiated=True) if differentiated else contextlib.nullcontext(),
            ):
                new_state, metrics = update(state, batches)
            check_same_structure(state, new_state, "The task's step")
        else:
            new_state, metrics = update(state, batches)
        return replace(new_state, step=state["step"] + 1, batches=state["batches"] + len(batches)), metrics

    return step


def is_small(task: Task) -> bool:
    """Whether the model has so few parameters that Python may take more of a step than arithmetic does."""
    return sum(x.numel() for x in task.blueprint.shapes()["params"].values()) <= _SMALL_MODEL_PARAMETERS


def dropout_key(state: State) -> Tensor:
    """The key that seeds the global generators in this process's next step.

    There is one generator for all members of a `vmap`, so the first member's state gives it.
    """
    seed, step = state["seed"], state["step"]
    if tree.is_traced():
        seed, step = (underlying(count) for count in (seed, step))
        with outside_transforms():
            return rng.key(seed.flatten()[0], "dropout", step.flatten()[0], distributed.rank())
    return rng.key(seed, "dropout", step, distributed.rank())


def _micro_batches(given: Any) -> list[Batch]:
    batches = list(given) if isinstance(given, list | tuple) else [given]
    are_dicts = batches and all(isinstance(batch, Mapping) and batch for batch in batches)
    if not (are_dicts and all(isinstance(x, Tensor) for batch in batches for x in batch.values())):
        raise TypeError(
            "After the state, a step takes a dict of tensors with the examples on axis 0, or a list of such "
            'dicts. Name the tensors of a DataLoader: {"x": x, "y": y}.'
        )
    return [dict(batch) for batch in batches]
