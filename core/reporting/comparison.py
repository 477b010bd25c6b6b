"""Runs side by side: grouped over seeds and folds, and ranked by their validation metric."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from core.errors import UserError
from core.storage.records import Goal, Summary

REPEATS = ("seed", "data.fold")
"""Runs that differ in these alone are averaged."""


class Outcome(NamedTuple):
    """The settings that set a run apart from the others, and its summary, which may be empty."""

    settings: Mapping[str, Any]
    summary: Summary


class Setting(NamedTuple):
    """The runs that differ in their seed and fold alone, and the values that they share."""

    values: Mapping[str, Any]
    summaries: Sequence[Summary]

    @property
    def finished(self) -> list[Summary]:
        return [summary for summary in self.summaries if summary.get("finished")]

    def statistics(self, metric: str) -> tuple[float | None, float | None]:
        """The mean and sample deviation over the finished runs or, if there are none, the stopped ones."""
        found = [summary.get("metrics", {}).get(metric) for summary in self.finished or self.summaries]
        values = [value for value in found if value is not None and math.isfinite(value)]
        if not values or (self.finished and len(values) < len(found)):
            return None, None
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None

    def score(self, goal: Goal | None) -> float:
        """The mean validation score, signed so that higher is better, or −∞."""
        mean = self.statistics(f"val/{goal['metric']}")[0] if goal else None
        if goal is None or mean is None:
            return -math.inf
        return mean if goal["higher_is_better"] else -mean


def describe(settings: Mapping[str, Any]) -> str:
    """Settings on one line."""
    return " ".join(f"{key}={value}" for key, value in settings.items())


def goal_of(outcomes: Iterable[Outcome]) -> Goal | None:
    """The metric that chooses the best weights, if all the runs that have one agree on it."""
    goals = [goal for _, summary in outcomes if (goal := summary.get("goal"))]
    return goals[0] if goals and all(goal == goals[0] for goal in goals) else None


def ranked(outcomes: Sequence[Outcome]) -> list[Setting]:
    """The settings, best first. Only validation data ranks them, and those with unfinished runs go last."""
    groups: dict[str, tuple[dict[str, Any], list[Summary]]] = {}
    for settings, summary in outcomes:
        values = {key: value for key, value in settings.items() if key not in REPEATS}
        groups.setdefault(repr(values), (values, []))[1].append(summary)
    goal = goal_of(outcomes)

    def place(setting: Setting) -> tuple[bool, int, float]:
        is_finished = len(setting.finished) == len(setting.summaries)
        reached = min(x["step"] if "weights" in x else 0 for x in setting.summaries)
        return not is_finished, 0 if is_finished else -reached, -setting.score(goal)

    return sorted((Setting(*group) for group in groups.values()), key=place)


def best_of(outcomes: Sequence[Outcome], key: str) -> list[Setting]:
    """For each value of the key, such as each "config", its best setting on validation data."""
    methods: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        methods.setdefault(repr(outcome.settings.get(key)), []).append(outcome)
    chosen = []
    for runs in methods.values():
        best, *others = ranked(runs)
        has_results = any(summary.get("metrics") for summary in best.summaries)
        if others and has_results and best.score(goal_of(runs)) == -math.inf:
            raise UserError(
                f"{key}={best.values.get(key)} has several settings, and no validation score to choose by. "
                "Test data must not choose: see data.holdout."
            )
        chosen.append(best)
    return chosen
