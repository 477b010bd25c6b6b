"""--mode=sweep: an ordinary run for each point of a grid, and a table of their results."""

import dataclasses
import itertools
import logging
import re
import urllib.parse
from pathlib import Path
from typing import Any

from core.config import flatten
from core.errors import Diverged, UserError
from core.launch import lockstep, resuming
from core.launch.job import Job, resolve
from core.launch.training import training_steps
from core.reporting.comparison import Outcome, describe, rank
from core.reporting.pages import write_comparison
from core.storage import Workdir
from core.storage.atomic import read_json, write_json
from core.train.loop import drive

_log = logging.getLogger(__name__)
_EXAMPLE = '--sweep="seed=0,1,2;optim.lr=0.1,0.03"'


def parse_grid(text: str) -> list[dict[str, str]]:
    """Every combination of "key=a,b;key=c,d". A comma inside brackets is part of a tuple."""
    axes: dict[str, list[str]] = {}
    for axis in filter(str.strip, text.split(";")):
        key, equals, listed = (part.strip() for part in axis.partition("="))
        if not equals or not listed or (key := key.removeprefix("config.")) in axes:
            raise UserError(f"--sweep: {axis.strip()!r} should give a new key its values, as in {_EXAMPLE}.")
        axes[key] = list(dict.fromkeys(value.strip() for value in re.split(r",(?![^(\[]*[)\]])", listed)))
    if not axes:
        raise UserError(f"--mode=sweep needs a grid, such as {_EXAMPLE}.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _folder_name(point: dict[str, str]) -> str:
    return ",".join(f"{key}={urllib.parse.quote(value, safe='(),')}" for key, value in point.items())


def _member(job: Job, command: dict[str, Any], point: dict[str, str], folder: Path | None) -> Job:
    workdir = str(folder / _folder_name(point)) if folder else ""
    changes = {"config": command["config"], "overrides": command["overrides"] | point, "workdir": workdir}
    return resolve(job.project, dataclasses.replace(job.options, mode="train", **changes))


def sweep(job: Job) -> None:
    """Runs what is not yet finished. Given only its workdir, a sweep repeats its own command."""
    if job.workdir and job.workdir.holds_run:
        raise UserError(f"{job.workdir.path} holds a single run. Give the sweep another --workdir.")
    saved = read_json(job.workdir.sweep_file) if job.workdir and job.workdir.sweep_file.exists() else {}
    earlier, options = {} if job.options.config else saved.get("command", {}), job.options
    command = {
        "config": options.config or earlier.get("config", "demo"),
        "overrides": earlier.get("overrides", {}) | dict(options.overrides),
        "sweep": options.sweep or saved.get("command", {}).get("sweep", ""),
    }
    points = parse_grid(command["sweep"])
    for point in points:  # A bad value should not wait for its turn.
        member = _member(job, command, point, job.workdir.path if job.workdir else None)
        job.project.build(member.config, None)
        if member.workdir and resuming.has_trained(member.workdir):
            resuming.check_config(member, member.workdir)
    home = job.make_workdir()
    with home.locked():
        members = [_member(job, command, point, home.path) for point in points]
        _Sweep(home, command, points, members, saved).run()


class _Sweep:
    """A sweep's runs, and what has become of each."""

    def __init__(
        self,
        home: Workdir,
        command: dict[str, Any],
        points: list[dict[str, str]],
        jobs: list[Job],
        saved: dict[str, Any],
    ) -> None:
        self._home, self._command, self._jobs, self._keys = home, command, jobs, list(points[0])
        self._workdirs = {id(job): Workdir(Path(job.options.workdir)) for job in jobs}
        self._ways = {run["workdir"]: run["trained"] for run in saved.get("runs", ())}
        self._errors: dict[int, str] = {}

    def _settings(self, job: Job) -> dict[str, Any]:
        return {key: flatten(job.config)[key] for key in self._keys}

    def _diverged(self, job: Job, error: Diverged) -> None:
        self._errors[id(job)] = str(error).splitlines()[0]
        _log.warning("%s: %s", describe(self._settings(job)), self._errors[id(job)])

    def _record(self) -> list[Outcome]:
        outcomes, runs = [], []
        for job in self._jobs:
            workdir = self._workdirs[id(job)]
            outcomes.append(outcome := Outcome(self._settings(job), workdir.summary()))
            unfinished = "diverged" if id(job) in self._errors else "unfinished"
            run = {
                "overrides": outcome.settings,
                "metrics": outcome.summary.get("metrics", {}),
                "workdir": workdir.path.name,
                "status": "finished" if outcome.summary.get("finished") else unfinished,
                "trained": self._ways.get(workdir.path.name),
            }
            runs.append(run)
        write_json(self._home.sweep_file, {"command": self._command, "runs": runs})
        return outcomes

    def _train(self, jobs: list[Job], together: bool) -> None:
        way = "vmapped" if together else "in sequence"
        self._ways |= {self._workdirs[id(job)].path.name: way for job in jobs}
        _log.info("Training %d of the %d runs, %s.", len(jobs), len(self._jobs), way)
        if together:
            lockstep.train_together(jobs, self._diverged)
            return
        for job in jobs:
            try:
                drive(training_steps(job))
            except Diverged as error:
                self._diverged(job, error)
            self._record()

    def run(self) -> None:
        self._record()
        pending = [job for job in self._jobs if not resuming.finished_summary(job, self._workdirs[id(job)])]
        try:
            for group in lockstep.groups(pending):
                self._train([job for job, _ in group], lockstep.worth_stacking(*group[0], len(group)))
        finally:
            outcomes = self._record()
        write_comparison(self._home.report_file, {x.path.name: x for x in self._workdirs.values()})
        header, rows = rank(outcomes)
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)))
        ways = [self._ways.get(workdir.path.name) for workdir in self._workdirs.values()]
        print(
            f"{ways.count('vmapped')} runs were vmapped and {ways.count('in sequence')} in sequence."
            f" Saved in {self._home.path}"
        )
