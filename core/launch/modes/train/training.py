"""--mode=train: carries out a plan to start, branch or resume a run, and then evaluates it."""

import contextlib
import dataclasses
import hashlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

from core import distributed, signals
from core.config import flatten
from core.config.base import HARMLESS_KEYS
from core.data import Data
from core.datasets.overview import overview
from core.distributed.group import patiently
from core.distributed.shards import wholes_on_main
from core.errors import Diverged, Interrupted, RunError, UserError, first_line
from core.files import write_json
from core.launch.job import Job
from core.launch.loading import data_difference, training_data
from core.launch.modes.evaluate import left_out, make_runner
from core.launch.modes.train import inferring, starting, tracking
from core.launch.modes.train.recorder import Recorder
from core.launch.modes.train.saver import Saver
from core.launch.plan import Action, lengths_of
from core.nn.products import cpu_has_bfloat16
from core.reporting import logs
from core.reporting.events import events_in, read_steps
from core.reporting.markup import Html
from core.reporting.metrics_log import read_rows
from core.reporting.pages import save_figures, write_report
from core.reporting.results import format_results
from core.state import State
from core.storage import Header, Summary, Workdir, read_weights
from core.storage.checkpoints import Checkpoints
from core.storage.records import Goal, ScoredWeights
from core.storage.workdir_contents import survey
from core.task import Task
from core.train import Observer, evaluate, make_train_step
from core.train.evaluation import is_out_of_patience, is_over
from core.train.initial import trainable_names
from core.train.layout import gathered_cuts, layout_of, sharded_cuts, with_weights
from core.train.loop import Loop, Updates, drive
from core.train.step import make_layer_probe
from core.writers import chosen

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Training:
    """A run that has proved sound, in its locked workdir."""

    job: Job
    task: Task
    data: Data
    workdir: Workdir
    header: Header
    warnings: list[str]
    loop: Loop

    def updates(self, *, donate: bool) -> Updates[Workdir]:
        """Trains, saves the state that training ends or is stopped in, and evaluates it."""
        observer = self.loop.observer
        try:
            with contextlib.closing(observer) if isinstance(observer, Saver) else contextlib.nullcontext():
                state = yield from self.loop.updates(donate=donate)
                if isinstance(observer, Saver):
                    observer.save(state)
            _evaluate(self, state)
        except Interrupted:
            if distributed.is_main():
                step = max(Checkpoints(self.workdir.checkpoints).paths())
                _summarize(self, Summary(step=step, finished=False))
                _log.info("Saved step %d in %s.", step, self.workdir.path)
            distributed.barrier()  # torchrun ends every process once one has exited.
            raise
        except Diverged:
            if distributed.is_main():
                _summarize(self, Summary(step=int(self.loop.state["step"]), finished=False, diverged=True))
                write_report(self.workdir)
            raise
        if isinstance(observer, Recorder):
            tracking.send_results(observer.writer, self.workdir)
        return self.workdir


def train_and_print(job: Job) -> None:
    """Runs the job, and prints its results."""
    workdir = train(job)
    if distributed.is_main():
        summary = workdir.summary()
        status = "Finished" if summary["finished"] else "Stopped"
        scored = summary.get("weights", ScoredWeights(file="its weights", step=summary["step"]))
        print(f"{status} at step {summary['step']}. Results of {scored['file']} (step {scored['step']}):")
        print(format_results(summary["metrics"]))
        if summary.get("skipped_files"):
            print(f"There were {summary['skipped_files']:,} skipped files.")
        print(f"Saved in {workdir.path}; see its report.html.")


def train(job: Job) -> Workdir:
    """Starts, branches or resumes the job's run, evaluates it, and returns its workdir."""
    if job.plan.action is Action.SHOW:
        return _show(job)
    with opened(job) as run:
        step = make_train_step(run.task, donate=True)
        return drive(run.updates(donate=True), step)


@contextlib.contextmanager
def opened(job: Job) -> Iterator[Training]:
    """The job's run, ready for its first step. Nothing is written until all has proved sound."""
    with contextlib.ExitStack() as stack:
        early_log = stack.enter_context(logs.remembered())
        warnings = stack.enter_context(logs.warnings())
        job.announce()
        chosen.check(job.config.log.writers, job.project.writers)
        if job.contents.is_run:  # At once, so that a second process is told before it reads its data.
            stack.enter_context(_claimed(job, Workdir(job.contents.path)))
        data, earlier_record = training_data(job)
        task = job.build(data.spec)
        with patiently():
            if distributed.is_main():
                for heading, text in overview(data).items():
                    _log.info("%s: %s.", heading, text)
        starting.check_duration(job, task, data)
        inferring.check_environments(job, task, data)
        header = starting.make_header(job, task, data, earlier_record)
        state = starting.starting_state(job, task, data, header)
        data = starting.with_features(job, task, data, state)

        workdir = job.make_workdir()
        if not job.contents.is_run:
            stack.enter_context(_claimed(job, workdir))
        config = job.config
        loop = Loop(
            task=task,
            state=state,
            data=data,
            observer=Observer(),
            workers=config.data.workers,
            eval_batch_size=config.eval.batch_size,
            eval_every=config.eval.every,
            eval_every_steps=config.eval.every_steps,
            stop_at_step=config.train.stop_at_step,
            scratch=workdir.scratch,
            outputs=workdir.outputs if config.eval.keep_outputs else None,
            probe=make_layer_probe(task, config.train.log_every) if config.log.layers else None,
        )
        del state  # Or its memory would stay in use to the end.
        run = Training(job, task, data, workdir, header, warnings, loop)
        stack.enter_context(_logged(run, early_log))
        stack.enter_context(signals.deferred())
        if distributed.is_main():
            _begin(run, loop.state)
        header["spec"] = header["spec"] | inferring.inferred_spec(job, task, data, workdir, train)
        loop.data = inferring.for_training(task, data, header["spec"])
        if distributed.is_main():
            loop.observer = Recorder(job, workdir, task, header, loop.state, stack)
        elif layout_of(task, trainable_names(task)):
            loop.observer = Saver(workdir, task, config.train, header, loop.state)
        yield run


def _show(job: Job) -> Workdir:
    """A finished run, which may be in a read-only folder."""
    job.announce()
    workdir = Workdir(job.contents.path)
    if job.plan.checks_data and job.contents.trained:
        data, _ = training_data(job)
        difference = data_difference(job.contents.trained.header, data)
        if difference:
            raise UserError(
                f"{workdir.path} has finished, and its results are of other data ({difference}).\n"
                "To score its weights on this data, add --mode=eval. To train on it, choose a new --workdir."
            )
    length = "train.steps" if job.config.train.steps else "train.epochs"
    _log.info("This run has finished. To train it longer, raise %s and add --extend.", length)
    if not distributed.is_main():
        return workdir
    tracking.catch_up(job, workdir)
    if not workdir.report_file.exists():
        try:
            write_report(workdir)
        except RunError as error:
            _log.warning("report.html is missing, and was not written again. %s", first_line(error))
    return workdir


@contextlib.contextmanager
def _claimed(job: Job, workdir: Workdir) -> Iterator[None]:
    """Rank 0 locks the workdir, which must still hold what the plan was made from."""
    if not distributed.is_main():
        yield
        return
    with workdir.locked():
        now = survey(workdir, verify=False)
        if (now.checkpoints, now.weights) != (job.contents.checkpoints, job.contents.weights):
            raise UserError(f"Another process has just trained in {workdir.path}. Run the command again.")
        list(read_rows(workdir.metrics_file))  # A file of the wrong shape is refused before any is changed.
        yield


@contextlib.contextmanager
def _logged(run: Training, early_log: list[logging.LogRecord]) -> Iterator[None]:
    """Sends the log to the workdir, with whatever ends the run."""
    with logs.to_file(run.workdir.log_file, early_log) if distributed.is_main() else contextlib.nullcontext():
        try:
            yield
        except RunError as error:
            if isinstance(error, Interrupted):
                error.flags = (f"--workdir={run.workdir.path}",)
            _log.error("%s", error, extra={"file_only": True})
            raise


def _begin(run: Training, state: State) -> None:
    """Marks the workdir as this run's, and says what is about to be trained."""
    job = run.job
    workdir = run.workdir
    if not job.contents.has_trained and job.contents.config and _is_another_run(job):
        chosen.forget(workdir.path)
        shutil.rmtree(workdir.reference, ignore_errors=True)
    first_flags = _first_flags(job)
    if job.plan.source:
        workdir.keep_source(job.plan.source.path)
    summary = job.contents.summary
    if summary.get("finished") or summary.get("diverged"):  # That is about to be out of date.
        _summarize(run, Summary(step=int(state["step"]), finished=False))
    workdir.describe(config=run.header["config"], **(job.plan.description | {"flags": first_flags}))

    sizes = {name: param.numel() for name, param in run.task.blueprint.shapes()["params"].items()}
    total, training = sum(sizes.values()), sum(sizes[name] for name in trainable_names(run.task))
    which = f"of which {training:,} train" if training < total else "which all train"
    params = f"{total:,} parameters, {which}"
    processes = f" × {distributed.world_size()} processes" if distributed.world_size() > 1 else ""
    _log.info("Training in %s on %s%s: %s.", workdir.path, job.device.type, processes, params)
    is_float32_on_cpu = job.device.type == "cpu" and job.config.train.precision in ("auto", "float32")
    if is_float32_on_cpu and cpu_has_bfloat16():
        _log.info("This CPU has bfloat16 instructions, so train.precision=bfloat16 is faster.")


def _is_another_run(job: Job) -> bool:
    """Whether a workdir that was killed before its first checkpoint starts again with another config."""
    before = flatten(job.contents.config or {})
    now = flatten(job.config)
    return any(before.get(key) != value for key, value in now.items() if key not in HARMLESS_KEYS)


def _first_flags(job: Job) -> dict[str, str]:
    """Hashes of the user's own flags as the run began with them. Warns if they differ from this command's."""
    own_flags = {  # A flag may hold a secret, so only its hash is saved.
        name: hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
        for name, text in job.request.own_flags.items()
    }
    if not job.contents.has_trained:
        return own_flags
    first_flags = job.contents.description.get("flags", {})
    differing = [name for name in own_flags | first_flags if own_flags.get(name) != first_flags.get(name)]
    if differing:
        _log.warning(
            "The run began with another --%s. A run saves its config, and not your own flags.",
            ", --".join(sorted(differing)),
        )
    return first_flags


def _evaluate(run: Training, state: State) -> None:
    """Scores the saved file, so that --mode=eval gives the same figures, and writes the results."""
    task = run.task
    data = run.data
    workdir = run.workdir
    weights_file = distributed.from_main(lambda: str(workdir.weights()))
    weights = read_weights(weights_file, cuts=sharded_cuts(task))
    runner = make_runner(run.job, task, weights.unsaved | weights.tensors)
    figures: list[Html] = []
    metrics = evaluate(task, runner, data, data.reported, workdir.outputs, figures)
    if task.figures:
        state = with_weights(state, lambda params: wholes_on_main(params, gathered_cuts(task)))
    if not distributed.is_main():
        return
    skipped = int(state["skipped"])
    if skipped:
        _log.warning("%d of %d steps were skipped for non-finite gradients.", skipped, state["step"])
    # The summary says that the run is over, so it follows all that cannot be made again from the workdir.
    workdir.report_file.unlink(missing_ok=True)
    save_figures(workdir, figures + (task.figures(state, data) if task.figures else []))
    if is_out_of_patience(task.recipe, state):
        _log.info("Ended early: %d evaluations in a row gave no better score.", state["patience"]["waited"])
    results = Summary(
        step=int(state["step"]),
        finished=is_over(task.recipe, state),
        metrics=metrics,
        weights=ScoredWeights(file=Path(weights.origin).name, step=weights.step),
        skipped_steps=skipped,
    )
    _summarize(run, results)
    write_report(workdir)
    _log.info("Results:\n%s", format_results(metrics), extra={"file_only": True})


def _summarize(run: Training, results: Summary) -> None:
    """Writes summary.json: the results, with what is known of the run apart from them."""
    summary: Summary = {**results, **left_out(run.data)}
    summary.update(lengths_of(run.job.config))
    summary.setdefault("metrics", {})
    summary["warnings"] = run.warnings
    summary["events"] = events_in(read_steps(run.workdir.steps_file))
    goals = [Goal(metric=best.metric, higher_is_better=best.higher_is_better) for best in run.task.best]
    summary["goal"] = goals[0] if goals else None
    summary["provenance"] = run.job.provenance() | {"data_fingerprint": run.header["fingerprint"]}
    write_json(run.workdir.summary_file, summary)
