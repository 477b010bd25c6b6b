"""The rows of metrics.jsonl, for a writer that has to catch up. This imports no torch."""

import contextlib
import json
import math
from collections.abc import Iterator
from typing import NamedTuple

from core.writers.writer import RunInfo


class Row(NamedTuple):
    """A logged step, its time in seconds since 1970, and its values."""

    step: int
    time: float
    values: dict[str, float]


def history(run: RunInfo) -> Iterator[Row]:
    """The rows so far. The run may be in the middle of writing the last, which is then left out."""
    with contextlib.suppress(FileNotFoundError), (run.workdir / "metrics.jsonl").open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            step = row.pop("step")
            time = row.pop("time", 0)
            yield Row(step, time, {name: math.nan if value is None else value for name, value in row.items()})
