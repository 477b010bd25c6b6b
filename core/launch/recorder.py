"""Records a training run in its workdir."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from torch import Tensor

from core.reporting.logs import format_value
from core.reporting.machine import peak_mb
from core.reporting.metrics_log import MetricsLog
from core.reporting.progress import Progress
from core.state import State, device_of, replace
from core.storage import Workdir, save_weights
from core.storage.checkpoints import Checkpoints
from core.task import Task
from core.train import Observer, inference_variables
from core.writers import Writer

_log = logging.getLogger(__name__)
_STEPS_BETWEEN_CHECKPOINTS = 1000


class Recorder(Observer):
    """Writes metrics, progress, checkpoints and weights. Only rank 0 has one.

    Args:
        settings: The config's `train` section.
        header: What checkpoints and weights carry besides tensors.
        state: The state that training starts from.
    """

    keeps_states = False

    def __init__(
        self,
        workdir: Workdir,
        task: Task,
        settings: ConfigDict,
        header: Mapping[str, Any],
        state: State,
        metrics: MetricsLog,
        writer: Writer,
    ) -> None:
        self._workdir, self._task, self._settings, self._header = workdir, task, settings, header
        self._checkpoints = Checkpoints(workdir.checkpoints, settings.keep_checkpoints)
        self._saved: tuple[int, int, int] | None = None
        self._evaluated = 0
        # An epoch of one step is no occasion for a checkpoint, or for a line in the log.
        self._marks_epochs = not task.recipe.is_full_batch
        self._first_best = None if self._checkpoints.paths() else state["best"]
        self._metrics = metrics
        self.writer = writer
        self._progress = Progress(int(state["batches"]), task.recipe.total_batches)
        self._restart_window()

    def _restart_window(self) -> None:
        self._window_began, self._examples, self._waited = time.perf_counter(), 0, 0.0

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        self.writer.scalars(step, self._metrics.write(step, values))

    def on_step(self, state: State, metrics: dict[str, Tensor], examples: int, waited: float) -> None:
        step, batches, recipe = int(state["step"]), int(state["batches"]), self._task.recipe
        self._examples += examples
        self._waited += waited
        self._progress.advance(batches)
        ends_epoch = batches % recipe.batches_per_epoch == 0 and self._marks_epochs
        if step == 1 or step % self._settings.log_every == 0 or ends_epoch or batches == recipe.total_batches:
            self._log_step(state, metrics)
        self._checkpoints.check()
        interval = self._settings.checkpoint_every or (
            0 if self._marks_epochs else _STEPS_BETWEEN_CHECKPOINTS
        )
        if interval and step % interval == 0:
            self._checkpoint_if_healthy(state)

    def _log_step(self, state: State, metrics: dict[str, Tensor]) -> None:
        recipe, step, batches = self._task.recipe, int(state["step"]), int(state["batches"])
        row = {f"train/{name}": float(value) for name, value in metrics.items()}
        seconds = time.perf_counter() - self._window_began
        speed = {
            "perf/examples_per_second": round(self._examples / seconds, 1),
            "perf/data_wait": round(self._waited / seconds, 4),
            "perf/peak_mb": round(peak_mb(device_of(state)), 1),
        }
        self._write(step, {"epoch": batches / recipe.batches_per_epoch, **row, **speed})
        shown = [f"{name} {row[f'train/{name}']:.3g}" for name in ("loss", "lr") if name in metrics]
        place = (
            f"step {step}/{recipe.steps}"
            if recipe.steps
            else f"epoch {int(state['epoch']) + 1}/{recipe.epochs}, step {step}"
        )
        self._progress.show(
            batches, place, ", ".join([*shown, f"{self._examples / seconds:,.0f} examples/s"])
        )
        self._restart_window()

    def on_evaluated(self, state: State, metrics: dict[str, float], improved: Sequence[str]) -> None:
        epoch, recipe = int(state["epoch"]) + 1, self._task.recipe
        was_scored = any(not name.startswith("train/") for name in metrics)
        if was_scored or self._marks_epochs:
            place = (
                f"Step {int(state['step'])}/{recipe.steps}"
                if recipe.steps
                else f"Epoch {epoch}/{recipe.epochs}"
            )
            self._record_scores(place, state, metrics, improved)
        if self._settings.keep_every and epoch % self._settings.keep_every == 0:
            self._ensure_checkpoint(state)
            self._save_weights(self._workdir.kept / f"epoch-{epoch:04d}.safetensors", state)
        if self._task.after_epoch and self._marks_epochs:
            self._checkpoint_if_healthy(state)

    def on_step_evaluated(self, state: State, metrics: dict[str, float], improved: Sequence[str]) -> None:
        self._record_scores(f"Step {int(state['step'])}", state, metrics, improved)

    def _record_scores(
        self, place: str, state: State, metrics: dict[str, float], improved: Sequence[str]
    ) -> None:
        self._evaluated = int(state["step"])
        self._write(self._evaluated, metrics)
        figures = [f"{name} {format_value(x)}" for name, x in metrics.items() if not name.endswith("/count")]
        note = f"  (new {', '.join(improved)})" if improved else ""
        _log.info("%s: %s%s", place, ", ".join(figures), note)
        self._ensure_checkpoint(state)
        # Weights go first: a checkpoint that names a best score must find that score's file.
        for name in improved:
            self._save_weights(self._workdir.path / f"{name}.safetensors", state)
        self._restart_window()

    def _ensure_checkpoint(self, state: State) -> None:
        """Weights without any checkpoint mean that the checkpoints were deleted, and are not resumed."""
        if self._first_best is not None and not self._checkpoints.paths():
            self._checkpoints.save(replace(state, best=self._first_best), self._header)
            self._checkpoints.wait()
        self._first_best = None

    def on_epoch(self, state: State) -> None:
        if self._marks_epochs:
            self._checkpoint_if_healthy(state)
            self._restart_window()

    def on_interrupt(self, state: State) -> None:
        self.save(state)

    def save(self, state: State) -> None:
        """Writes the checkpoint and the last weights of a run that ends or stops, and waits for them."""
        self._checkpoint(state)
        self._checkpoints.wait()
        self._save_weights(self._workdir.last_file, state)
        self._workdir.source_file.unlink(missing_ok=True)

    def close(self) -> None:
        """Waits for any write that is under way."""
        self._progress.close()
        self._checkpoints.wait()

    def _checkpoint_if_healthy(self, state: State) -> None:
        # A run that is diverging must not rotate its good checkpoints away.
        if int(state["bad_steps"]) == 0:
            self._checkpoint(state)

    def _checkpoint(self, state: State) -> None:
        if (place := (int(state["step"]), int(state["epoch"]), self._evaluated)) != self._saved:
            self._checkpoints.save(state, self._header)
            self._saved = place

    def _save_weights(self, path: Path, state: State) -> None:
        bests = [name for name, score in state["best"].items() if score > -math.inf]
        header = {**self._header, "step": int(state["step"]), "bests": bests}
        save_weights(path, inference_variables(self._task, state), header, self._task.blueprint)
