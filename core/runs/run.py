"""A run as a Python object."""

import collections
import contextlib
import dataclasses
import functools
import importlib
import os
import pkgutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict
from torch import nn

from core import rng
from core.data import Batch, Spec
from core.errors import CorruptFile, UserError, suggest
from core.inference import PredictionRow
from core.launch import Project
from core.launch.job import Job, resolve
from core.launch.modes.evaluate import as_variables, make_runner, prepare_evaluation, trained_task
from core.launch.modes.predict import opened_input, predictions, saving_embeddings
from core.launch.modes.sweep import search, sweeping
from core.launch.modes.train import training
from core.launch.replaying import Replay
from core.launch.request import Request
from core.launch.session import carrying_out, session
from core.model import materialize
from core.paths import user_path
from core.runs import inputs
from core.state import State
from core.storage import Workdir, read_weights
from core.task import Task
from core.train import evaluate

PathLike = str | os.PathLike[str]
_PACKAGE = "projects"


@contextlib.contextmanager
def _called(project: Project) -> Iterator[None]:
    # Torch's settings, the generators and the loggers belong to the whole process. So calls take turns.
    with rng.lock, session(project):
        yield


@contextlib.contextmanager
def _job(project: Project, request: Request) -> Iterator[Job]:
    """The request's job, with torch set up for it."""
    with _called(project):
        job = resolve(project, request)
        with carrying_out(job):
            yield job


class Run:
    """Trained weights, with all that is needed to use them. Get one from `train` or `load`.

    Attributes:
        path: The workdir, or the file that was loaded.
        config: The config that trained them.
        spec: What was scanned from the training data, such as the "classes".
        metrics: The results in the workdir's summary.json, such as "test/top1". Empty for a lone file, and
            for other weights than those that the summary scored.
    """

    def __init__(self, job: Job, path: Path) -> None:
        self._job = job
        self._predicting = dataclasses.replace(job, request=dataclasses.replace(job.request, mode="predict"))
        self._weights, self._task, tensors = trained_task(job)
        self._variables = as_variables(self._task, tensors, job.device)
        self.path = path
        self.config: ConfigDict = job.config
        self.spec: Spec = self._weights.spec
        scored = job.contents.summary.get("weights")
        loaded = {"file": Path(self._weights.origin).name, "step": self._weights.step}
        self.metrics = dict(job.contents.summary["metrics"]) if scored == loaded else {}

    def __repr__(self) -> str:
        return f"Run({self._job.project.name}, {self._weights.origin}, step {self._weights.step})"

    @functools.cached_property
    def module(self) -> nn.Module:
        """An ordinary module in evaluation mode, on the run's device. It is a copy, and yours to change."""
        with _called(self._job.project):
            return materialize(self._task.blueprint, self._variables).to(self._job.device)

    def predict(self, input: Any = None, **flags: Any) -> list[PredictionRow]:
        """What --mode=predict prints, as a dict for each input.

        Args:
            input: A file or a folder; a PIL image, an array or a tensor; or a list of those. An input in
                memory is treated exactly as its file would be, and its "input" is its place in the list.
            flags: The project's own, such as `text`, and `embed=True` for an "embedding" in each row.
        """
        embed = "embed" not in self._job.project.predict_flags and bool(flags.pop("embed", False))
        with _called(self._job.project), carrying_out(self._predicting):
            return list(self._rows(input, flags, embed))

    def embed(self, input: Any = None, output: PathLike | None = None, **flags: Any) -> np.ndarray:
        """The embeddings [N, D] of what `predict` takes, in its order, as float32.

        Args:
            output: A .npy file to write them to as they come. The result is then mapped from that file.
        """
        with _called(self._job.project), carrying_out(self._predicting):
            rows = self._rows(input, flags, embed=True)
            if output is None:
                return np.array([np.array(row["embedding"], np.float32) for row in rows])
            for _ in saving_embeddings(rows, user_path(output)):
                pass
            return np.load(user_path(output), mmap_mode="r")

    def evaluate(self) -> dict[str, float]:
        """What --mode=eval scores, on the config's validation and test data. It writes nothing."""
        with _called(self._job.project), carrying_out(self._job):
            data, task, runner = prepare_evaluation(self._job, self._weights)
            return evaluate(task, runner, data, data.reported)

    def _rows(self, input: Any, flags: Mapping[str, Any], embed: bool) -> Iterator[PredictionRow]:
        project = self._job.project
        for name in flags:
            if name not in project.predict_flags:
                hint = suggest(name, project.predict_flags)
                raise UserError(f"{project.name} has no predict flag {name!r}.{hint}")
        tensors = self._variables["params"] | self._variables["buffers"]
        runner = make_runner(self._predicting, self._task, tensors)
        texts = {"weights": self._weights.origin} | {name: str(value) for name, value in flags.items()}
        predict = functools.partial(predictions, self._task, runner, flags=texts, embed=embed)
        items = inputs.as_items(input, images=project.takes_images)
        if input is None or all(map(inputs.is_path, items)):
            for item in items:
                yield from predict(None if item is None else opened_input(self._job, user_path(item)))
            return
        if any(map(inputs.is_path, items)):
            raise UserError("predict takes either paths or inputs in memory, not both in one list.")
        bands = (self.spec.get("measurements") or {}).get("count", 0)
        with tempfile.TemporaryDirectory() as folder:
            places = {}
            for place, item in enumerate(items):
                stem = Path(folder, f"input-{place:09d}")
                places[str(inputs.write(item, stem, images=project.takes_images, bands=bands))] = place
            try:
                for row in predict(Path(folder)):
                    yield row | {"input": places.get(row.get("input", ""), row.get("input"))}
            except CorruptFile as error:
                raise UserError(str(error).replace(f"{folder}/", "")) from error


def train(
    project: Project,
    config: str | ConfigDict | os.PathLike[str] | None,
    workdir: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    extend: bool = False,
    resume_from: PathLike | None = None,
    device: str = "",
) -> Run:
    """Trains, or resumes what `workdir` holds, as the project's command does and to the same bits.

    Args:
        project: The `PROJECT` of a project's main.py.
        config: A config, which is not changed; a config's name or file; or None for the workdir's own.
        workdir: By default a new folder under runs/.
        overrides: Values by dotted key, such as {"optim.lr": 0.03}.
        extend, resume_from, device: As the flags of those names.

    Raises:
        RunError: Where the command exits with an error: a `UserError`, `Diverged` or `Interrupted`.
    """
    request = Request(
        config=config if isinstance(config, ConfigDict) else os.fspath(config or ""),
        overrides=overrides or {},
        workdir=os.fspath(workdir or ""),
        extend=extend,
        resume_from=os.fspath(resume_from or ""),
        device=device,
    )
    with _job(project, request) as job:
        path = training.train(job).path
    # A finished run's config.json is not rewritten when its data has moved.
    places = {key: job.config[key] for key in ("data.root", "data.cache_dir")}
    return load(path, project, device=device, overrides=places)


def sweep(
    project: Project,
    config: str | ConfigDict | os.PathLike[str] | None,
    sweep: str | Mapping[str, Any] = "",
    workdir: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    trials: int | None = None,
    sweep_seed: int | None = None,
    halving: int | None = None,
    parallel: int = 1,
    vmap: str = "",
    device: str = "",
) -> list[dict[str, Any]]:
    """Runs or resumes a sweep as --mode=sweep does, and returns a row for each run, for `pandas.DataFrame`.

    A row has the values of the swept keys, the run's "workdir", "status" and "step", and its metrics.

    Args:
        project, config, workdir, overrides: As for `train`.
        sweep: The text of --sweep, or each key's list of values or range, as in
            `{"seed": [0, 1], "optim.lr": "loguniform(1e-4,1e-1)"}`. Empty goes on with the workdir's own.
        trials, sweep_seed, halving, parallel, vmap, device: As the flags of those names.
    """
    request = Request(
        mode="sweep",
        config=config if isinstance(config, ConfigDict) else os.fspath(config or ""),
        sweep=sweep if isinstance(sweep, str) else search.as_text(sweep),
        workdir=os.fspath(workdir or ""),
        overrides=overrides or {},
        trials=trials,
        sweep_seed=sweep_seed,
        halving=halving,
        parallel=parallel,
        vmap=vmap,
        device=device,
    )
    with _job(project, request) as job:
        home, _ = sweeping.sweep(job)
    study = sweeping.study_of(home)
    rows = []
    for run, (settings, summary) in zip(study.runs.values(), study.outcomes, strict=True):
        about = {"workdir": str(run.path), "status": run.status(), "step": summary.get("step")}
        rows.append({**settings, **about, **summary.get("metrics", {})})
    return rows


def load(
    path: PathLike,
    project: Project | None = None,
    weights: str = "",
    device: str = "",
    *,
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """Opens a run's workdir, a weights file or a checkpoint. It reads no data, and writes nothing.

    Args:
        project: Needed for a project outside this repository, or an extension of one. A file can only name
            one of the packaged projects: it never chooses other code to import.
        weights: "best" or "last". By default the best, if the run had validation data.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        overrides: Values by dotted key, such as {"data.root": "other"} for `evaluate`.
    """
    location = user_path(path).absolute()
    workdir = Workdir(location)
    workdir.check_readable()
    is_run = workdir.run_file.exists()
    if project is None:
        name = workdir.description().get("project", "") if is_run else read_weights(str(location)).project
        project = _packaged(name, location)
    changes = dict(overrides or {}) if is_run else {**(overrides or {}), "init.weights": str(location)}
    folder = str(location) if is_run else ""
    request = Request(mode="eval", workdir=folder, overrides=changes, weights=weights, device=device)
    with _called(project):
        return Run(resolve(project, request), location)


class Moment(NamedTuple):
    """What a run had just before one of its steps. `make_train_step(task)(state, batch)` takes that step.

    Attributes:
        batch: The micro-batch or, under gradient accumulation, a list of them.
    """

    task: Task
    state: State
    batch: Batch | list[Batch]


def replay(
    path: PathLike,
    step: int,
    project: Project | None = None,
    device: str = "",
    *,
    overrides: Mapping[str, Any] | None = None,
) -> Moment:
    """Rebuilds what a run's step was given, from the nearest checkpoint or from the seed. It writes nothing.

    It warns if the steps on the way do not give the losses that the run logged.

    Args:
        step: Counted from 1, as in metrics.jsonl.
        project, device, overrides: As for `load`.
    """
    location = user_path(path).absolute()
    project = project or _packaged(Workdir(location).description()["project"], location)
    request = Request(mode="replay", workdir=str(location), device=device, overrides=overrides or {})
    with _job(project, request) as job:
        run = Replay(job)
        run.check_step(step)
        taken = collections.deque(run.steps(run.latest_state(step - 1), step, keeps_best=True), maxlen=1)
        if not taken or taken[0].number != step:
            raise UserError(f"Step {step} of {location} cannot be reached from what it has saved.")
        run.fidelity()
    state, batches, *_ = taken[0]
    return Moment(run.task, state, batches[0] if len(batches) == 1 else batches)


def _packaged(name: str, location: Path) -> Project:
    # The one place where the core meets the projects, and only by a name that is in their package.
    names = [module.name for module in pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)]
    if name not in names:
        raise UserError(
            f"{location} belongs to the project {name!r}, which is not one of {', '.join(names)}.\n"
            "Import its PROJECT, and pass that: load(path, project=PROJECT)."
        )
    return importlib.import_module(f"{_PACKAGE}.{name}.main").PROJECT
