"""--vmap=on: trains a sweep's runs together, where they can share a step function."""

import collections
import contextlib
import logging
import signal
from collections.abc import Sequence
from typing import Any

from core import signals
from core.config import differences
from core.errors import Diverged, Interrupted, RunError, UnsupportedModule, first_line
from core.launch.job import Job
from core.launch.loading import quietly, training_data
from core.launch.modes.profile import training_example
from core.launch.modes.sweep.members import Member
from core.launch.modes.sweep.stacking import StackedStep, program_of
from core.launch.modes.train.training import opened
from core.reporting import logs
from core.task import Task
from core.train import init_state
from core.train.loop import Updates

_log = logging.getLogger(__name__)
MAX_GROUP = 16  # Each member has its state and data in memory, and several open files.


def _alike(first: Member, second: Member) -> bool:
    """Whether they differ only in the seed and in the optimiser's numbers, all of which are in the state."""
    for key, (value, _) in differences(first.draft.config, second.draft.config).items():
        is_hyperparameter = key.startswith("optim.") and type(value) in (int, float)
        if key != "seed" and not is_hyperparameter:
            return False
    return True


def groups(members: Sequence[Member]) -> list[tuple[list[Member], Task]]:
    """Groups of two or more whose steps are shown to be one program, each with its first member's task.

    They follow from the sweep's points alone, and not from which runs are left, since rounding may.
    """
    found = []
    waiting = list(members)
    while waiting:
        alike = [member for member in waiting if _alike(waiting[0], member)][:MAX_GROUP]
        taken = {member.name for member in alike}
        waiting = [member for member in waiting if member.name not in taken]
        by_program: dict[str, tuple[list[Member], Task]] = {}
        for member in alike if len(alike) > 1 else ():
            job = member.draft
            with quietly():
                task = job.build(training_data(job)[0].spec)
            state = init_state(task, job.config.seed, device=job.device)
            try:
                program = program_of(task, state, training_example(task, state))
            except (RuntimeError, ValueError, UnsupportedModule) as error:
                _log.warning("This task cannot be vmapped: %s", first_line(error))
                break  # The rest would fail in the same way.
            by_program.setdefault(program, ([], task))[0].append(member)
        found += [(group, task) for group, task in by_program.values() if len(group) > 1]
    return found


def train_together(jobs: Sequence[Job | None], task: Task) -> dict[int, Diverged]:
    """Trains each job as usual, but takes the steps that they ask for as one stacked step of `task`.

    Args:
        jobs: None keeps the place of a member that is over. The stack always has the same size.

    Returns:
        The errors of those that diverged, by their places.
    """
    runs = {place: _updates(job, len(jobs)) for place, job in enumerate(jobs) if job}
    step = StackedStep(task)
    answers: dict[int, Any] = dict.fromkeys(runs)
    errors = {}
    with signals.deferred():
        try:
            while runs:
                # Runs that resumed at different steps may ask with batches of different shapes.
                asking: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
                for place, run in list(runs.items()):
                    try:
                        with logs.speaking(place, aloud=place == min(runs)):
                            state, batches = run.send(answers[place])
                    except (StopIteration, Diverged) as end:
                        del runs[place]
                        if isinstance(end, Diverged):
                            errors[place] = end
                    else:
                        shapes = tuple(x.shape for batch in batches for x in batch.values())
                        asking[shapes][place] = (state, batches)
                signals.check()
                for members in asking.values():
                    filler = next(iter(members.values()))
                    results = step(*zip(*(members.get(x, filler) for x in range(len(jobs))), strict=True))
                    answers |= {place: results[place] for place in members}
        except Exception as error:
            reason = error if isinstance(error, Interrupted) else Interrupted(signal.SIGTERM)
            for place, run in runs.items():  # Each saves its state, and ends.
                with logs.speaking(place, aloud=False), contextlib.suppress(RunError):
                    run.throw(reason)
            raise
    return errors


def _updates(job: Job, members: int) -> Updates[None]:
    with opened(job) as run:
        run.loop.workers //= members  # The group has as many readers as one run would.
        yield from run.updates(donate=False)
