"""Compares runs and sweeps in a page or a table: `python -m core.report DIR... [--output=FILE]`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from core.errors import UserError
from core.launch import run_tool
from core.launch.modes.sweep.records import swept_keys
from core.paths import user_path
from core.reporting.pages import write_comparison
from core.reporting.studies import Study, check_table_file
from core.storage import Workdir


def find_runs(folders: Sequence[Path]) -> dict[str, Workdir]:
    """These runs, or the runs and sweeps in these folders, labelled by what tells their paths apart."""
    paths: list[Path] = []
    for folder in folders:
        candidates = [folder] if Workdir(folder).holds_run else sorted(folder.glob("*"))
        sweeps = [path for path in candidates if Workdir(path).sweep_file.exists()]
        candidates += [path for sweep in sweeps for path in sorted(sweep.glob("*"))]
        inside = [path for path in candidates if Workdir(path).holds_run]
        if not inside:
            raise UserError(f"{folder} is neither a run's workdir nor a folder of them.")
        paths += [path.resolve() for path in inside]
    common = os.path.commonpath([path.parent for path in paths])
    return {str(path.relative_to(common)): Workdir(path) for path in paths}


def _compare(folders: Sequence[Path], output: str, best_of: str, metrics: str) -> None:
    path = user_path(output)
    if path.is_dir():
        raise UserError(
            f"--output is the page to write, but {path} is a folder. Try {path / 'comparison.html'}."
        )
    is_page = path.suffix.lower() in (".html", ".htm")
    if not is_page:
        check_table_file(path)
    runs = find_runs(folders)
    homes = dict.fromkeys(run.path.parent for run in runs.values())
    swept = [key for home in homes for key in swept_keys(Workdir(home))]
    study = Study.of(runs, swept).showing(metrics)
    if is_page:
        write_comparison(path, study, best_of)
    else:
        study.write_table(path, best_of)
    print(f"Saved {output}")


def main(arguments: Sequence[str]) -> int:
    """Writes the page or the table, and returns the exit code."""
    options = {
        "output": ("comparison.html", "The page to write, or a table: .md, .tex or .csv."),
        "best_of": (
            "",
            "A key, such as config. Each of its values shows only its best setting on validation.",
        ),
        "metrics": ("", "The table's columns, such as train/top1,test/top1. By default the task's own goal."),
    }
    return run_tool(_compare, arguments, __doc__, options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
