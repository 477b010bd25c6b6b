"""Runs side by side: grouped over seeds and folds, and ranked by their validation metric."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from core.reporting.logs import format_value
from core.storage.records import Goal, Summary

_REPEATS = ("seed", "data.fold")
"""Runs that differ in these alone are averaged."""
_MAX_COLUMNS = 3


class Outcome(NamedTuple):
    """The settings that set a run apart from the others, and its summary, which may be empty."""

    settings: Mapping[str, Any]
    summary: Summary


def describe(settings: Mapping[str, Any]) -> str:
    """Settings on one line."""
    return " ".join(f"{key}={value}" for key, value in settings.items())


def rank(outcomes: Sequence[Outcome]) -> tuple[list[str], list[list[str]]]:
    """A header, and a row with mean ± sample deviation for each setting apart from the seed and fold.

    The columns are the goal's metric on each split or, if there is none, the first few metrics.
    Only validation data ranks them. A setting with unfinished runs goes after those without.
    """
    summaries = [outcome.summary for outcome in outcomes]
    goal = next((summary["goal"] for summary in summaries if summary.get("goal")), None)
    names = list(dict.fromkeys(name for summary in summaries for name in summary.get("metrics", {})))
    of_goal = [name for name in names if goal and name.partition("/")[2] == goal["metric"]]
    columns = of_goal or [name for name in names if not name.endswith("/count")][:_MAX_COLUMNS]
    groups: dict[str, list[Summary]] = {}
    for outcome in outcomes:
        settings = {key: value for key, value in outcome.settings.items() if key not in _REPEATS}
        groups.setdefault(describe(settings) or "all", []).append(outcome.summary)
    rows = []
    for label in sorted(groups, key=lambda label: _sort_key(groups[label], goal)):
        group = groups[label]
        cells = [_mean_and_deviation(_finite_values(group, name)) for name in columns]
        rows.append([label, f"{_finished_count(group)}/{len(group)}", *cells])
    is_ranked = goal is not None and f"val/{goal['metric']}" in names
    first_heading = "setting" if is_ranked else "setting (unranked: no validation data)"
    return [first_heading, "finished", *columns], rows


def _sort_key(group: Sequence[Summary], goal: Goal | None) -> tuple[bool, float]:
    is_unfinished = _finished_count(group) < len(group)
    scores = _finite_values(group, f"val/{goal['metric']}") if goal else []
    if goal is None or not scores:
        return is_unfinished, math.inf
    mean = statistics.fmean(scores)
    return is_unfinished, -mean if goal["higher_is_better"] else mean


def _finished_count(group: Sequence[Summary]) -> int:
    return sum(bool(summary.get("finished")) for summary in group)


def _finite_values(group: Sequence[Summary], metric: str) -> list[float]:
    values = [summary.get("metrics", {}).get(metric) for summary in group]
    return [value for value in values if value is not None and math.isfinite(value)]


def _mean_and_deviation(values: Sequence[float]) -> str:
    if not values:
        return format_value(None)
    mean = format_value(statistics.fmean(values))
    return f"{mean} ± {statistics.stdev(values):.2g}" if len(values) > 1 else mean
