"""The one training loop.

    until the run is over:
        read an update's micro-batches, and take a step
        at the end of an epoch: evaluate, record the best scores, and call the task's hook
        elsewhere: evaluate if `eval_every_steps` asks for it

The position in the data and every counter are in the state, so the loop resumes from any state that it has
passed through. Logging and checkpoints are left to an `Observer`.
"""

import contextlib
import dataclasses
import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from core import distributed, rng, signals, tree
from core.data import Batch, Data, Source, training_batches
from core.distributed.gathered import as_shards, as_wholes, in_order
from core.errors import Diverged, Interrupted, InvalidArgument
from core.inference import Runner
from core.isolation import isolated, torch_defaults
from core.model import Variables
from core.state import State, check_same_structure, device_of, replace
from core.task import EpochEnd, Recipe, Task, TrainStep
from core.train.evaluation import check_patience, evaluate, is_over, record
from core.train.initial import inference_variables, trainable_names
from core.train.layout import Layout, gathered_cuts
from core.train.step import make_train_step
from core.tree import Params, Tree

MAX_BAD_STEPS = 10
T = TypeVar("T")
Updates: TypeAlias = Generator[Any, Any, T]
"""Yields (state, micro-batches) for each step that it wants taken, and is sent its (state, metrics)."""


class Observer:
    """Is told what `fit` does, and cannot change it. This base class ignores everything.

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

    def on_files(self, state: State, files: Mapping[str, str | bytes]) -> None:
        """Before either of those, with the evaluator's files as "<split>/<name>", if it gave any."""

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
    loop = Loop(
        task=task,
        state=state,
        data=data,
        observer=observer or Observer(),
        workers=workers,
        eval_batch_size=eval_batch_size,
        eval_every=eval_every,
        eval_every_steps=eval_every_steps,
        stop_at_step=stop_at_step,
        scratch=scratch,
        outputs=outputs,
    )
    del state  # Or its memory would stay in use to the end.
    donate = step is None and not (observer and getattr(observer, "keeps_states", True))
    with torch_defaults(task.blueprint.default_dtype):
        return drive(loop.updates(donate=donate), step or make_train_step(task, donate=donate))


def drive(updates: Updates[T], step: TrainStep) -> T:
    """Takes each step that `updates` asks for, and returns what it ends with."""
    with contextlib.closing(updates):
        try:
            wanted = next(updates)
            while True:
                try:
                    wanted = step(*wanted)
                except BaseException as error:
                    updates.throw(error)
                wanted = updates.send(wanted)
        except StopIteration as end:
            return end.value


@dataclasses.dataclass(kw_only=True)
class Loop:
    """The arguments of `fit`, and the state as it advances."""

    task: Task
    state: State
    data: Data
    observer: Observer
    workers: int
    eval_batch_size: int
    eval_every: int
    eval_every_steps: int
    stop_at_step: int
    scratch: Path | None
    outputs: Path | None
    probe: Callable[[State, Sequence[Batch]], dict[str, Tensor]] | None = None  # More metrics of a step.
    _owns_state: bool = False  # Whether nobody else holds its tensors, so that they may be overwritten.

    def updates(self, *, donate: bool) -> Updates[State]:
        """Trains, and leaves the steps to the caller. `donate` says that they overwrite their states."""
        if tree.is_traced() or tree.is_differentiated(self.state):
            raise InvalidArgument("fit cannot be differentiated or vmapped. Loop over make_train_step(task).")
        size = len(self.data.splits["train"])
        if size != self.task.recipe.examples:
            raise ValueError(
                f"The task was built for {self.task.recipe.examples} examples, but the data has {size}. "
                'Give the recipe spec["examples"], which Data.limited fills in.'
            )
        check_patience(self.task, self.data, evaluates=bool(self.eval_every or self.eval_every_steps))
        if self.eval_every_steps and self.task.recipe.is_full_batch:
            self.eval_every = 0
        try:
            self._after_step()  # The state may have been saved between a step and what follows it.
            while not self._is_done():
                yield from self._rest_of_epoch(donate)
        except Interrupted:
            self.observer.on_interrupt(self.state)
            raise
        return self.state

    def _rest_of_epoch(self, donate: bool) -> Updates[None]:
        updates = _read_updates(self.task.recipe, self.data.splits["train"], self.state, self.workers)
        with contextlib.closing(updates):
            for micro_batches, seconds_waited in updates:
                if donate and not self._owns_state:
                    self._copy_state()
                examples = self._count_examples(len(micro_batches))
                probed = self.probe(self.state, micro_batches) if self.probe else {}
                self.state, metrics = yield self.state, micro_batches
                del micro_batches
                _check_divergence(self.state)
                self.observer.on_step(self.state, metrics | probed, examples, seconds_waited)
                signals.check()
                self._after_step()
                if self._is_done():
                    return

    def _runner(self, variables: Variables) -> Runner:
        return Runner(self.task.blueprint, variables, self.eval_batch_size, self.workers)

    def _is_done(self) -> bool:
        has_stopped = 0 < self.stop_at_step <= int(self.state["step"])
        return has_stopped or is_over(self.task.recipe, self.state)

    def _after_step(self) -> None:
        """Does what is due after the latest step: the end of an epoch, an evaluation, or nothing."""
        per_epoch = self.task.recipe.batches_per_epoch
        batches_into_epoch = int(self.state["batches"]) - int(self.state["epoch"]) * per_epoch
        if batches_into_epoch >= per_epoch:
            self._end_epoch()
        elif batches_into_epoch > 0 and self._is_step_evaluated():
            results = self._evaluate()
            self.state, improved = record(self.task, self.state, results)
            self.observer.on_step_evaluated(self.state, results, improved)

    def _end_epoch(self) -> None:
        epoch = int(self.state["epoch"])
        loss = self.state["epoch_loss"]
        results = {"train/epoch_loss": float(loss["total"] / loss["size"])}
        is_epoch_evaluated = self.eval_every and (epoch + 1) % self.eval_every == 0
        if is_epoch_evaluated or self._is_step_evaluated():
            results |= self._evaluate()
        self.state, improved = record(self.task, self.state, results)
        self.observer.on_evaluated(self.state, results, improved)

        if self.task.after_epoch:
            self._call_hook(self.task.after_epoch, epoch, results)
        no_loss = tree.map_leaves(torch.zeros_like, loss)
        self.state = replace(self.state, epoch=self.state["epoch"] + 1, epoch_loss=no_loss)
        self.observer.on_epoch(self.state)

    def _call_hook(
        self, hook: Callable[[State, EpochEnd], State], epoch: int, results: dict[str, float]
    ) -> None:
        signals.check()
        clock = self.task.recipe.clock(self.state["step"], self.state["batches"])
        with _scratch_folder(self.scratch) as folder:
            cuts = Layout(gathered_cuts(self.task)).cuts(self.state)
            shown = _with_flat(self.state, lambda flat: as_wholes(flat, cuts)) if cuts else self.state
            end = EpochEnd(epoch, results, self.data, self._runner(shown), folder, clock)
            key = rng.key(self.state["seed"], "hook", epoch)
            with (
                isolated(key, device_of(self.state), self.task.blueprint.default_dtype),
                in_order(bool(cuts)),
            ):
                new_state = hook(shown, end)
            check_same_structure(shown, new_state, "A hook")
            if cuts:
                new_state = _with_flat(new_state, lambda flat: as_shards(flat, cuts))
        self.state = tree.map_leaves(lambda x: x.detach() if x.requires_grad else x, new_state)
        self._owns_state = False  # The hook may have kept some of its tensors.

    def _is_step_evaluated(self) -> bool:
        if self.task.recipe.has_ended(int(self.state["step"]), int(self.state["batches"])):
            return bool(self.eval_every or self.eval_every_steps)
        return self.eval_every_steps > 0 and int(self.state["step"]) % self.eval_every_steps == 0

    def _evaluate(self) -> dict[str, float]:
        runner = self._runner(inference_variables(self.task, self.state))
        folder = None
        if self.outputs:
            folder = self.outputs / f"step-{int(self.state['step']):09d}"
        files: dict[str, str | bytes] = {}
        results = evaluate(self.task, runner, self.data, self.data.monitored, folder, files=files)
        if files and hasattr(self.observer, "on_files"):
            self.observer.on_files(self.state, files)
        return results

    def _count_examples(self, micro_batches: int) -> int:
        """The examples in the next update, over all processes. An epoch's last batch may be short."""
        recipe = self.task.recipe
        batches_into_epoch = int(self.state["batches"]) % recipe.batches_per_epoch
        examples_left = recipe.examples - batches_into_epoch * recipe.batch_size
        return min(micro_batches * recipe.batch_size, examples_left)

    def _copy_state(self) -> None:
        """Copies the tensors that a step may overwrite, since the caller or a hook may still hold them."""
        self.state = tree.map_leaves(lambda leaf: leaf, self.state)  # New dicts, with the same tensors.
        tensors = {name: self.task.blueprint.params[name] for name in trainable_names(self.task)}
        tensors |= self.state["ema"]["buffers"]
        overwritten = {name: x.ndim for name, x in tensors.items()}
        for part in (self.state["params"], self.state["opt"], self.state["ema"]):
            _clone_leaves(part, overwritten)
        self._owns_state = True


def _with_flat(state: State, change: Callable[[Params], Params]) -> State:
    return tree.unflatten(change(tree.flatten(state)), state)


def _clone_leaves(nested: Tree, ranks: Mapping[str, int]) -> None:
    """Clones the leaves with these names and numbers of axes. Any that nobody else holds is freed at once."""
    for name in nested:
        if isinstance(nested[name], dict):
            _clone_leaves(nested[name], ranks)
        elif ranks.get(name) == nested[name].ndim:
            nested[name] = nested[name].clone()


def _check_divergence(state: State) -> None:
    step = int(state["step"])
    # Reading the count waits for a GPU, so there it is read only now and then.
    if not state["bad_steps"].is_cpu and step % MAX_BAD_STEPS != 0:
        return
    streak = int(state["bad_steps"])
    if streak >= MAX_BAD_STEPS:
        raise Diverged(
            f"Training diverged at step {step}: the loss or gradient was non-finite {streak} steps in a row. "
            "None of them changed the weights.\n"
            "Try a lower optim.lr, a train.clip_norm, or train.precision=float32. --mode=replay says why."
        )


@contextlib.contextmanager
def _scratch_folder(folder: Path | None) -> Iterator[Path]:
    """An empty folder for a hook, which is removed afterwards. An interrupted hook may have left files."""

    def create() -> Path:
        if folder is None:
            return Path(tempfile.mkdtemp(prefix="purestep-"))
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return folder

    path = distributed.from_main(create)
    try:
        yield path
        distributed.barrier()
    finally:
        if distributed.is_main():
            shutil.rmtree(path, ignore_errors=True)


def _read_updates(
    recipe: Recipe, source: Source, state: State, workers: int
) -> Generator[tuple[list[Batch], float], None, None]:
    """Each update's micro-batches, and the seconds that reading them took, to the end of the state's epoch.

    If an epoch is one update, it goes on to the end of the run, so that the workers start only once.
    """
    per_epoch = recipe.batches_per_epoch
    epoch = int(state["epoch"])
    position = int(state["batches"])
    is_full_batch = recipe.is_full_batch
    sizes = []
    stop = position
    for step, size in enumerate(recipe.update_sizes(position), start=int(state["step"])):
        if recipe.has_ended(step, stop) or (stop >= (epoch + 1) * per_epoch and not is_full_batch):
            break
        sizes.append(size)
        stop += size
    batches = training_batches(
        source,
        recipe.batch_size,
        seed=int(state["seed"]),
        epoch=epoch,
        numbers=range(position, stop),
        batches_per_epoch=per_epoch,
        workers=workers,
        device=device_of(state),
    )
    del state  # Or its memory would stay in use for the whole epoch.

    with contextlib.closing(batches):
        for count in sizes:
            began = time.perf_counter()
            micro_batches = list(itertools.islice(batches, count))
            position += count
            if position >= stop:
                batches.close()  # The workers' memory is then free for an evaluation's.
            yield micro_batches, time.perf_counter() - began
