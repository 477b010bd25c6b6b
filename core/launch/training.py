"""--mode=train: starts, resumes, extends or branches a run, then evaluates it."""

import contextlib
import logging
from collections.abc import Generator
from typing import Any

from core import distributed, signals
from core.data import Data
from core.data.source import fingerprint
from core.errors import Interrupted, RunError, UserError, abridge
from core.launch import resuming
from core.launch.applying import load_data, make_runner
from core.launch.job import Job
from core.launch.recorder import Recorder
from core.reporting import logs
from core.reporting.markup import Html
from core.reporting.metrics_log import write_pictures
from core.reporting.pages import save_figures
from core.state import State
from core.storage import Workdir, read_weights
from core.storage.atomic import write_json
from core.storage.checkpoints import Checkpoints
from core.task import Task
from core.train import evaluate, init_state
from core.train.loop import Request, drive, fit_steps

_log = logging.getLogger(__name__)


def train(job: Job) -> None:
    """Runs the job, and prints its results."""
    workdir = drive(training_steps(job))
    if distributed.is_main():
        summary = workdir.summary()
        status, scored = "Finished" if summary["finished"] else "Stopped", summary["weights"]
        print(f"{status} at step {summary['step']}. Results of {scored['file']} (step {scored['step']}):")
        skipped = {"skipped files": summary["skipped_files"]} if summary["skipped_files"] else {}
        print(logs.format_table(summary["metrics"] | skipped))
        print(f"Saved in {workdir.path}; see its report.html.")


def training_steps(job: Job) -> Generator[Request, Any, Workdir]:
    """The run, as a loop for `drive`. Nothing is written until config, data and weights prove sound."""
    with contextlib.ExitStack() as stack:
        early_log = stack.enter_context(logs.remembered())
        locked = job.workdir is not None and job.workdir.holds_run
        if job.workdir and locked:
            _lock(job.workdir, stack)
        elif job.workdir and distributed.is_main():
            job.workdir.check_unclaimed()
        # Rank 0 looks for everyone, before any process can write.
        resume = distributed.from_main(lambda: job.workdir is not None and resuming.has_trained(job.workdir))
        if job.workdir and resume:
            resuming.check_config(job, job.workdir)
            if resuming.finished_summary(job, job.workdir):
                _log.info("This run has finished. To train it longer, raise train.epochs and add --extend.")
                return job.workdir
        elif job.options.extend:
            raise UserError("--extend needs the --workdir of a run that has trained.")

        data = load_data(job, None)
        task = job.project.build(job.config, data.spec)
        average = task.recipe.average
        header = {
            "project": job.project.name,
            "config": job.config.to_dict(),
            "spec": data.spec,
            "fingerprint": fingerprint(data.splits),
            "averaged": average is not None and average.for_inference,
        }
        state = _starting_state(job, task, header["fingerprint"], resume)

        workdir = job.make_workdir()
        if not locked:
            _lock(workdir, stack)
            if distributed.is_main() and not resume and resuming.has_trained(workdir):
                raise UserError(f"Another process has just trained in {workdir.path}. Run the command again.")
        if distributed.is_main():
            workdir.describe(job.project.name, job.recipe, header["config"], job.changes())
            if not resume:
                for best in task.best:
                    (workdir.path / f"{best.name}.safetensors").unlink(missing_ok=True)
            stack.enter_context(logs.to_file(workdir.log_file, early_log))
        rest = _fit_and_report(job, task, state, data, workdir, header, resume)
        del state  # Or its memory would be held until the run ends.
        try:
            yield from rest
        except RunError as error:
            _log.error("%s", error, extra={"file_only": True})
            raise
    return workdir


def _lock(workdir: Workdir, stack: contextlib.ExitStack) -> None:
    if distributed.is_main():
        stack.enter_context(workdir.locked())


def _starting_state(job: Job, task: Task, data_fingerprint: str, resume: bool) -> State:
    config = job.config
    checkpoint = resuming.newest_checkpoint(job.workdir) if job.workdir and resume else job.branch
    if checkpoint is None:
        weights = task.initial() if task.initial else {}
        if config.init.weights:
            weights |= job.fit_weights(task, job.read_weights(config.init.weights), to_train=True)
        return init_state(task, config.seed, device=job.device, weights=weights)

    resuming.check_data(checkpoint, data_fingerprint)
    state = checkpoint.restore(init_state(task, config.seed, device=job.device), branch=not resume)
    if not resume:
        # The state's place in the data is a count of batches.
        if (size := checkpoint.header["config"]["train"]["batch_size"]) != config.train.batch_size:
            raise UserError(
                f"A branch keeps its run's train.batch_size, {size}. Use init.weights to change it."
            )
        if (done := int(state["epoch"])) >= config.train.epochs:
            raise UserError(f"{checkpoint.path} has done {done} epochs. Set a larger train.epochs to go on.")
    _log.info(
        "%s %s, at step %d.", "Resuming from" if resume else "Branching from", checkpoint.path, state["step"]
    )
    return state


def _fit_and_report(
    job: Job, task: Task, state: State, data: Data, workdir: Workdir, header: dict[str, Any], resume: bool
) -> Generator[Request, Any, None]:
    config = job.config
    sizes = ", ".join(f"{len(source):,} {name}" for name, source in data.splits.items())
    params = sum(param.numel() for param in state["params"].values())
    processes = f" × {distributed.world_size()} processes" * (distributed.world_size() > 1)
    _log.info("Training in %s on %s%s.", workdir.path, job.device.type, processes)
    _log.info("%s parameters; examples: %s.", f"{params:,}", sizes)
    if classes := data.spec.get("classes"):
        _log.info("Classes: %s.", abridge([str(name) for name in classes], 10))

    def summarize(step: int, finished: bool, **more: Any) -> None:
        provenance = job.provenance() | {"data_fingerprint": header["fingerprint"]}
        summary = {"step": step, "finished": finished, "epochs": config.train.epochs, "metrics": {}, **more}
        goal = next(({"metric": x.metric, "higher_is_better": x.higher_is_better} for x in task.best), None)
        about = {"skipped_files": len(data.skipped), "goal": goal, "provenance": provenance}
        write_json(workdir.summary_file, summary | about)

    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.deferred())
        recorder = Recorder(workdir, task, config.train, header, state) if distributed.is_main() else None
        if recorder:
            stack.callback(recorder.close)
            if resume and workdir.summary().get("finished"):
                summarize(int(state["step"]), finished=False)
        loop = fit_steps(
            task,
            state,
            data,
            workers=config.data.workers,
            eval_batch_size=config.eval.batch_size,
            eval_every=config.eval.every,
            stop_at_step=config.train.stop_at_step,
            scratch=workdir.scratch,
            observer=recorder,
        )
        del state
        try:
            state = yield from loop
        except Interrupted:
            if recorder:
                step = max(Checkpoints(workdir.checkpoints).paths())
                summarize(step, finished=False)
                _log.info("Saved step %d. Go on with --workdir=%s", step, workdir.path)
            distributed.barrier()  # torchrun ends every process once one has exited.
            raise
        if recorder:
            recorder.save(state)

    # The saved file is what gets scored, so that --mode=eval gives the same figures.
    weights = read_weights(distributed.from_main(lambda: str(workdir.weights())))
    runner, figures = make_runner(job, task, weights.unsaved | weights.tensors), list[Html]()
    metrics = evaluate(task, runner, data, data.reported, workdir.outputs, figures)
    if distributed.is_main():
        write_pictures(workdir.tensorboard, weights.step or 0, sorted(workdir.outputs.glob("*.png")))
        if skipped := int(state["skipped"]):
            _log.warning("%d of %d steps were skipped for non-finite gradients.", skipped, state["step"])
        finished = int(state["epoch"]) >= task.recipe.epochs
        scored = {"file": weights.origin.rpartition("/")[2], "step": weights.step}
        summarize(int(state["step"]), finished, metrics=metrics, weights=scored, skipped_steps=skipped)
        save_figures(workdir, figures + (task.figures(state, data) if task.figures else []))
        _log.info("Results:\n%s", logs.format_table(metrics), extra={"file_only": True})
