"""The pure train step: one optimiser update, from one batch or from several micro-batches.

In order, with the module of `core.train` that does each:

1. Seed torch's generators from the state's seed and step (here).
2. For each micro-batch: augment it, compute the loss (`objective`), and add to the gradient (`passes`).
3. Sum the gradient over processes, and divide out float16's loss scale (`gradients`).
4. Clip it and apply the optimiser (`updating`).
5. Advance the exponential moving average of the weights (`ema`).
6. Keep the result if the loss and the gradient were finite, and else the old values (`committing`).
7. Advance the counts of steps and batches (here).

`parts.StepParts` joins 2 to 6, and lets a task join them in another way.
"""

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
    list of batches, it accumulates their gradients and makes one update. If the loss or gradient is not
    finite, only counters and the loss scale change.

    The metrics are scalar tensors: the mean of each of the loss's terms, "grad_norm" (before
    clipping), "lr", and under float16 "loss_scale".

    Args:
        backend: The `torch.compile` backend, if the recipe compiles.
        donate: Lets the step write the new state into the old one's memory, with the same numbers. The old
            state, and whatever shares its tensors, must not be used again. SGD, Adam and AdamW do so, unless
            they are compiled or the task has a step of its own.
    """
    unseeded_step = make_unseeded_step(StepParts(task, backend=backend), donate=donate)

    def step(state: State, batch: Batch | Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        micro_batches = [batch] if isinstance(batch, dict) else batch
        with rng.seeded(dropout_key(state), device_of(state)):
            return unseeded_step(state, micro_batches)

    return step


def make_unseeded_step(parts: StepParts, *, donate: bool = False) -> TrainStep:
    """The step on a list of micro-batches. The caller seeds torch's generators with `dropout_key`."""
    task = parts.task
    update = task.make_step(parts) if task.make_step else parts.usual_step(donate=donate)
    if task.sampled:
        update = with_sampling(task, update, parts.layout.params, donate=donate)
    # A task's own step is checked once, on its first call.
    needs_check = task.make_step is not None

    def step(state: State, micro_batches: Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        nonlocal needs_check
        new_state, metrics = update(state, micro_batches)
        if needs_check:
            check_same_structure(state, new_state, "The task's step")
            needs_check = False
        new_state = replace(new_state, step=state["step"] + 1, batches=state["batches"] + len(micro_batches))
        return new_state, metrics

    return step


def dropout_key(state: State) -> Tensor:
    """The key that seeds torch's own generators in this process's next step."""
    return rng.key(state["seed"], "dropout", state["step"], distributed.rank())
