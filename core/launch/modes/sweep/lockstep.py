"""Trains a sweep's runs together, where they can share a step function and that is faster."""

import collections
import contextlib
import logging
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from core import signals
from core.config import differences
from core.errors import Diverged, Interrupted, RunError, UnsupportedModule, first_line
from core.launch.job import Job
from core.launch.loading import training_data
from core.launch.modes.profile import training_example
from core.launch.modes.sweep.stacking import StackedStep, program_of
from core.launch.modes.train.training import opened
from core.reporting import logs
from core.task import Task
from core.train import init_state, make_train_step
from core.train.loop import Updates

_log = logging.getLogger(__name__)
_TIMED_STEPS = 3


def _alike(first: Job, second: Job) -> bool:
    """Whether they differ only in the seed and in the optimiser's numbers, all of which are in the state."""
    for key, (value, _) in differences(first.config, second.config).items():
        is_hyperparameter = key.startswith("optim.") and type(value) in (int, float)
        if key != "seed" and not is_hyperparameter:
            return False
    return True


def _program(job: Job, task: Task) -> object:
    """A value that is equal for jobs with the same step, or None if the step cannot be vmapped."""
    state = init_state(task, job.config.seed, device=job.device)
    batch = training_example(task, state)
    try:
        return program_of(task, state, batch)
    except (RuntimeError, ValueError, UnsupportedModule) as error:
        # An operator without a rule, recomputation, or too little memory.
        _log.warning("This task cannot be vmapped: %s", first_line(error))
        return None


def groups(jobs: Sequence[Job]) -> Iterator[tuple[list[Job], Task]]:
    """The jobs in groups whose steps are shown to be one program, each with its first job's task."""
    waiting = list(jobs)
    while waiting:
        alike = [job for job in waiting if _alike(waiting[0], job)]
        waiting = [job for job in waiting if not _alike(alike[0], job)]
        by_program: dict[object, tuple[list[Job], Task]] = {}
        may_stack = len(alike) > 1 and alike[0].request.vmap != "off"
        while may_stack and alike:
            task = alike[0].build(training_data(alike[0])[0].spec)
            program = _program(alike[0], task)
            if program is None:  # The rest would fail in the same way.
                break
            members, _ = by_program.setdefault(program, ([], task))
            members.append(alike.pop(0))
        yield from by_program.values()
        yield from (([job], job.build(None)) for job in alike)


def _seconds(step: Callable[[], Any]) -> float:
    times = []
    for _ in range(1 + _TIMED_STEPS):
        began = time.perf_counter()
        float(step()["loss"])  # Waits for a GPU.
        times.append(time.perf_counter() - began)
    return min(times)


def worth_stacking(job: Job, task: Task, count: int) -> bool:
    """Whether `count` such runs should train together, as --vmap says or else by timing both ways."""
    if job.request.vmap == "off" or count == 1:
        return False
    state = init_state(task, device=job.device)
    batch = training_example(task, state)
    stacked = StackedStep(task)
    alone = make_train_step(task)
    states = [state] * count

    def together() -> Any:
        nonlocal states
        results = stacked(states, [[batch]] * count)
        states = [new_state for new_state, _ in results]
        _, metrics = results[0]
        return metrics

    try:
        seconds = _seconds(together)
    except RuntimeError as error:  # Too little memory for all of them.
        _log.warning("This task cannot be vmapped: %s", first_line(error))
        return False
    if job.request.vmap == "on":
        return True
    apart = count * _seconds(lambda: alone(state, batch)[1])
    _log.info(
        "A step of %d runs takes %.1f ms vmapped, and %.1f ms in sequence.", count, 1e3 * seconds, 1e3 * apart
    )
    return seconds < apart


def train_together(jobs: Sequence[Job], task: Task, on_diverged: Callable[[Job, Diverged], None]) -> None:
    """Trains each job as usual, but takes the steps that they ask for as one stacked step of `task`."""
    runs = {member: _updates(job) for member, job in enumerate(jobs)}
    step = StackedStep(task)
    answers: dict[int, Any] = dict.fromkeys(runs)
    with signals.deferred():
        try:
            while runs:
                # Runs that resumed at different steps may ask with batches of different shapes.
                asking: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
                for member, run in list(runs.items()):
                    try:
                        with logs.speaking(member, aloud=member == min(runs)):
                            state, batches = run.send(answers[member])
                    except (StopIteration, Diverged) as end:
                        del runs[member]
                        if isinstance(end, Diverged):
                            on_diverged(jobs[member], end)
                    else:
                        shapes = tuple(x.shape for batch in batches for x in batch.values())
                        asking[shapes][member] = (state, batches)
                signals.check()
                for members in asking.values():
                    answers |= zip(members, step(*zip(*members.values(), strict=True)), strict=True)
        except Exception as error:
            reason = error if isinstance(error, Interrupted) else Interrupted(signal.SIGTERM)
            for member, run in runs.items():  # Each saves its state, and ends.
                with logs.speaking(member, aloud=False), contextlib.suppress(RunError):
                    run.throw(reason)
            raise


def _updates(job: Job) -> Updates[None]:
    with opened(job) as run:
        yield from run.updates(donate=False)
