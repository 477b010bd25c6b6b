"""--mode=sweep: an ordinary run for each point of a search, and a table of their results."""

import dataclasses
import logging
import urllib.parse
from typing import Any

from core import signals
from core.config import flatten
from core.errors import Diverged, Interrupted, UserError
from core.launch import lockstep, search
from core.launch.bases import recipe_values
from core.launch.holdings import survey
from core.launch.job import Job, resolve
from core.launch.plan import Action
from core.launch.recipes import load_config
from core.launch.training import train
from core.reporting.comparison import Outcome, describe, rank
from core.reporting.pages import write_comparison
from core.storage import Workdir
from core.storage.atomic import read_json, write_json
from core.storage.shapes import checked
from core.task import Task
from core.writers import chosen
from core.writers.writer import Group

_log = logging.getLogger(__name__)
_SHAPE = {
    "!command": {
        "!config": str,
        "!overrides": {"*": str | None},
        "!sweep": str,
        "vmap": str,
        "trials": int | None,
        "seed": int,
    },
    "!runs": [{"!workdir": str, "trained": str | None}],
    "recipe": dict,
}


def _folder_name(point: dict[str, str]) -> str:
    return ",".join(f"{key}={urllib.parse.quote(value, safe='(),')}" for key, value in point.items())


def _saved(workdir: Workdir | None) -> dict[str, Any]:
    if workdir is None or not workdir.sweep_file.exists():
        return {}
    return checked(read_json(workdir.sweep_file), _SHAPE, workdir.sweep_file)


def _command(job: Job, saved: dict[str, Any]) -> dict[str, Any]:
    """The sweep's flags. Given only its workdir, a sweep repeats its own."""
    request, earlier = job.request, saved.get("command", {})
    repeated = {} if request.config else earlier
    same_sweep = request.sweep in ("", earlier.get("sweep"))
    return {
        "config": request.config or repeated.get("config", "demo"),
        "overrides": repeated.get("overrides", {}) | dict(request.overrides),
        "sweep": request.sweep or earlier.get("sweep", ""),
        "vmap": request.vmap or earlier.get("vmap", ""),
        "trials": request.trials or (earlier.get("trials") if same_sweep else None),
        "seed": earlier.get("seed", 0) if request.sweep_seed is None else request.sweep_seed,
    }


def _recipe_values(job: Job, saved: dict[str, Any], name: str) -> dict[str, Any]:
    """The config's values when the sweep began, which the runs that have yet to start must have too."""
    if job.workdir and saved.get("command", {}).get("config") == name:
        if "recipe" in saved:
            return saved["recipe"]
        for run in saved["runs"]:
            held = survey(Workdir(job.workdir.path / run["workdir"]), verify=False)
            if held.has_trained and held.config:
                return recipe_values(job.project, held)
    return flatten(load_config(job.project, name))


def sweep(job: Job) -> None:
    """Runs what is not yet finished."""
    if job.workdir and job.held.description is not None:
        raise UserError(f"{job.workdir.path} holds a single run. Give the sweep another --workdir.")
    saved = _saved(job.workdir)
    command = _command(job, saved)
    recipe = _recipe_values(job, saved, command["config"])
    points = search.points(command["sweep"], command["trials"], command["seed"])
    failed_writers: set[str] = set()

    def member(point: dict[str, str], home: Workdir | None) -> Job:
        request = dataclasses.replace(
            job.request,
            mode="train",
            config=command["config"],
            overrides=command["overrides"] | point,
            workdir=str(home.path / _folder_name(point)) if home else "",
            vmap=command["vmap"],
            recipe_values=recipe,
            group=Group(home.path, failed_writers) if home else None,
        )
        return resolve(job.project, request)

    members = [member(point, job.workdir) for point in points]
    for each in members:  # A bad value should not wait for its turn.
        each.build(None)
        if each.plan.action is not Action.SHOW:
            chosen.check(each.config.log.writers, job.project.writers)
    home = job.make_workdir()
    if job.workdir is None:
        members = [member(point, home) for point in points]
    try:
        with home.locked(), signals.handled():
            _Sweep(home, {"command": command, "recipe": recipe}, list(points[0]), members, saved).run()
    except Interrupted as error:
        error.flags = ("--mode=sweep", f"--workdir={home.path}")
        raise


class _Sweep:
    """A sweep's runs, and what has become of each."""

    def __init__(
        self, home: Workdir, about: dict[str, Any], keys: list[str], jobs: list[Job], saved: dict[str, Any]
    ) -> None:
        self._home, self._about, self._jobs, self._keys = home, about, jobs, keys
        self._ways = {run["workdir"]: run.get("trained") for run in saved.get("runs", ())}
        self._errors: dict[str, str] = {}

    def _settings(self, job: Job) -> dict[str, Any]:
        return {key: flatten(job.config)[key] for key in self._keys}

    def _diverged(self, job: Job, error: Diverged) -> None:
        self._errors[job.held.path.name] = reason = str(error).splitlines()[0]
        _log.warning("%s: %s", describe(self._settings(job)), reason)

    def _record(self) -> list[Outcome]:
        outcomes, runs = [], []
        for job in self._jobs:
            name = job.held.path.name
            outcome = Outcome(self._settings(job), Workdir(job.held.path).summary())
            unfinished = "diverged" if name in self._errors else "unfinished"
            run = {
                "overrides": outcome.settings,
                "metrics": outcome.summary.get("metrics", {}),
                "workdir": name,
                "status": "finished" if outcome.summary.get("finished") else unfinished,
                "trained": self._ways.get(name),
            }
            outcomes.append(outcome)
            runs.append(run)
        write_json(self._home.sweep_file, self._about | {"runs": runs})
        return outcomes

    def _train(self, jobs: list[Job], task: Task) -> None:
        together = lockstep.worth_stacking(jobs[0], task, len(jobs))
        way = "vmapped" if together else "in sequence"
        self._ways |= {job.held.path.name: way for job in jobs}
        self._record()
        _log.info("Training %d of the %d runs, %s.", len(jobs), len(self._jobs), way)
        if together:
            lockstep.train_together(jobs, task, self._diverged)
            return
        for job in jobs:
            try:
                train(job)
            except Diverged as error:
                self._diverged(job, error)
            self._record()

    def run(self) -> None:
        """Trains what is unfinished, then writes and prints the comparison."""
        for job in self._jobs:
            if job.plan.action is Action.SHOW:
                train(job)
        self._record()
        try:
            for group in lockstep.groups([job for job in self._jobs if job.plan.action is not Action.SHOW]):
                self._train([job for job, _ in group], group[0][1])
        finally:
            outcomes = self._record()
        workdirs = {job.held.path.name: Workdir(job.held.path) for job in self._jobs}
        write_comparison(self._home.report_file, workdirs)
        header, rows = rank(outcomes)
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)))
        ways = [self._ways.get(name) for name in workdirs]
        print(
            f"{ways.count('vmapped')} runs were vmapped and {ways.count('in sequence')} in sequence."
            f" Saved in {self._home.path}"
        )
