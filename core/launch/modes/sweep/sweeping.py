"""--mode=sweep: an ordinary run for each point of a search, sweep.json, and a table of the results."""

import dataclasses
import logging
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from core import signals
from core.config import flatten
from core.errors import Diverged, Interrupted, UserError, first_line
from core.files import read_json, write_json
from core.launch.config_choice import recipe_values
from core.launch.config_files import load_config
from core.launch.job import Job, resolve
from core.launch.modes.sweep import lockstep, search
from core.launch.modes.train.training import train
from core.launch.plan import Action
from core.launch.request import Request
from core.reporting.comparison import Outcome, describe, rank
from core.reporting.pages import write_comparison
from core.storage import Workdir
from core.storage.records import checked
from core.storage.workdir_contents import survey
from core.task import Task
from core.writers import chosen
from core.writers.writer import Group

_log = logging.getLogger(__name__)
_VMAPPED = "vmapped"
_IN_SEQUENCE = "in sequence"


class Command(TypedDict):
    """The flags of a sweep. `seed` is --sweep_seed, and `overrides` has the text of each --config.KEY."""

    config: str
    overrides: dict[str, str | None]
    sweep: str
    vmap: NotRequired[str]
    trials: NotRequired[int | None]
    seed: NotRequired[int]


class RunEntry(TypedDict):
    """One run of a sweep.

    Attributes:
        overrides: Its values of the swept keys.
        workdir: Its folder's name.
        status: "finished", "unfinished" or "diverged".
        trained: "vmapped" or "in sequence", once it has begun.
    """

    overrides: dict[str, Any]
    metrics: Mapping[str, float | None]
    workdir: str
    status: str
    trained: NotRequired[str | None]


class SweepFile(TypedDict, total=False):
    """sweep.json. `recipe` has the config's values, by dotted key, from when the sweep began."""

    command: Command
    recipe: dict[str, Any]
    runs: list[RunEntry]


def command_of(request: Request, saved: SweepFile) -> Command:
    """The request's flags, over those that the sweep was begun with. A new --config drops its overrides."""
    blank = Command(config="demo", overrides={}, sweep="", vmap="", trials=None, seed=0)
    earlier = blank | saved.get("command", blank)
    kept_overrides = {} if request.config else earlier["overrides"]
    is_same_search = request.sweep in ("", earlier["sweep"])
    return Command(
        config=request.config or earlier["config"],
        overrides={**kept_overrides, **request.overrides},
        sweep=request.sweep or earlier["sweep"],
        vmap=request.vmap or earlier["vmap"],
        trials=request.trials or (earlier["trials"] if is_same_search else None),
        seed=earlier["seed"] if request.sweep_seed is None else request.sweep_seed,
    )


def sweep(job: Job) -> None:
    """Runs what is not yet finished."""
    if job.contents.is_run:
        raise UserError(f"{job.contents.path} holds a single run. Give the sweep another --workdir.")
    saved: SweepFile = {}
    if job.workdir and (file := job.workdir.sweep_file).exists():
        saved = checked(read_json(file), SweepFile, file, "command", "runs")
    command = command_of(job.request, saved)
    recipe = _recipe_values(job, saved, command["config"])
    points = search.points(command["sweep"], command["trials"], command["seed"])
    failed_writers: set[str] = set()

    def job_for(point: dict[str, str], home: Workdir | None) -> Job:
        request = dataclasses.replace(
            job.request,
            mode="train",
            config=command["config"],
            overrides={**command["overrides"], **point},
            workdir=str(home.path / _folder_name(point)) if home else "",
            vmap=command["vmap"],
            recipe_values=recipe,
            group=Group(home.path, failed_writers) if home else None,
        )
        return resolve(job.project, request)

    members = [job_for(point, job.workdir) for point in points]
    for member in members:  # A bad value should not wait for its turn.
        member.build(None)
        if member.plan.action is not Action.SHOW:
            chosen.check(member.config.log.writers, job.project.writers)
    home = job.make_workdir()
    if job.workdir is None:
        members = [job_for(point, home) for point in points]
    record = SweepFile(command=command, recipe=recipe, runs=saved.get("runs", []))
    try:
        with home.locked(), signals.handled():
            _Sweep(home, record, members, swept_keys=list(points[0])).run()
    except Interrupted as error:
        error.flags = ("--mode=sweep", f"--workdir={home.path}")
        raise


def _folder_name(point: dict[str, str]) -> str:
    return ",".join(f"{key}={urllib.parse.quote(value, safe='(),')}" for key, value in point.items())


def _recipe_values(job: Job, saved: SweepFile, name: str) -> dict[str, Any]:
    """The config's values when the sweep began, which the runs that have yet to start must have too."""
    if saved and saved["command"]["config"] == name:
        if "recipe" in saved:
            return saved["recipe"]
        for run in saved["runs"]:  # The file may lack them, but any of its runs has them.
            contents = survey(Workdir(job.contents.path / run["workdir"]), verify=False)
            if contents.has_trained and contents.config:
                return recipe_values(job.project, contents)
    return flatten(load_config(job.project, name))


def _name(job: Job) -> str:
    return job.contents.path.name


class _Sweep:
    """A sweep's runs, and what has become of each."""

    def __init__(self, home: Workdir, record: SweepFile, jobs: list[Job], swept_keys: list[str]) -> None:
        self._home = home
        self._record = record
        self._jobs = jobs
        self._swept_keys = swept_keys
        self._trained_as = {run["workdir"]: run.get("trained") for run in record["runs"]}
        self._diverged: set[str] = set()

    def run(self) -> None:
        """Trains what is unfinished, then writes and prints the comparison."""
        unfinished = []
        for job in self._jobs:
            if job.plan.action is Action.SHOW:
                train(job)  # This only checks its data, and sends it to any tracker that lacks it.
            else:
                unfinished.append(job)
        self._save()
        try:
            for jobs, task in lockstep.groups(unfinished):
                self._train(jobs, task)
        finally:
            self._save()
        write_comparison(
            self._home.report_file, {_name(job): Workdir(job.contents.path) for job in self._jobs}
        )
        self._print_ranking()

    def _train(self, jobs: Sequence[Job], task: Task) -> None:
        together = lockstep.worth_stacking(jobs[0], task, len(jobs))
        way = _VMAPPED if together else _IN_SEQUENCE
        self._trained_as |= {_name(job): way for job in jobs}
        self._save()
        _log.info("Training %d of the %d runs, %s.", len(jobs), len(self._jobs), way)
        if together:
            lockstep.train_together(jobs, task, self._note_divergence)
            return
        for job in jobs:
            try:
                train(job)
            except Diverged as error:
                self._note_divergence(job, error)
            self._save()

    def _note_divergence(self, job: Job, error: Diverged) -> None:
        self._diverged.add(_name(job))
        _log.warning("%s: %s", describe(self._settings(job)), first_line(error))

    def _settings(self, job: Job) -> dict[str, Any]:
        values = flatten(job.config)
        return {key: values[key] for key in self._swept_keys}

    def _entry(self, job: Job) -> RunEntry:
        summary = Workdir(job.contents.path).summary()
        if summary.get("finished"):
            status = "finished"
        else:
            status = "diverged" if _name(job) in self._diverged else "unfinished"
        return RunEntry(
            overrides=self._settings(job),
            metrics=summary.get("metrics", {}),
            workdir=_name(job),
            status=status,
            trained=self._trained_as.get(_name(job)),
        )

    def _save(self) -> None:
        self._record["runs"] = [self._entry(job) for job in self._jobs]
        write_json(self._home.sweep_file, self._record)

    def _print_ranking(self) -> None:
        outcomes = [Outcome(self._settings(job), Workdir(job.contents.path).summary()) for job in self._jobs]
        header, rows = rank(outcomes)
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for row in (header, *rows):
            print("  ".join(map(str.ljust, row, widths)).rstrip())
        ways = [self._trained_as.get(_name(job)) for job in self._jobs]
        print(
            f"{ways.count(_VMAPPED)} runs were vmapped and {ways.count(_IN_SEQUENCE)} in sequence."
            f" Saved in {self._home.path}"
        )
