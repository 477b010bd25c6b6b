"""--mode=sweep: an ordinary run for each point of a search, sweep.json, and a table of the results.

Any number of processes may work on one sweep. Each trains whichever runs it can claim.
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Sequence

from core import signals
from core.errors import Diverged, Interrupted, UserError, first_line
from core.files import write_json
from core.launch import torch_settings
from core.launch.job import Job
from core.launch.modes.sweep import halving, lockstep, workers
from core.launch.modes.sweep.members import Member, members_of
from core.launch.modes.sweep.records import RunEntry, command_of, read_sweep, swept_keys
from core.launch.modes.train.training import train
from core.launch.plan import Action
from core.paths import user_path
from core.reporting import logs
from core.reporting.comparison import describe
from core.reporting.pages import write_comparison
from core.reporting.studies import Study, check_table_file
from core.storage import Summary, Workdir
from core.task import Task
from core.writers import chosen
from core.writers.writer import Group

_log = logging.getLogger(__name__)
_VMAPPED = "vmapped"
_IN_SEQUENCE = "in sequence"


def sweep_and_print(job: Job) -> None:
    """Runs what is not yet finished, and prints the table if that was the last of it."""
    request = job.request
    if request.output:
        check_table_file(user_path(request.output))
    home, is_over = sweep(job)
    if workers.is_worker():
        return
    if not is_over:
        print(f"Other commands are training the rest of {home.path}. The last to end writes its table.")
        return
    study = study_of(home).showing(request.metrics)
    print(study.as_text())
    ways = [entry.get("trained") for entry in read_sweep(home)["runs"]]
    vmapped, in_sequence = ways.count(_VMAPPED), ways.count(_IN_SEQUENCE)
    print(f"{vmapped} runs were vmapped and {in_sequence} in sequence. Saved in {home.path}")
    if request.output:
        study.write_table(user_path(request.output), study.default_method)


def sweep(job: Job) -> tuple[Workdir, bool]:
    """Trains what no other process has claimed. Gives the sweep's folder, and whether nothing is left."""
    if job.contents.is_run:
        raise UserError(f"{job.contents.path} holds a single run. Give the sweep another --workdir.")
    work = _Sweep(job)
    try:
        with signals.handled():
            return work.home, work.run()
    except Interrupted as error:
        error.flags = ("--mode=sweep", f"--workdir={work.home.path}")
        raise


def study_of(home: Workdir) -> Study:
    """All the runs that have begun in a sweep, those of its earlier commands too."""
    entries = read_sweep(home)["runs"]
    runs = {entry["workdir"]: Workdir(home.path / entry["workdir"]) for entry in entries}
    return Study.of({name: run for name, run in runs.items() if run.holds_run}, swept_keys(home))


def _is_pending(member: Member, rung: int) -> bool:
    """Whether it has yet to reach the rung, or with 0 its end."""
    if rung:
        return not (str(rung) in halving.scores(member.workdir) or member.has_diverged())
    return not member.is_settled()


class _Sweep:
    """One process's work on a sweep. Making it checks every run, and then creates the sweep's folder."""

    def __init__(self, job: Job) -> None:
        saved = read_sweep(job.workdir)
        self._job = job
        self._command = command_of(job.request, saved)
        self._members, self._recipes = members_of(job, self._command, saved)
        self._began_stacked = {x["workdir"] for x in saved.get("runs", []) if x.get("trained") == _VMAPPED}
        self._factor = self._command["halving"]
        if self._command["vmap"] not in ("", "auto", "on", "off"):
            raise UserError(f"--vmap is {self._command['vmap']!r}, but must be on or off.")
        if self._factor < 0 or self._factor == 1 or (self._factor and self._command["vmap"] == "on"):
            raise UserError("--halving takes a factor of 2 or more, or 0 for none, and no --vmap=on.")
        self._rungs = halving.rungs(self._members, self._factor) if self._factor else []
        for member in [] if workers.is_worker() else self._members:  # A mistake should not wait for its turn.
            self._check(member)
        self.home = job.make_workdir()
        group = Group(self.home.path, self._members[0].group.failed)  # A new folder's name is known only now.
        self._members = [dataclasses.replace(member, group=group) for member in self._members]

    def _check(self, member: Member) -> None:
        member.draft.build(None)
        if self._job.workdir and member.workdir.path.exists():
            with workers.claimed(member.workdir.path) as is_ours:
                job = member.job() if is_ours else None
                if job and self._rungs and _is_pending(member, self._rungs[0]):
                    halving.step_of(job, self._rungs[0])
                if job and job.plan.action is Action.SHOW:
                    train(job)  # This only checks its data, and sends it to any tracker that lacks it.
                    return
        elif self._rungs and member is self._members[0]:  # This reads the data, so one stands for all.
            halving.step_of(member.draft, self._rungs[0])
        chosen.check(member.draft.config.log.writers, self._job.project.writers)

    def run(self) -> bool:
        """Trains, and gives whether every run is over."""
        self._save()
        try:
            count = min(self._job.request.parallel or 1, len(self._members))
            if count > 1 and not workers.is_worker():
                # This process then finds nothing left, unless a worker was killed or failed.
                workers.run_workers(self._job, self.home, count)
            members = self._members
            for rung in self._rungs:
                while not self._train_all(members, rung):
                    time.sleep(workers.POLL_SECONDS)
                members = halving.promoted(members, rung, self._factor)
            is_over = self._train_all(members, 0)
        finally:
            self._save()
        if is_over:
            with workers.claimed(self.home.path, wait=True):
                write_comparison(self.home.report_file, study_of(self.home))
            if not workers.is_worker() and all(member.has_diverged() for member in members):
                which = "promoted run" if self._rungs else "run"
                raise Diverged(f"Every {which} of {self.home.path} diverged. Try lower values of optim.lr.")
        return is_over

    def _train_all(self, members: Sequence[Member], rung: int) -> bool:
        """Trains those that are not claimed, and gives whether none is pending."""
        pending = [member for member in members if _is_pending(member, rung)]
        if not pending:
            return True
        vmap = self._command["vmap"]
        may_stay_stacked = self._began_stacked if vmap != "off" and not self._factor else ()
        groups = lockstep.groups([x for x in members if vmap == "on" or x.name in may_stay_stacked])
        stacked = {member.name for group, _ in groups for member in group}
        turns = [*groups, *(([member], None) for member in pending if member.name not in stacked)]
        # Another process may have died in the meantime, and left its run.
        while [group for group, task in turns if self._try_to_train(group, task, rung)]:
            pass
        return not any(_is_pending(member, rung) for member in pending)

    def _try_to_train(self, group: Sequence[Member], stacked_task: Task | None, rung: int) -> bool:
        """Trains the group's pending runs, if there are any and no other process has claimed the group."""
        if not any(_is_pending(member, rung) for member in group):
            return False
        with workers.claimed(group[0].workdir.path) as is_ours:
            pending = [member for member in group if is_ours and _is_pending(member, rung)]
            if not pending:
                return False
            way = _VMAPPED if stacked_task else _IN_SEQUENCE
            self._save({member.name: way for member in pending})
            with torch_settings.chosen(group[0].draft.config.train, self._job.device):
                if stacked_task:
                    _log.info("Training %d of the %d runs, vmapped.", len(pending), len(self._members))
                    jobs = [member.job() if member in pending else None for member in group]
                    errors = lockstep.train_together(jobs, stacked_task)
                else:
                    errors = self._train_alone(group[0], rung)
            for place, error in errors.items():
                member = group[place]
                _log.warning("%s: %s", describe(member.settings), first_line(error))
                if not member.workdir.summary().get("diverged"):  # The first model of robust.infer has.
                    summary = Summary(step=0, finished=False, diverged=True, metrics={})
                    write_json(member.workdir.summary_file, summary)
            return True

    def _train_alone(self, member: Member, rung: int) -> dict[int, Diverged]:
        job = member.job()
        if rung:
            job = member.job(**{"train.stop_at_step": halving.step_of(job, rung)})
        until = f", to step {job.config.train.stop_at_step}" if rung else ""
        _log.info("Training %s%s.", describe(member.settings), until)
        # Several workers' lines would be hard to tell apart. Each run's log.txt has them.
        with logs.speaking(0, aloud=False) if workers.is_worker() else contextlib.nullcontext():
            try:
                workdir = train(job)
            except Diverged as error:
                return {0: error}
        if rung:
            halving.save_score(workdir, rung)
        return {}

    def _save(self, ways: dict[str, str] | None = None) -> None:
        """Writes sweep.json. It keeps the runs that other commands have begun. `ways` has new "trained"s."""
        with workers.claimed(self.home.path, wait=True):
            saved = read_sweep(self.home)
            earlier = {entry["workdir"]: entry for entry in saved.get("runs", [])}
            settings = {name: x["overrides"] for name, x in earlier.items() if x.get("trained")}
            settings |= {member.name: member.settings for member in self._members}
            entries = []
            for name, values in settings.items():
                way = (ways or {}).get(name, earlier[name].get("trained") if name in earlier else None)
                # While runs are being claimed, reading every summary each time would take quadratic time.
                entry = earlier[name] if ways and name in earlier else self._entry(name, values)
                entries.append(entry | {"trained": way})
            recipes = self._recipes | saved.get("recipes", {})
            write_json(self.home.sweep_file, {"command": self._command, "recipes": recipes, "runs": entries})
            if set(self._members[0].draft.config.log.writers) - {"tensorboard"}:
                chosen.identity(self.home.path)  # Made once, for all processes.

    def _entry(self, name: str, settings: dict[str, object]) -> RunEntry:
        workdir = Workdir(self.home.path / name)
        metrics = workdir.summary().get("metrics", {})
        return RunEntry(overrides=settings, metrics=metrics, workdir=name, status=workdir.status())
