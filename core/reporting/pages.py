"""A run's report.html, and the page that compares runs. Both are made from workdirs alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from core.config import flatten
from core.reporting.comparison import Outcome, rank
from core.reporting.figures import chart, titled
from core.reporting.markup import Html, page, table, tag
from core.reporting.metrics_log import read_rows
from core.storage import Workdir
from core.storage.atomic import read_json, replacing, write_json
from core.storage.shapes import checked

_PROJECT, _AUDIT = "Pictures", "Audit"


def save_figures(workdir: Workdir, figures: Sequence[Html], *, audit: bool = False) -> None:
    """Keeps the final evaluation's figures, which outdate any audit's, or an audit's."""
    kept = _figures(workdir) if audit else {}
    write_json(workdir.figures_file, kept | {_AUDIT if audit else _PROJECT: list(figures)})


def _figures(workdir: Workdir) -> dict[str, Any]:
    if not workdir.figures_file.exists():
        return {}
    return checked(read_json(workdir.figures_file), {"*": [str]}, workdir.figures_file)


def _curves(runs: Mapping[str, Workdir]) -> list[Html]:
    """A chart for the training loss and each other logged figure, less counts and those of single groups."""
    series: dict[str, dict[str, list[tuple[int, float]]]] = {"train/loss": {}}
    for label, workdir in runs.items():
        for row in read_rows(workdir.metrics_file):
            for name, value in row.items():
                if name.count("/") == 1 and not name.endswith(("/count", "_std")) and value is not None:
                    series.setdefault(name, {}).setdefault(label, []).append((row["step"], value))
    names = sorted(series, key=lambda name: name.startswith("perf/"))
    return [chart(name, series[name], "step") for name in names if series[name]]


def _results(runs: Mapping[str, Workdir]) -> Html:
    summaries = [workdir.summary() for workdir in runs.values()]
    columns = [
        x.get("metrics", {}) | {"step": x.get("step"), "finished": "yes" if x.get("finished") else "no"}
        for x in summaries
    ]
    names = dict.fromkeys(name for column in columns for name in column)
    return tag(
        "div", table(["", *runs], ([name, *(column.get(name) for column in columns)] for name in names))
    )


def write_report(workdir: Workdir) -> None:
    """Writes report.html: results, pictures, curves, the config's changes from its recipe, and provenance."""
    about = workdir.description() if workdir.holds_run else {}
    changes = [[key, repr(old), repr(new)] for key, (old, new) in about.get("changes", {}).items()]
    changed = table(["key", "recipe", "this run"], changes) if changes else "None."
    provenance = flatten(workdir.summary().get("provenance", {}))
    sections = {
        "Results": [_results({"value": workdir})] if workdir.summary() else [],
        **{name: [*map(Html, figures)] for name, figures in _figures(workdir).items()},
        "Curves": _curves({"run": workdir}),
        "Config": [titled(f"Changes from {about['recipe']}", changed)] if about else [],
        "Provenance": [table([], provenance.items())] if provenance else [],
    }
    with replacing(workdir.report_file) as draft:
        draft.write_bytes(
            page(f"{about.get('project', 'purestep')}: {workdir.path.resolve().name}", sections)
        )


def write_comparison(path: Path, runs: Mapping[str, Workdir]) -> None:
    """Writes one page for several runs, by their labels."""
    configs = [flatten(workdir.config()) for workdir in runs.values()]
    shared = [key for key in configs[0] if all(key in config for config in configs)]
    differing = [key for key in shared if any(config[key] != configs[0][key] for config in configs)]
    outcomes = [
        Outcome({key: x[key] for key in differing}, run.summary())
        for x, run in zip(configs, runs.values(), strict=True)
    ]
    settings = [[key, *(repr(config[key]) for config in configs)] for key in differing]
    comparable = len({workdir.description().get("project") for workdir in runs.values()}) == 1
    sections = {
        "Ranking": [table(*rank(outcomes))] if comparable else [],
        "Results": [_results(runs)],
        "Curves": _curves(runs),
        "Config": [tag("div", table(["", *runs], settings))] if settings else [],
    }
    with replacing(path) as draft:
        draft.write_bytes(page(f"{len(runs)} runs", sections))
