"""metrics.jsonl, with every step once."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from core.files import replacing, to_json, writing
from core.storage.records import checked

Row = dict[str, Any]
"""A line of the file: "step", "time" in seconds since 1970, and a number or None for each metric."""


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a metrics file, without any that a crash cut short."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except ValueError:
                continue
            yield checked(row, dict[str, float | None], f"{path}, line {number},", "step")


class MetricsLog:
    """Opens the log at `step`, dropping the later rows that the run is about to repeat."""

    def __init__(self, path: Path, step: int) -> None:
        self._path = path
        rows = [row for row in read_rows(path) if row["step"] <= step]
        lines = [_encode(row) for row in rows]
        with replacing(path) as draft:
            draft.write_bytes(b"".join(lines))
        self._last = rows[-1] if rows else {"step": -1}
        # Offsets in bytes, of the last row and of the file's end.
        self._last_start = sum(map(len, lines[:-1]))
        self._end = sum(map(len, lines))

    def write(self, step: int, values: Mapping[str, float]) -> dict[str, float]:
        """Adds to the step's row the values that it does not have yet, and returns those."""
        if step != self._last["step"]:
            self._last = {"step": step, "time": round(time.time(), 3)}
            self._last_start = self._end
        new = {name: value for name, value in values.items() if name not in self._last}
        self._last |= new
        line = _encode(self._last)
        with writing(self._path), self._path.open("r+b") as file:
            # A row only grows, so one write replaces it.
            file.seek(self._last_start)
            file.write(line)
        self._end = self._last_start + len(line)
        return new


def _encode(row: Row) -> bytes:
    return (to_json(row) + "\n").encode()
