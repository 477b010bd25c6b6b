"""The pure train step: one optimiser update."""

from collections.abc import Sequence

from torch import Tensor

from core import distributed, rng
from core.data import Batch
from core.state import State, check_same_structure, device_of, replace
from core.task import Task
from core.train.parts import StepParts, TrainStep
from core.train.sampled import with_sampling


def make_train_step(task: Task, *, backend: str = "inductor", donate: bool = False) -> TrainStep:
    """Builds `step(state, batch) -> (state, metrics)`: the task's own step, or else the usual one.

    The step changes neither argument nor torch's generators, and never waits for the device. Given a
    list of batches, it makes one update from all of them. If the loss or gradient is not finite,
    only counters and the loss scale change.

    The metrics are scalar tensors: the mean of each of the loss's terms, "grad_norm" (before
    clipping), "lr", and under float16 "loss_scale".

    Args:
        backend: The `torch.compile` backend, if the recipe compiles.
        donate: Lets the step write the new state into the old one's memory, with the same numbers. The old
            state, and whatever shares its tensors, must not be used again. SGD, Adam and AdamW do so, unless
            they are compiled or the task has a step of its own.
    """
    unseeded = step_from(StepParts(task, backend=backend), donate=donate)

    def step(state: State, batch: Batch | Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        with rng.seeded(dropout_key(state), device_of(state)):
            return unseeded(state, [batch] if isinstance(batch, dict) else batch)

    return step


def step_from(parts: StepParts, *, donate: bool = False) -> TrainStep:
    """The step on micro-batches. The caller seeds torch's generators with `dropout_key`."""
    make_step = parts.task.make_step
    take_step = make_step(parts) if make_step else parts.usual_step(donate=donate)
    if parts.task.sampled:
        take_step = with_sampling(parts.task, take_step, parts.layout.params, donate=donate)
    is_checked = make_step is None

    def step(state: State, micro_batches: Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        nonlocal is_checked
        new_state, metrics = take_step(state, micro_batches)
        if not is_checked:
            check_same_structure(state, new_state, "The task's step")
            is_checked = True
        return replace(
            new_state, step=state["step"] + 1, batches=state["batches"] + len(micro_batches)
        ), metrics

    return step


def dropout_key(state: State) -> Tensor:
    """The key of torch's own generators in this process's next step."""
    return rng.key(state["seed"], "dropout", state["step"], distributed.rank())
