"""Takes a stored run's steps again, from a checkpoint or from its seed. It writes nothing."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from torch import Tensor

from core import signals
from core.config import differences
from core.config.base import HARMLESS_KEYS
from core.data import Batch
from core.errors import Diverged, UserError, abridge
from core.launch.config_choice import saved_values, workdir_config
from core.launch.job import Job
from core.launch.loading import data_difference, training_data
from core.launch.modes.train import inferring, starting
from core.launch.plan import check_code
from core.reporting.events import read_steps
from core.reporting.metrics_log import read_rows
from core.state import State
from core.storage import Checkpoint, Workdir
from core.storage.checkpoints import Checkpoints
from core.storage.tensor_files import DamagedFile
from core.task import TrainStep
from core.train import Observer, init_state, make_train_step
from core.train.loop import Loop

_log = logging.getLogger(__name__)


class Taken(NamedTuple):
    """One step: the state before it, its micro-batches, the state after it, and its metrics."""

    before: State
    batches: list[Batch]
    after: State
    metrics: dict[str, Tensor]

    @property
    def number(self) -> int:
        """Counted from 1, as in metrics.jsonl."""
        return int(self.after["step"])


class Fidelity(TypedDict):
    """How the replayed losses compare with the logged ones.

    Attributes:
        exact: Whether some were compared, and all were equal.
        largest_difference: As a share of the logged loss, or of the run's usual one if that is larger.
        causes: What is known to differ between the run and its replay.
    """

    exact: bool
    checked_steps: int
    largest_difference: float
    causes: list[str]


class Replay:
    """A job's run, with its task and its data.

    Attributes:
        logged: The run's `core.reporting.events.read_steps`.
        last_step: The last step that the run is known to have taken.
        largest_difference: See `Fidelity`.
    """

    def __init__(self, job: Job) -> None:
        contents = job.contents
        if job.workdir is None or not saved_values(contents):
            raise UserError(f"--mode={job.request.mode} needs the --workdir of a run.")
        self.job = job
        self.workdir: Workdir = job.workdir
        stored = workdir_config(job.project, contents)
        changed = differences(stored, job.config).keys() - {*HARMLESS_KEYS, *job.project.harmless_keys}
        if changed:
            raise UserError(f"A run is replayed as it was, so {abridge(sorted(changed))} cannot be changed.")

        data, earlier_record = training_data(job)
        self.task = job.build(data.spec)
        if contents.trained:
            header = starting.make_header(job, self.task, data, earlier_record)
            check_code(contents.path, contents.trained.header, header["code"])
            if difference := data_difference(contents.trained.header, data, header):
                raise UserError(f"The data has changed since the run ({difference}). Check data.root.")
        self._data = data
        self.data = data
        self._step = make_train_step(self.task)
        self._without_patience = self.task
        if self.task.recipe.patience:
            recipe = dataclasses.replace(self.task.recipe, patience=0)
            self._without_patience = dataclasses.replace(self.task, recipe=recipe)
        self.logged = read_steps(self.workdir.steps_file)
        rows = [row for row in read_rows(self.workdir.metrics_file) if "train/loss" in row]
        self._losses = {x["step"]: math.nan if x["train/loss"] is None else x["train/loss"] for x in rows}
        known_steps = [*self._losses, *self.logged["step"][-1:], *contents.checkpoints]
        self.last_step = int(max(known_steps, default=0))
        finite = [abs(loss) for loss in self._losses.values() if math.isfinite(loss)]
        self._usual_loss = float(np.median(finite)) if finite else 0.0
        self._checked: set[int] = set()
        self.largest_difference = 0.0

    def latest_state(self, step: int) -> State:
        """The state of the last whole checkpoint up to `step` or, if there is none, the run's first."""
        paths = Checkpoints(self.workdir.checkpoints).paths()
        for number in sorted((number for number in paths if number <= step), reverse=True):
            with contextlib.suppress(DamagedFile):
                return self._with_data(Checkpoint(paths[number]).restore(self._blank()))
        return self.first_state()

    def first_state(self) -> State:
        """From the seed and any initial weights or, for a branch, from its source."""
        branch = self.job.contents.description.get("branch")
        if not branch:
            return self._with_data(starting.initial_state(self.job, self.task))
        for path in (self.workdir.source_file, Path(branch["checkpoint"])):
            with contextlib.suppress(DamagedFile):
                if (source := Checkpoint(path)).header["sha256"] == branch["sha256"]:
                    return self._with_data(source.restore(self._blank(), branch=True))
        raise UserError(f"The run is a branch of {branch['checkpoint']}, which is gone or has changed.")

    def _blank(self) -> State:
        return init_state(self.task, self.job.config.seed, device=self.job.device)

    def _with_data(self, state: State) -> State:
        """Cached features follow from the frozen weights, which any state has."""
        if self.data is self._data:
            data = starting.with_features(self.job, self.task, self._data, state)
            self.data = inferring.for_training(self.task, data, self.job.saved_header.get("spec", {}))
        return state

    def steps(
        self, state: State, last: int, step: TrainStep | None = None, *, keeps_best: bool = False
    ) -> Generator[Taken, None, None]:
        """The steps from a state up to number `last`, with any hooks between them.

        Args:
            step: In place of the task's. Its losses are not compared with the logged ones.
            keeps_best: Evaluates as the run did, for the state's "best" and "patience". Otherwise only a hook
                is given evaluations, and the steps never end early.
        """
        config = self.job.config
        evaluates = keeps_best or self.task.after_epoch is not None
        loop = Loop(
            task=self.task if keeps_best else self._without_patience,
            state=state,
            data=self.data,
            observer=Observer(),
            workers=config.data.workers,
            eval_batch_size=config.eval.batch_size,
            eval_every=config.eval.every * evaluates,
            eval_every_steps=config.eval.every_steps * evaluates,
            stop_at_step=0,
            scratch=None,
            outputs=None,
        )
        answer = None
        with contextlib.closing(loop.updates(donate=False)) as updates:
            while int((answer[0] if answer else state)["step"]) < last:
                try:
                    state, batches = updates.send(answer)
                except (StopIteration, Diverged):
                    return
                answer = (step or self._step)(state, batches)
                taken = Taken(state, batches, *answer)
                if step is None:
                    self._compare(taken)
                yield taken
                signals.check()

    def _compare(self, taken: Taken) -> None:
        place = int(np.searchsorted(self.logged["step"], taken.number))
        is_listed = place < len(self.logged) and self.logged["step"][place] == taken.number
        logged = float(self.logged["loss"][place]) if is_listed else self._losses.get(taken.number)
        if logged is None or "loss" not in taken.metrics:
            return
        self._checked.add(taken.number)
        loss = float(taken.metrics["loss"].float())
        if math.isfinite(loss) != math.isfinite(logged):
            self.largest_difference = math.inf
        elif math.isfinite(loss) and loss != logged:
            difference = abs(loss - logged) / max(abs(logged), abs(loss), self._usual_loss)
            self.largest_difference = max(self.largest_difference, difference)

    def fidelity(self) -> Fidelity:
        """That of all steps so far. It warns if they were not exact."""
        then = self.job.contents.summary.get("provenance", {})
        now = self.job.provenance()
        pairs = {name: (then.get(name), now.get(name)) for name in ("processes", "threads", "device")}
        pairs["torch"] = (then.get("versions", {}).get("torch"), now["versions"].get("torch"))
        causes = [f"{key}: {old} then, {new} now" for key, (old, new) in pairs.items() if old and old != new]
        if self.job.contents.description.get("extended_to"):
            causes.append("the run was extended, which changes its earlier schedules")
        exact = bool(self._checked) and self.largest_difference == 0
        if not exact:
            finding = f"differ from the logged ones by up to {self.largest_difference:.1e} of their size"
            _log.warning(
                "The replay is not exact: its losses %s%s.",
                finding if self._checked else "could not be checked, since none of them was logged",
                f" ({'; '.join(causes)})" if causes else "",
            )
        return Fidelity(
            exact=exact,
            checked_steps=len(self._checked),
            largest_difference=self.largest_difference,
            causes=causes,
        )

    def check_step(self, step: int) -> None:
        """Refuses a step that the run has not taken."""
        if not 1 <= step <= self.last_step:
            raise UserError(f"The run has taken the steps 1 to {self.last_step}, and not {step}.")
