"""Several runs as one study: what sets them apart, and their table as text, Markdown, LaTeX or CSV."""

import collections
import dataclasses
import math
import os
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from core.config import flatten
from core.config.base import HARMLESS_KEYS
from core.errors import UserError, abridge, suggest
from core.files import replacing
from core.reporting.comparison import REPEATS, Outcome, best_of, describe, goal_of, ranked
from core.reporting.metrics_log import read_rows
from core.spreadsheets import csv_text
from core.storage import Workdir
from core.storage.records import Description

TABLE_SUFFIXES = (".md", ".tex", ".csv")
_MAX_COLUMNS = 3
_SIGNIFICANT_DIGITS = 4
_MAX_DECIMALS = 8
_MAX_WHOLE = 1e9
DIGIT_SPACE = "\u2007"
"""As wide as a digit, in any font."""
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


def check_table_file(path: Path) -> None:
    """Refuses a name that says no format of table."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise UserError(f"--output is {path}, but a table ends in {', '.join(TABLE_SUFFIXES)}.")


@dataclasses.dataclass(frozen=True)
class Study:
    """Runs by their labels, and an outcome for each.

    Attributes:
        keys: What sets the runs apart, other than the seed and the fold. "config" is the named config.
        columns: The metrics that the tables show.
    """

    runs: Mapping[str, Workdir]
    outcomes: Sequence[Outcome]
    keys: Sequence[str]
    columns: Sequence[str]

    @staticmethod
    def of(runs: Mapping[str, Workdir], swept: Iterable[str] = ()) -> "Study":
        """`swept` keys count as settings even if they are harmless, or have only one value."""
        descriptions = [run.description() for run in runs.values()]
        values = [flatten(run.config()) for run in runs.values()]
        flags = [flatten(description.get("flags", {}), "--") for description in descriptions]
        configs = [
            {"config": name} | own_values | own_flags
            for name, own_values, own_flags in zip(
                _config_names(descriptions, values), values, flags, strict=True
            )
        ]
        # What differs between two named configs is said by their names.
        own_changes = {key for description in descriptions for key in description.get("changes", {})}
        by_recipe = collections.defaultdict(list)
        for config in configs:
            by_recipe[Path(config["config"]).name].append(config)
        telling = {"config", *own_changes}.union(*flags, *map(differing_keys, by_recipe.values()))
        telling -= set(HARMLESS_KEYS) - {"data.root"}
        # A key that only some runs have, such as a user's own, still sets those apart.
        unset = dict.fromkeys(key for config in configs for key in config)
        configs = [unset | config for config in configs]
        keys = dict.fromkeys([*swept, *(key for key in differing_keys(configs) if key in telling)])
        settings = {label: {key: x.get(key) for key in keys} for label, x in zip(runs, configs, strict=True)}
        marks = _marks(settings)
        if any(marks.values()):
            keys["run"] = None
            settings = {label: x | {"run": marks[label]} for label, x in settings.items()}
        outcomes = [Outcome(settings[label], run.summary()) for label, run in runs.items()]
        names = _metric_names(outcomes)
        goals = _goal_metrics(outcomes)
        of_goal = [name for name in names if name.partition("/")[2] in goals]
        columns = of_goal or [name for name in names if not name.endswith("/count")][:_MAX_COLUMNS]
        return Study(runs, outcomes, [key for key in keys if key not in REPEATS], columns)

    def showing(self, metrics: str) -> "Study":
        """With these columns, named with commas between. A "train/" metric has its last logged value."""
        columns = [name.strip() for name in metrics.split(",") if name.strip()]
        if not columns:
            return self
        outcomes = []
        for run, (settings, summary) in zip(self.runs.values(), self.outcomes, strict=True):
            rows = read_rows(run.metrics_file) if summary.get("metrics") else ()
            logged = {name: x for row in rows for name, x in row.items() if name.startswith("train/")}
            with_logged = logged | dict(summary.get("metrics", {}))
            outcomes.append(Outcome(settings, summary | {"metrics": with_logged}))
        known = _metric_names(outcomes)
        for name in columns:
            if name not in known:
                raise UserError(f"--metrics: no run has {name}.{suggest(name, known)}")
        return dataclasses.replace(self, outcomes=outcomes, columns=columns)

    @property
    def is_ranked(self) -> bool:
        goal = goal_of(self.outcomes)
        return goal is not None and f"val/{goal['metric']}" in _metric_names(self.outcomes)

    @property
    def remark(self) -> str:
        """Why the rows are in no order, if they have results and are not."""
        goals = _goal_metrics(self.outcomes)
        reason = "different metrics chose their weights" if len(goals) > 1 else "no validation data"
        return "" if self.is_ranked or not self.columns else f" (unranked: {reason})"

    @property
    def default_method(self) -> str:
        """The key for `best_of`, if there are several named configs and each has settings to choose from."""
        has_choice = "config" in self.keys and len(self.keys) > 1
        return "config" if has_choice and self.is_ranked and not self._unaveraged else ""

    @property
    def _unaveraged(self) -> list[str]:
        """The runs that only their labels set apart. To choose among those would be to choose a seed."""
        return [settings["run"] for settings, _ in self.outcomes if settings.get("run") in self.runs]

    def table(self, method: str = "", *, as_numbers: bool = False) -> list[list[Any]]:
        """A header, and a row for each setting or, given a `method` key, for the best of each of its values.

        A row has the values of `keys`, the finished runs, and each metric's mean ± sample deviation.
        """
        if method and method not in self.keys:
            raise UserError(f"--best_of is {method}, but the runs differ in: {', '.join(self.keys)}.")
        if method and self._unaveraged:
            raise UserError(
                f"--best_of cannot average {abridge(self._unaveraged)}: some have the same config and seed.\n"
                "Leave those out, or give each set of seeds a folder of its own."
            )
        settings = best_of(self.outcomes, method) if method else ranked(self.outcomes)
        columns: dict[str, Sequence[Any]] = {key: [x.values[key] for x in settings] for key in self.keys}
        if as_numbers:  # A spreadsheet would take "3/3" for a date.
            columns["finished"] = [len(x.finished) for x in settings]
            columns["runs"] = [len(x.summaries) for x in settings]
        else:
            columns["finished"] = [f"{len(x.finished)}/{len(x.summaries)}" for x in settings]
        if any(summary.get("metrics") and not summary["finished"] for _, summary in self.outcomes):
            columns["step"] = [min(summary.get("step", 0) for summary in x.summaries) for x in settings]
        for name in self.columns:
            found = [setting.statistics(name) for setting in settings]
            if as_numbers:
                columns[name], columns[f"{name} deviation"] = zip(*found, strict=True)
            else:
                columns[name] = lined_up(found)
        return [list(columns), *map(list, zip(*columns.values(), strict=True))]

    def as_text(self) -> str:
        """The table for a console, and that of each named config's best setting."""
        blocks = []
        count = len(self.keys)
        for method in dict.fromkeys(["", self.default_method]):
            header, *rows = self.table(method)
            title = f"best setting of each {method}" if method else f"setting{self.remark}"
            lines = [[title, *header[count:]]]
            for row in rows:
                lines.append([describe(dict(zip(self.keys, row, strict=False))) or "all", *row[count:]])
            lines = [list(map(str, line)) for line in lines]
            widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
            blocks.append("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
        return "\n\n".join(blocks).replace(DIGIT_SPACE, " ")

    def write_table(self, path: Path, method: str = "") -> None:
        """Writes the `table` in the format that the file's name says."""
        suffix = path.suffix.lower()
        rows = self.table(method, as_numbers=suffix == ".csv")
        if suffix == ".csv":
            text = csv_text(rows)
        else:
            one_line = [[re.sub(r"[\r\n]+", " ", str(cell)) for cell in row] for row in rows]
            text = (_latex if suffix == ".tex" else _markdown)(one_line, len(self.keys))
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def differing_keys(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values differ among the configs that have them."""
    last = {key: value for config in configs for key, value in config.items()}
    return [key for key, value in last.items() if any(config.get(key, value) != value for config in configs)]


def _config_names(descriptions: Sequence[Description], configs: Sequence[dict[str, Any]]) -> list[str]:
    """Each run's named config. A file keeps its folder if another of that name has other values."""
    first_paths: dict[str, dict[str, str]] = collections.defaultdict(dict)  # By name, and then by values.
    found = []
    for description, config in zip(descriptions, configs, strict=True):
        originals = flatten({key: old for key, (old, _) in description.get("changes", {}).items()})
        values = repr(sorted(x for x in (config | originals).items() if x[0] not in REPEATS))
        name = Path(description["recipe"]).name
        found.append((name, first_paths[name].setdefault(values, description["recipe"])))
    return [path if len(first_paths[name]) > 1 else name for name, path in found]


def _marks(settings: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """For each run's label, what else sets it apart: nothing, its folder, or the label itself.

    Runs of one setting that have the same seed too are no repeats: their code or their starts may differ.
    """
    groups = collections.defaultdict(list)
    for label, values in settings.items():
        groups[repr([value for key, value in values.items() if key not in REPEATS])].append(label)
    marks: dict[str, str] = {}
    for labels in groups.values():
        for texts in ([""] * len(labels), list(map(os.path.dirname, labels)), labels):
            if len(set(zip(texts, (repr(settings[x]) for x in labels), strict=True))) == len(labels):
                break
        marks |= dict(zip(labels, texts, strict=True))
    return marks


def _goal_metrics(outcomes: Sequence[Outcome]) -> set[str]:
    """The metrics that chose these runs' best weights."""
    return {goal["metric"] for _, summary in outcomes if (goal := summary.get("goal"))}


def _metric_names(outcomes: Sequence[Outcome]) -> list[str]:
    return list(dict.fromkeys(name for _, summary in outcomes for name in summary.get("metrics", {})))


def lined_up(column: Sequence[tuple[float | None, float | None]]) -> list[str]:
    """Each (mean, deviation) as text of one length, in which the decimal points stand under each other."""
    sizes = [abs(mean) for mean, _ in column if mean]
    first_digit = math.floor(math.log10(statistics.median_low(sizes))) if sizes else 0
    decimals = max(0, _SIGNIFICANT_DIGITS - 1 - first_digit)
    is_fixed = decimals <= _MAX_DECIMALS and max(sizes, default=0) < _MAX_WHOLE
    style = f".{decimals}f" if is_fixed else f".{_SIGNIFICANT_DIGITS - 1}e"
    means = ["n/a" if mean is None else f"{mean:{style}}" for mean, _ in column]
    deviations = ["" if deviation is None else f"{deviation:{style}}" for _, deviation in column]
    mean_width, deviation_width = (max(map(len, texts)) for texts in (means, deviations))
    cells = []
    for mean, deviation in zip(means, deviations, strict=True):
        rest = f" ± {deviation.rjust(deviation_width, DIGIT_SPACE)}" if deviation else ""
        blank = DIGIT_SPACE * (len(" ± ") + deviation_width) if deviation_width else ""
        cells.append(mean.rjust(mean_width, DIGIT_SPACE) + (rest or blank))
    return cells


def _markdown(rows: list[list[str]], left_columns: int) -> str:
    header, *body = [[re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", cell) for cell in row] for row in rows]
    rule = ["---"] * left_columns + ["--:"] * (len(header) - left_columns)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *body))


def _latex(rows: list[list[str]], left_columns: int) -> str:
    def line(row: list[str]) -> str:
        text = " & ".join(cell.translate(_LATEX) for cell in row)
        text = re.sub(f"{DIGIT_SPACE}+", lambda blank: rf"\phantom{{{'0' * len(blank[0])}}}", text)
        return text.replace("±", r"$\pm$") + r" \\"

    header, *body = map(line, rows)
    alignment = "l" * left_columns + "r" * (len(rows[0]) - left_columns)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])
