"""TensorBoard's event files, with each step once."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from core.storage import Workdir
from core.storage.atomic import writing
from core.writers.history import history
from core.writers.writer import RunInfo, Writer


class TensorBoardWriter(Writer):
    """Event files cannot be cut back to a checkpoint's step, so they are written anew from metrics.jsonl."""

    def __init__(self, run: RunInfo) -> None:
        self._folder = Workdir(run.workdir).tensorboard
        earlier = [_scalars(row.step, row.time, row.values) for row in history(run)]
        self._events = self._replace("scalars", earlier)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        _append(self._events, [_scalars(step, time.time(), values)])

    def images(self, step: int, files: Mapping[str, Path]) -> None:
        pictures = [
            {"tag": name, "image": {"encoded_image_string": file.read_bytes()}}
            for name, file in files.items()
        ]
        self._replace("pictures", [_event(time.time(), step=step, summary={"value": pictures})])

    def _replace(self, kind: str, events: list[bytes]) -> Path:
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            for old in self._folder.glob(f"events.out.tfevents.*.{kind}"):
                old.unlink()
        path = self._folder / f"events.out.tfevents.{time.time_ns() // 1000}.{kind}"
        _append(path, [_event(time.time(), file_version="brain.Event:2"), *events])
        return path


def _append(path: Path, events: Iterable[bytes]) -> None:
    from tensorboard.summary.writer.record_writer import RecordWriter

    with writing(path), path.open("ab") as file:
        writer = RecordWriter(file)
        for event in events:
            writer.write(event)


def _event(wall_time: float, **fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(wall_time=wall_time, **fields).SerializeToString()


def _scalars(step: int, wall_time: float, values: Mapping[str, float]) -> bytes:
    tagged = [{"tag": name, "simple_value": value} for name, value in values.items()]
    return _event(wall_time, step=step, summary={"value": tagged})
