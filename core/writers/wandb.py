"""Weights & Biases. A step there is written once, whole, and in order."""

import html
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from core.writers import media
from core.writers.writer import Row, RunInfo

_GROUP_LENGTH = 128


class WandbWriter:
    """The account, project and address come from the client's own environment variables."""

    def __init__(self, run: RunInfo) -> None:
        import wandb

        group = f"{run.sweep.name[: _GROUP_LENGTH - 9]}-{run.sweep_id[:8]}" if run.sweep else None
        self._run = wandb.init(
            id=run.id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", run.project),
            name=os.environ.get("WANDB_NAME", run.name),
            group=os.environ.get("WANDB_RUN_GROUP", group),
            dir=os.environ.get("WANDB_DIR", run.workdir),
            settings=wandb.Settings(console="off"),
        )
        # Online, the server says how far the run has come. Offline, only a note of our own can.
        self._note = run.notes / "wandb.step"
        noted = self._run.offline and self._note.exists()
        self._next_step = int(self._note.read_text() or 0) if noted else self._run.step
        self._workdir = run.workdir
        self._step = -1
        self._row: dict[str, Any] = {}
        self._has_results = False

    def config(self, values: Mapping[str, Any]) -> None:
        self._run.config.update(dict(values), allow_val_change=True)

    def rows(self, rows: Sequence[Row]) -> None:
        # A row is held back until the next begins, since nothing can be added to it once it is sent.
        for step, _, values in rows:
            if step > self._step:
                self._send()
                self._step = step
                self._row = {}
            self._row |= values

    def images(self, step: int, files: Mapping[str, Path]) -> None:
        import wandb

        pictures = {f"images/{name}": wandb.Image(str(file)) for name, file in files.items()}
        if self._step >= self._next_step:
            self._row |= pictures
        else:
            self._run.summary.update(pictures)

    def summary(self, values: Mapping[str, Any]) -> None:
        self._send()
        self._run.summary.update(dict(values))
        self._has_results = True

    def close(self) -> None:
        # An interrupted run's last row may lack its evaluation. The resumed run sends it.
        is_offline = self._run.offline
        self._run.finish(exit_code=0 if self._has_results else 1)
        if is_offline:
            self._note.write_text(str(self._next_step))

    def _send(self) -> None:
        import wandb

        if self._step >= self._next_step:
            for name, file in media.files_of(self._workdir, self._step).items():
                text = media.text_of(file)
                if text is None:
                    self._row[f"media/{name}"] = wandb.Image(str(file))
                else:
                    self._row[f"media/{name}"] = wandb.Html(f"<pre>{html.escape(text)}</pre>")
            self._run.log(self._row, step=self._step, commit=True)
            self._next_step = self._step + 1
