"""metrics.jsonl and its copy for TensorBoard, each with every step once."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from core.storage.atomic import replacing, to_json, writing
from core.storage.shapes import Number, checked


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a metrics file, without any that a crash cut short."""
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                yield checked(
                    row, {"!step": int, "time": int | float, "*": Number}, f"{path}, line {number},"
                )


class MetricsLog:
    """Opens the log at `step`, dropping the later rows that the run is about to repeat."""

    def __init__(self, path: Path, tensorboard: Path, step: int) -> None:
        self._path, self._folder = path, tensorboard
        rows = [row for row in read_rows(path) if row["step"] <= step]
        lines = [_encode(row) for row in rows]
        with replacing(path) as draft:
            draft.write_bytes(b"".join(lines))
        self._last = rows[-1] if rows else {"step": -1}
        self._last_start, self._end = sum(map(len, lines[:-1])), sum(map(len, lines))

        # Event files cannot be cut, so they are written anew from the rows.
        with writing(tensorboard):
            tensorboard.mkdir(exist_ok=True)
            for old in tensorboard.glob("events.out.tfevents.*.scalars"):
                old.unlink()
            self._events = tensorboard / f"events.out.tfevents.{time.time_ns() // 1000}.scalars"
            _append_events(
                self._events, [_event(time.time(), file_version="brain.Event:2"), *map(_scalars, rows)]
            )

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Adds values to the step's row. Those that the row already has stay as they are."""
        if step != self._last["step"]:
            self._last, self._last_start = {"step": step, "time": round(time.time(), 3)}, self._end
        new = {name: value for name, value in values.items() if name not in self._last}
        self._last |= new
        line = _encode(self._last)
        with writing(self._path), self._path.open("r+b") as file:
            # A row only grows, so one write replaces it.
            file.seek(self._last_start)
            file.write(line)
        self._end = self._last_start + len(line)
        with writing(self._events):
            _append_events(self._events, [_scalars({"step": step, "time": self._last.get("time", 0), **new})])


def write_pictures(tensorboard: Path, step: int, files: Sequence[Path]) -> None:
    """Shows PNG files in TensorBoard, in place of any earlier ones."""
    with writing(tensorboard):
        for old in tensorboard.glob("events.out.tfevents.*.pictures"):
            old.unlink()
        if values := [
            {"tag": file.stem, "image": {"encoded_image_string": file.read_bytes()}} for file in files
        ]:
            events = [
                _event(time.time(), file_version="brain.Event:2"),
                _event(time.time(), step=step, summary={"value": values}),
            ]
            _append_events(tensorboard / f"events.out.tfevents.{time.time_ns() // 1000}.pictures", events)


def _append_events(path: Path, events: list[bytes]) -> None:
    from tensorboard.summary.writer.record_writer import RecordWriter

    with path.open("ab") as file:
        writer = RecordWriter(file)
        for event in events:
            writer.write(event)


def _encode(row: dict[str, Any]) -> bytes:
    return (to_json(row) + "\n").encode()


def _event(wall_time: float, **fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(wall_time=wall_time, **fields).SerializeToString()


def _scalars(row: Mapping[str, Any]) -> bytes:
    values = [
        {"tag": name, "simple_value": float("nan") if value is None else value}
        for name, value in row.items()
        if name not in ("step", "time")
    ]
    return _event(row.get("time", 0), step=row["step"], summary={"value": values})
