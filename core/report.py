"""Compares runs, or the runs of sweeps, in one page: `python -m core.report DIR... [--output=FILE]`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from core.errors import RunError, UserError
from core.reporting.pages import write_comparison
from core.storage import Workdir


def find_runs(folders: Sequence[Path]) -> dict[str, Workdir]:
    """The runs in these folders or directly inside them, labelled by what tells their paths apart."""
    paths: list[Path] = []
    for folder in folders:
        inside = (
            [folder]
            if Workdir(folder).holds_run
            else [x for x in sorted(folder.glob("*")) if Workdir(x).holds_run]
        )
        if not inside:
            raise UserError(f"{folder} is neither a run's workdir nor a folder of them.")
        paths += [path.resolve() for path in inside]
    common = os.path.commonpath([path.parent for path in paths])
    return {str(path.relative_to(common)): Workdir(path) for path in paths}


def main(arguments: Sequence[str]) -> int:
    """Writes the page, and returns the exit code."""
    values = flags.FlagValues()
    flags.DEFINE_string("output", "comparison.html", "The page to write.", flag_values=values)
    flags.DEFINE_bool("help", False, "Shows this text.", flag_values=values, short_name="h")
    try:
        folders = [Path(folder) for folder in values(["report", *arguments])[1:]]
        if values.help or not folders:
            print(__doc__)
            return 0 if values.help else UserError.exit_code
        write_comparison(Path(values.output), find_runs(folders))
    except (RunError, flags.Error) as error:
        print(f"Error: {error}", file=sys.stderr)
        return getattr(error, "exit_code", UserError.exit_code)
    print(f"Saved {values.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
