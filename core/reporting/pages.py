"""A run's report.html, and the page that compares runs. Both are made from workdirs alone."""

import collections
import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from core.config import flatten
from core.files import read_json, replacing, write_json
from core.reporting.charts import LONGEST_TICK, chart
from core.reporting.markup import Html, page, table, titled
from core.reporting.metrics_log import read_rows
from core.reporting.results import result_tables
from core.reporting.studies import Study, differing_keys
from core.storage import Workdir
from core.storage.records import Description, Summary, checked

_LOGARITHMIC_RATIO = 30


def save_figures(workdir: Workdir, figures: Sequence[Html], *, audit: bool = False) -> None:
    """Keeps the final evaluation's figures, which outdate any audit's, or adds an audit's to them."""
    kept = _saved_figures(workdir) if audit else {}
    write_json(workdir.figures_file, kept | {"Audit" if audit else "Pictures": list(figures)})


def write_report(workdir: Workdir) -> None:
    """Writes report.html: results, pictures, curves, the config's changes from its recipe, and provenance."""
    description = workdir.description() if workdir.holds_run else Description()
    summary = workdir.summary()
    provenance = flatten(summary.get("provenance", {}))
    warnings = [[text] for text in summary.get("warnings", [])]
    sections = {
        "Warnings": [table([], warnings)] if warnings else [],
        "Results": [_results(summary)] if summary else [],
        "Withheld updates and spikes": [_events(workdir, summary)] if summary.get("events") else [],
        **_saved_figures(workdir),
        "Curves": _curves({"run": workdir}),
        "Config": [_config_changes(description)] if description else [],
        "Provenance": [table([], provenance.items())] if provenance else [],
    }
    title = f"{description.get('project', 'purestep')}: {workdir.path.resolve().name}"
    with replacing(workdir.report_file) as draft:
        draft.write_bytes(page(title, sections))


def write_comparison(path: Path, study: Study, method: str = "") -> None:
    """Writes one page for several runs. `method` is a key whose values each show their best setting."""
    runs = study.runs
    method = method or study.default_method
    ranking = []
    if len({workdir.description()["project"] for workdir in runs.values()}) == 1:
        titles = {method: f"The best setting of each {method}", "": f"All settings{study.remark}"}
        for key, title in titles.items():
            header, *rows = (list(map(str, row)) for row in study.table(key))  # No setting is rounded.
            ranking.append(titled(title, table(header, rows)))
    configs = [flatten(workdir.config()) for workdir in runs.values()]
    settings = [[key, *(repr(config.get(key)) for config in configs)] for key in differing_keys(configs)]
    sections = {
        "Ranking": ranking,
        "Scores": [_score_chart(study, key, name) for key in study.keys for name in study.columns if ranking],
        "Results": [_results_by_run(runs)],
        "Curves": _curves(runs),
        "Config": [table(["", *runs], settings)] if settings else [],
    }
    with replacing(path) as draft:
        draft.write_bytes(page(f"{len(runs)} runs", sections))


def _score_chart(study: Study, key: str, metric: str) -> Html:
    """A dot for each run against its value of the key: on a linear or a logarithmic scale, or by name."""
    scored = [(settings, x) for settings, x in study.outcomes if x.get("metrics", {}).get(metric) is not None]
    values = [settings[key] for settings, _ in scored]
    ticks: dict[float, str] = {}
    label = key
    if not all(type(value) in (int, float) for value in values):
        names = list(dict.fromkeys(map(str, values)))
        values = [names.index(str(value)) for value in values]
        ticks = dict(enumerate(names))
        if max(map(len, names)) > LONGEST_TICK:  # Cut short, they may look alike.
            ticks = {place: str(place + 1) for place in ticks}
            label += ": " + ", ".join(f"({number}) {name}" for number, name in enumerate(names, 1))
    elif values and 0 < _LOGARITHMIC_RATIO * min(values) <= max(values):
        values = list(map(math.log10, values))
        powers = range(math.ceil(min(values)), math.floor(max(values)) + 1)
        ticks = {power: f"{10.0**power:g}" for power in powers}
    series = collections.defaultdict(list)
    for value, (settings, summary) in zip(values, scored, strict=True):
        name = settings.get("config", "finished") if summary["finished"] else "stopped earlier"
        series[name].append((value, summary["metrics"][metric]))
    return chart(metric, series, label, lines=False, x_ticks=ticks)


def _saved_figures(workdir: Workdir) -> dict[str, list[Html]]:
    if not workdir.figures_file.exists():
        return {}
    saved = checked(read_json(workdir.figures_file), dict[str, list[str]], workdir.figures_file)
    return {heading: [Html(figure) for figure in figures] for heading, figures in saved.items()}


def _config_changes(description: Description) -> Html:
    rows = [[key, repr(old), repr(new)] for key, (old, new) in description.get("changes", {}).items()]
    content = table(["key", "recipe", "this run"], rows) if rows else "None."
    return titled(f"Changes from {description['recipe']}", content)


def _results(summary: Summary) -> Html:
    status = "Finished" if summary.get("finished") else "Diverged" if summary.get("diverged") else "Stopped"
    tables = [table(header, rows) for header, *rows in result_tables(summary.get("metrics", {}))]
    return titled(f"{status} at step {summary.get('step')}", *tables)


def _events(workdir: Workdir, summary: Summary) -> Html:
    folder = shlex.quote(f"--workdir={workdir.path.resolve()}")
    rows = [
        [x["step"], x["kind"], x["steps"], x["loss"], f"{folder} {x['explain_with']}"]
        for x in summary["events"]
    ]
    header = ["step", "what", "in a row", "loss", "to see why, run with"]
    return titled("The red lines in the curves", table(header, rows))


def _results_by_run(runs: Mapping[str, Workdir]) -> Html:
    """A column for each run, and a row for each metric."""
    columns = []
    for workdir in runs.values():
        summary = workdir.summary()
        status = {"step": summary.get("step"), "finished": "yes" if summary.get("finished") else "no"}
        columns.append({**summary.get("metrics", {}), **status})
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(column.get(name) for column in columns)] for name in names]
    return table(["", *runs], rows)


def _curves(runs: Mapping[str, Workdir]) -> list[Html]:
    """A chart for each logged metric, with a line for each run. The loss comes first, and speeds last."""
    series: dict[str, dict[str, list[tuple[int, float]]]] = {"train/loss": {}}
    for label, workdir in runs.items():
        for row in read_rows(workdir.metrics_file):
            for name, value in row.items():
                if _is_charted(name) and value is not None:
                    series.setdefault(name, {}).setdefault(label, []).append((row["step"], value))
    names = sorted(series, key=lambda name: name.startswith("perf/"))
    marks = [event["step"] for run in runs.values() for event in run.summary().get("events", [])]
    marked = dict.fromkeys(("train/loss", "train/grad_norm"), marks)
    return [chart(name, series[name], "step", marks=marked.get(name, ())) for name in names if series[name]]


def _is_charted(metric: str) -> bool:
    """Counts, deviations and the metrics of single groups, which have a longer path, are not."""
    return metric.count("/") == 1 and not metric.endswith(("/count", "_std"))
