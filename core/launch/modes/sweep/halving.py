"""Successive halving (Jamieson and Talwalkar, 2016), with runs that pause at each rung and then resume.

Each run keeps its scores at the rungs in its own workdir. Who is promoted follows from those files alone,
so every worker, at any time, comes to the same answer.
"""

import collections
import itertools
import math
import statistics
from collections.abc import Sequence

from core.errors import UserError
from core.files import read_json, write_json
from core.launch.job import Job
from core.launch.loading import quietly, training_data
from core.launch.modes.sweep.members import Member
from core.reporting.comparison import REPEATS
from core.storage import Workdir
from core.storage.records import checked


def _settings(members: Sequence[Member]) -> list[list[list[Member]]]:
    """For each named config, its settings, and for each of those its seeds and folds."""
    configs: dict[str, dict[str, list[Member]]] = collections.defaultdict(dict)
    for member in members:
        setting = repr([value for key, value in member.settings.items() if key not in REPEATS])
        configs[member.settings.get("config", "")].setdefault(setting, []).append(member)
    return [list(settings.values()) for settings in configs.values()]


def rungs(members: Sequence[Member], factor: int) -> list[int]:
    """For each rung, in order, the number that a run's length is divided by to get there.

    There are as many as leave `factor` settings of a config to finish, and at least one.
    """
    most = max(map(len, _settings(members)))
    if most < 2:
        raise UserError("--halving chooses among settings, so sweep a key other than the seed or the config.")
    if any(member.draft.config.train.stop_at_step for member in members):
        raise UserError("--halving sets train.stop_at_step by itself. Leave that at 0.")
    count = next(number for number in itertools.count(1) if factor ** (number + 2) > most)
    return [factor**power for power in range(count, 0, -1)]


def step_of(job: Job, rung: int) -> int:
    """The step at which the job's run pauses."""
    spec = job.saved_header.get("spec")
    if spec is None:
        with quietly():
            data, _ = training_data(job)
        spec = data.spec
        if "val" not in data.splits or not job.build(spec).best:
            raise UserError(
                "--halving needs validation scores: a val split (see data.holdout), and a task with a `best`."
            )
    step = math.ceil(job.build(spec).recipe.total_steps / rung)
    if max(job.contents.checkpoints, default=0) > step:
        raise UserError(
            f"{job.contents.path} has gone past step {step}, where this --halving would score it.\n"
            "Keep the sweep's --halving and about as many settings, or choose a new --workdir."
        )
    return step


def scores(workdir: Workdir) -> dict[str, float | None]:
    """The run's validation scores by rung, signed so that higher is better, or None if not finite."""
    file = workdir.rungs_file
    return checked(read_json(file), dict[str, float | None], file) if file.exists() else {}


def save_score(workdir: Workdir, rung: int) -> None:
    """Keeps the score of a run that has just paused, or has ended before the rung."""
    summary = workdir.summary()
    goal = summary["goal"]
    if goal is None or f"val/{goal['metric']}" not in summary["metrics"]:
        raise UserError(f"--halving needs validation scores, and {workdir.path} has none.")
    score = summary["metrics"][f"val/{goal['metric']}"]
    if score is not None and not goal["higher_is_better"]:
        score = -score
    write_json(workdir.rungs_file, scores(workdir) | {str(rung): score})


def promoted(members: Sequence[Member], rung: int, factor: int) -> list[Member]:
    """The runs of the best 1 / `factor` of each config's settings. Of equal ones, the earlier goes on."""

    def mean_score(runs: list[Member]) -> float:
        found = [scores(member.workdir).get(str(rung)) for member in runs]
        return statistics.fmean(-math.inf if score is None else score for score in found)

    chosen = set()
    for settings in _settings(members):
        best_first = sorted(settings, key=mean_score, reverse=True)
        chosen |= {member.name for runs in best_first[: math.ceil(len(settings) / factor)] for member in runs}
    return [member for member in members if member.name in chosen]
