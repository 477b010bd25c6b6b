"""Compares runs, or the runs of sweeps, in one page: `python -m core.report DIR... [--output=FILE]`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from core.errors import UserError
from core.launch import run_tool
from core.paths import user_path
from core.reporting.pages import write_comparison
from core.storage import Workdir


def find_runs(folders: Sequence[Path]) -> dict[str, Workdir]:
    """The runs in these folders or directly inside them, labelled by what tells their paths apart."""
    paths: list[Path] = []
    for folder in folders:
        candidates = [folder] if Workdir(folder).holds_run else sorted(folder.glob("*"))
        inside = [path for path in candidates if Workdir(path).holds_run]
        if not inside:
            raise UserError(f"{folder} is neither a run's workdir nor a folder of them.")
        paths += [path.resolve() for path in inside]
    common = os.path.commonpath([path.parent for path in paths])
    return {str(path.relative_to(common)): Workdir(path) for path in paths}


def _compare(folders: Sequence[Path], output: str) -> None:
    path = user_path(output)
    if path.is_dir():
        raise UserError(
            f"--output is the page to write, but {path} is a folder. Try {path / 'comparison.html'}."
        )
    write_comparison(path, find_runs(folders))
    print(f"Saved {output}")


def main(arguments: Sequence[str]) -> int:
    """Writes the page, and returns the exit code."""
    return run_tool(_compare, arguments, __doc__, {"output": ("comparison.html", "The page to write.")})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
