"""The one training loop."""

import contextlib
import functools
import itertools
import math
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from core import distributed, rng, signals, tree
from core.data import Batch, Data, training_batches
from core.errors import Diverged, Interrupted
from core.inference import Runner
from core.state import State, device_of, replace
from core.task import EpochEnd, Recipe, Task
from core.train.evaluation import evaluate
from core.train.initial import inference_variables
from core.train.step import TrainStep, dropout_key, make_train_step

MAX_BAD_STEPS = 10


class Observer:
    """Is told what `fit` does, and cannot change it. This one ignores everything.

    Training can resume from any state that an observer is given.
    """

    def on_step(self, state: State, metrics: dict[str, Tensor], examples: int, waited: float) -> None:
        """After a step over `examples` (on all processes), for which data took `waited` seconds."""

    def on_evaluated(self, state: State, metrics: dict[str, float], improved: Sequence[str]) -> None:
        """After an epoch's steps and evaluation, before its hook. `improved` names the new bests."""

    def on_epoch(self, state: State) -> None:
        """After an epoch's hook."""

    def on_interrupt(self, state: State) -> None:
        """Before `Interrupted` leaves `fit`."""


def update_sizes(recipe: Recipe, start: int, stop: int) -> Iterator[int]:
    """How many micro-batches each update takes, from micro-batch `start` to an epoch's end at `stop`."""
    pending = 0
    for count in range(start, stop):
        pending += 1
        wanted = recipe.accumulate(count) if callable(recipe.accumulate) else recipe.accumulate
        if pending >= wanted or count == stop - 1:
            yield pending
            pending = 0


def fit(
    task: Task,
    state: State,
    data: Data,
    *,
    workers: int = 0,
    eval_batch_size: int = 256,
    eval_every: int = 1,
    stop_at_step: int = 0,
    scratch: Path | None = None,
    observer: Observer | None = None,
    step: TrainStep | None = None,
) -> State:
    """Trains from wherever `state` stands to the recipe's last epoch, and returns the final state.

    It keeps nothing between calls, so a hook may call it for a task of its own.

    Args:
        workers: Processes that read data; 0 reads in this one.
        eval_every: Epochs between evaluations, of the "val" split or else the test splits. The last
            epoch is always evaluated, unless this is 0.
        stop_at_step: Returns once the state has this many steps; 0 never does.
        scratch: The folder that hooks get. By default it is temporary, and so local to rank 0's node.
        step: Takes the steps, in place of `make_train_step(task)`.

    Raises:
        Diverged: After ten steps in a row with a non-finite loss or gradient.
        Interrupted: After a signal, inside `signals.deferred`.
    """
    recipe, observer, step = task.recipe, observer or Observer(), step or _seeded_step(task)
    source, device = data.splits["train"], device_of(state)
    if len(source) != recipe.examples:
        raise ValueError(
            f"The task was built for {recipe.examples} examples, but the data has {len(source)}. "
            'Give the recipe spec["examples"], which Data.limited fills in.'
        )
    last_step = stop_at_step or math.inf
    runner = functools.partial(Runner, task.blueprint, batch_size=eval_batch_size, workers=workers)

    try:
        while (epoch := int(state["epoch"])) < recipe.epochs:
            start, stop = int(state["batches"]), (epoch + 1) * recipe.batches_per_epoch
            if start < stop and int(state["step"]) >= last_step:
                return state
            batches = training_batches(
                source,
                recipe.batch_size,
                seed=int(state["seed"]),
                epoch=epoch,
                numbers=range(start, stop),
                batches_per_epoch=recipe.batches_per_epoch,
                workers=workers,
                device=device,
            )
            with contextlib.closing(batches):
                for size in update_sizes(recipe, start, stop):
                    if int(state["step"]) >= last_step:
                        return state
                    began = time.perf_counter()
                    micro_batches = list(itertools.islice(batches, size))
                    waited = time.perf_counter() - began
                    before = int(state["batches"]) % recipe.batches_per_epoch * recipe.batch_size
                    state, metrics = step(state, micro_batches)
                    _check_divergence(state)
                    observer.on_step(
                        state, metrics, min(size * recipe.batch_size, len(source) - before), waited
                    )
                    signals.check()

            loss = state["epoch_loss"]
            results = {"train/epoch_loss": float(loss["total"] / loss["size"])}
            if eval_every and ((epoch + 1) % eval_every == 0 or epoch + 1 == recipe.epochs):
                results |= evaluate(task, runner(inference_variables(task, state)), data, data.monitored)
            state, improved = _track_best(task, state, results)
            observer.on_evaluated(state, results, improved)
            if task.after_epoch:
                signals.check()
                with _emptied(scratch) as folder:
                    end = EpochEnd(epoch, results, data, runner(state), folder)
                    state = _same_shape(state, task.after_epoch(state, end))
                    del end  # Its runner holds weights that are about to be replaced.
            state = replace(
                state, epoch=state["epoch"] + 1, epoch_loss=tree.map_leaves(torch.zeros_like, loss)
            )
            observer.on_epoch(state)
    except Interrupted:
        observer.on_interrupt(state)
        raise
    return state


def _seeded_step(task: Task) -> TrainStep:
    """The train step. A model may draw from numpy or `random` too, and a resumed run must draw the same."""
    step = make_train_step(task)

    def seeded(state: State, batches: Batch | Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        with rng.seeded_libraries(dropout_key(state)):
            return step(state, batches)

    return seeded


def _check_divergence(state: State) -> None:
    step = int(state["step"])
    # Reading the count waits for a GPU, so there it is read only now and then.
    if not state["bad_steps"].is_cpu and step % MAX_BAD_STEPS:
        return
    if (streak := int(state["bad_steps"])) >= MAX_BAD_STEPS:
        raise Diverged(
            f"Training diverged at step {step}: the loss or gradient was non-finite {streak} steps in a row. "
            "None of them changed the weights.\n"
            "Try a lower optim.lr, a train.clip_norm, or train.precision=float32."
        )


def _track_best(task: Task, state: State, results: dict[str, float]) -> tuple[State, list[str]]:
    """Records new best scores. Only validation data counts, and the later of two equal scores wins."""
    improved = {}
    scored = {name.removeprefix("val/"): x for name, x in results.items() if name.startswith("val/")}
    for best in task.best:
        if scored and best.metric not in scored:
            raise ValueError(f"Task.best names {best.metric!r}, but the metrics are {', '.join(scored)}.")
        if (value := scored.get(best.metric)) is not None:
            score = value if best.higher_is_better else -value
            if score >= float(state["best"][best.name]):
                improved[best.name] = torch.tensor(score, dtype=torch.float64)
    return replace(state, best=state["best"] | improved), list(improved)


def _same_shape(old: State, new: State) -> State:
    """Catches a hook that grows the state, which no checkpoint could restore."""
    before, after = ({(k, x.shape, x.dtype) for k, x in tree.flatten(s).items()} for s in (old, new))
    if before != after:
        changed = sorted({name for name, _, _ in before ^ after})
        raise ValueError(f"A hook changed the state's structure at {changed}. Preallocate in Task.extras.")
    return new


@contextlib.contextmanager
def _emptied(folder: Path | None) -> Iterator[Path]:
    """A folder that holds nothing from an interrupted hook, and is removed afterwards."""

    def prepare() -> Path:
        if folder is None:
            return Path(tempfile.mkdtemp(prefix="purestep-"))
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return folder

    path = distributed.from_main(prepare)
    try:
        yield path
        distributed.barrier()
    finally:
        if distributed.is_main():
            shutil.rmtree(path, ignore_errors=True)
