"""TensorBoard's event files, with each step once."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from core.data.images import decode_image
from core.files import writing
from core.reporting.metrics_log import read_rows
from core.storage import Workdir
from core.writers import media
from core.writers.writer import Row, RunInfo, Writer

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class TensorBoardWriter(Writer):
    """Event files cannot be cut back to a checkpoint's step, so they are written anew from metrics.jsonl."""

    def __init__(self, run: RunInfo) -> None:
        self._folder = Workdir(run.workdir).tensorboard
        with writing(self._folder):
            self._events = self._replace_file("scalars")
            for row in map(Row.of, read_rows(Workdir(run.workdir).metrics_file)):
                self._add(row.step, row.values, row.time)
                self.media(row.step, media.files_of(run.workdir, row.step))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        with writing(self._folder):
            self._add(step, values, None)

    def _add(self, step: int, values: Mapping[str, float], time: float | None) -> None:
        """One event for them all, since the file is opened again for each event."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        entries = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._events.file_writer.add_summary(Summary(value=entries), step, time)  # type: ignore[attr-defined]

    def media(self, step: int, files: Mapping[str, Path]) -> None:
        with writing(self._folder):
            for name, file in files.items():
                text = media.text_of(file)
                if text is None:
                    self._events.add_image(name, decode_image(file), step)
                else:  # TensorBoard takes text as Markdown, in which an indented block stays as it is.
                    markdown = text if file.suffix == ".md" else textwrap.indent(text, "    ")
                    self._events.add_text(name, markdown, step)

    def images(self, step: int, files: Mapping[str, Path]) -> None:
        with writing(self._folder), self._replace_file("pictures") as events:
            for name, file in files.items():
                events.add_image(name, decode_image(file), step)

    def close(self) -> None:
        with writing(self._folder):
            self._events.close()

    def _replace_file(self, kind: str) -> "SummaryWriter":
        from torch.utils.tensorboard import SummaryWriter

        for old in self._folder.glob(f"events.out.tfevents.*.{kind}"):
            old.unlink()
        return SummaryWriter(str(self._folder), filename_suffix=f".{kind}")
