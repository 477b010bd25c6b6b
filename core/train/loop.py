"""The one training loop."""

import contextlib
import dataclasses
import functools
import itertools
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from core import distributed, rng, signals, tree
from core.data import Batch, Data, Source, training_batches
from core.errors import Diverged, Interrupted
from core.inference import Runner
from core.model import Variables
from core.state import State, check_same_structure, device_of, replace
from core.task import EpochEnd, Recipe, Task
from core.train import scoring
from core.train.evaluation import evaluate
from core.train.initial import inference_variables, trainable_names
from core.train.parts import TrainStep
from core.train.step import dropout_key, make_train_step
from core.tree import Tree

MAX_BAD_STEPS = 10


class Observer:
    """Is told what `fit` does, and cannot change it. This one ignores everything.

    Training can resume from any state that an observer is given.

    Attributes:
        keeps_states: An observer that is done with a state when its method returns may set this to False.
            The loop then lets each step reuse the memory of the state before it.
    """

    keeps_states = True

    def on_step(self, state: State, metrics: dict[str, Tensor], examples: int, waited: float) -> None:
        """After a step over `examples` (on all processes), for which data took `waited` seconds."""

    def on_evaluated(self, state: State, metrics: dict[str, float], improved: Sequence[str]) -> None:
        """After an epoch's steps and evaluation, before its hook. `improved` names the new bests."""

    def on_step_evaluated(self, state: State, metrics: dict[str, float], improved: Sequence[str]) -> None:
        """After an evaluation in the middle of an epoch."""

    def on_epoch(self, state: State) -> None:
        """After an epoch's hook."""

    def on_interrupt(self, state: State) -> None:
        """Before `Interrupted` leaves `fit`."""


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
    eval_every_steps: int = 0,
    outputs: Path | None = None,
) -> State:
    """Trains from wherever `state` stands to the recipe's end, and returns the final state.

    It keeps nothing between calls, so a hook may call it for a task of its own.

    Args:
        workers: Processes that read data; 0 reads in this one.
        eval_every: Epochs between evaluations, of the "val" split or else the test splits; 0 is none.
        stop_at_step: Returns once the state has this many steps; 0 never does.
        scratch: The folder that hooks get. By default it is temporary, and so local to rank 0's node.
        step: Takes the steps, in place of `make_train_step(task)`.
        eval_every_steps: Steps between further evaluations. If an epoch is one step, they are the only ones.
            The last step is always evaluated, unless this and `eval_every` are both 0.
        outputs: A folder for each evaluation's arrays and files, under step-<N>/.

    Raises:
        Diverged: After ten steps in a row with a non-finite loss or gradient.
        Interrupted: After a signal, inside `signals.deferred`.
    """
    recipe, source = task.recipe, data.splits["train"]
    if len(source) != recipe.examples:
        raise ValueError(
            f"The task was built for {recipe.examples} examples, but the data has {len(source)}. "
            'Give the recipe spec["examples"], which Data.limited fills in.'
        )
    scoring.check_patience(task, data, evaluates=bool(eval_every or eval_every_steps))
    if eval_every_steps and recipe.is_full_batch:
        eval_every = 0
    runner = functools.partial(Runner, task.blueprint, batch_size=eval_batch_size, workers=workers)
    loop = _Loop(task, data, observer or Observer(), runner, eval_every, eval_every_steps, scratch, state)
    loop.outputs = outputs
    del state  # Or its memory would stay in use to the end.
    loop.donates = step is None and not (observer and getattr(observer, "keeps_states", True))
    step, last_step = step or _seeded_step(task, donate=loop.donates), stop_at_step or math.inf

    try:
        loop.settle()  # The state may have been saved between a step and what follows it.
        while not scoring.is_over(recipe, loop.state) and int(loop.state["step"]) < last_step:
            with contextlib.closing(_updates(recipe, source, loop.state, workers)) as updates:
                for micro_batches, waited in updates:
                    loop.take_step(step, micro_batches, waited)
                    del micro_batches
                    loop.settle()
                    if scoring.is_over(recipe, loop.state) or int(loop.state["step"]) >= last_step:
                        break
    except Interrupted:
        loop.observer.on_interrupt(loop.state)
        raise
    return loop.state


def _updates(
    recipe: Recipe, source: Source, state: State, workers: int
) -> Generator[tuple[list[Batch], float], None, None]:
    """Each update's micro-batches, and the seconds that reading them took, to the end of the state's epoch.

    If an epoch is one update, it goes on to the end of the run, so that the workers start only once.
    """
    per_epoch, start, epoch = recipe.batches_per_epoch, int(state["batches"]), int(state["epoch"])
    stop = (
        recipe.total_batches if recipe.is_full_batch else min(recipe.total_batches, (epoch + 1) * per_epoch)
    )
    batches = training_batches(
        source,
        recipe.batch_size,
        seed=int(state["seed"]),
        epoch=epoch,
        numbers=range(start, stop),
        batches_per_epoch=per_epoch,
        workers=workers,
        device=device_of(state),
    )
    del state
    with contextlib.closing(batches):
        while start < stop:
            size = next(recipe.update_sizes(start, (start // per_epoch + 1) * per_epoch))
            began = time.perf_counter()
            micro_batches = list(itertools.islice(batches, size))
            start += size
            if start >= stop:
                batches.close()  # The workers' memory is then free for an evaluation's.
            yield micro_batches, time.perf_counter() - began


@dataclasses.dataclass
class _Loop:
    """The state as it advances, and what happens at each step and after it."""

    task: Task
    data: Data
    observer: Observer
    runner: Callable[[Variables], Runner]
    eval_every: int
    eval_every_steps: int
    scratch: Path | None
    state: State
    outputs: Path | None = None
    donates: bool = False
    _owns_state: bool = False

    def take_step(self, step: TrainStep, micro_batches: list[Batch], waited: float) -> None:
        if self.donates and not self._owns_state:
            self._take_ownership()
        recipe = self.task.recipe
        seen = int(self.state["batches"]) % recipe.batches_per_epoch * recipe.batch_size
        examples = min(len(micro_batches) * recipe.batch_size, recipe.examples - seen)
        self.state, metrics = step(self.state, micro_batches)
        _check_divergence(self.state)
        self.observer.on_step(self.state, metrics, examples, waited)
        signals.check()

    def _take_ownership(self) -> None:
        """Copies what a step may overwrite, since the caller or a hook may still hold those tensors."""
        self.state = tree.map_leaves(lambda leaf: leaf, self.state)
        written = {*trainable_names(self.task), *self.state["ema"]["buffers"]}
        for part in (self.state["params"], self.state["opt"], self.state["ema"]):
            _copy_leaves(part, written)
        self._owns_state = True

    def settle(self) -> None:
        """Does what is due after the latest step: an evaluation, or the end of an epoch."""
        per_epoch = self.task.recipe.batches_per_epoch
        into_epoch = int(self.state["batches"]) - int(self.state["epoch"]) * per_epoch
        if into_epoch >= per_epoch:
            self._end_epoch()
        elif into_epoch > 0 and self._is_step_scored():
            results = self._evaluate()
            self.state, improved = scoring.record(self.task, self.state, results)
            self.observer.on_step_evaluated(self.state, results, improved)

    def _is_step_scored(self) -> bool:
        if int(self.state["batches"]) >= self.task.recipe.total_batches:
            return bool(self.eval_every or self.eval_every_steps)
        return self.eval_every_steps > 0 and int(self.state["step"]) % self.eval_every_steps == 0

    def _evaluate(self) -> dict[str, float]:
        runner = self.runner(inference_variables(self.task, self.state))
        folder = self.outputs / f"step-{int(self.state['step']):09d}" if self.outputs else None
        return evaluate(self.task, runner, self.data, self.data.monitored, folder)

    def _end_epoch(self) -> None:
        epoch, loss = int(self.state["epoch"]), self.state["epoch_loss"]
        results = {"train/epoch_loss": float(loss["total"] / loss["size"])}
        if self._is_step_scored() or (self.eval_every and (epoch + 1) % self.eval_every == 0):
            results |= self._evaluate()
        self.state, improved = scoring.record(self.task, self.state, results)
        self.observer.on_evaluated(self.state, results, improved)
        if self.task.after_epoch:
            signals.check()
            clock = self.task.recipe.clock(self.state["step"], self.state["batches"])
            with _emptied(self.scratch) as folder:
                end = EpochEnd(epoch, results, self.data, self.runner(self.state), folder, clock)
                hooked = self.task.after_epoch(self.state, end)
            check_same_structure(self.state, hooked, "A hook")
            self.state, self._owns_state = hooked, False
        zeros = tree.map_leaves(torch.zeros_like, loss)
        self.state = replace(self.state, epoch=self.state["epoch"] + 1, epoch_loss=zeros)
        self.observer.on_epoch(self.state)


def _copy_leaves(nested: Tree, names: Collection[str]) -> None:
    """Copies the leaves of these names one by one, so that any that nobody else holds is freed at once."""
    for name in nested:
        if not isinstance(nested[name], dict):
            nested[name] = nested[name].clone() if name in names else nested[name]
        elif name not in ("hyper", "mask"):
            _copy_leaves(nested[name], names)


def _seeded_step(task: Task, *, donate: bool) -> TrainStep:
    """The train step. A model may draw from numpy or `random` too, and a resumed run must draw the same."""
    step = make_train_step(task, donate=donate)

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
