"""Runs side by side: grouped over seeds and folds, and ranked by their validation metric."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from core.reporting.logs import format_value

_REPEATS = ("seed", "data.fold")


class Outcome(NamedTuple):
    """The settings that set a run apart from the others, and its summary, which may be empty."""

    settings: Mapping[str, Any]
    summary: Mapping[str, Any]


def describe(settings: Mapping[str, Any]) -> str:
    """Settings on one line."""
    return " ".join(f"{key}={value}" for key, value in settings.items())


def rank(outcomes: Sequence[Outcome]) -> tuple[list[str], list[list[str]]]:
    """A header, and a row with mean ± sample deviation for each setting apart from the seed and fold.

    Only validation data ranks them. A setting with unfinished runs goes after those without.
    """
    goal: Mapping[str, Any] = next((x.summary["goal"] for x in outcomes if x.summary.get("goal")), {})
    names = list(dict.fromkeys(name for x in outcomes for name in x.summary.get("metrics", ())))
    shown = [name for name in names if name.partition("/")[2] == goal.get("metric")]
    shown = shown or [name for name in names if not name.endswith("/count")][:3]
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(
            describe({k: x for k, x in outcome.settings.items() if k not in _REPEATS}) or "all", []
        ).append(outcome)

    def values(group: list[Outcome], name: str) -> list[float]:
        found = (x.summary.get("metrics", {}).get(name) for x in group)
        return [value for value in found if value is not None and math.isfinite(value)]

    def cell(found: list[float]) -> str:
        spread = f" ± {statistics.stdev(found):.2g}" if len(found) > 1 else ""
        return format_value(statistics.fmean(found) if found else None) + spread

    def finished(group: list[Outcome]) -> int:
        return sum(bool(x.summary.get("finished")) for x in group)

    def order(label: str) -> tuple[bool, float]:
        scores = values(groups[label], f"val/{goal.get('metric')}")
        merit = statistics.fmean(scores) * (1 if goal["higher_is_better"] else -1) if scores else -math.inf
        return finished(groups[label]) < len(groups[label]), -merit

    rows = [
        [
            label,
            f"{finished(groups[label])}/{len(groups[label])}",
            *(cell(values(groups[label], name)) for name in shown),
        ]
        for label in sorted(groups, key=order)
    ]
    ranked = f"val/{goal.get('metric')}" in names
    return ["setting" if ranked else "setting (unranked: no validation data)", "finished", *shown], rows
