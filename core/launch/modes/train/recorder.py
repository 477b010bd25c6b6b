"""Records a training run's metrics in its workdir, and shows its progress."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from torch import Tensor

from core.launch.job import Job
from core.launch.modes.train import tracking
from core.launch.modes.train.saver import Saver
from core.launch.modes.train.watching import Watcher
from core.reporting.logs import format_value
from core.reporting.machine import peak_mb
from core.reporting.metrics_log import MetricsLog
from core.reporting.progress import Progress
from core.reporting.results import CONSOLE_WIDTH, format_results
from core.state import State, device_of
from core.storage import Header, Workdir
from core.task import Task
from core.writers import media

_log = logging.getLogger(__name__)


class Recorder(Saver):
    """Rank 0's saver, which also writes the metrics and shows the progress.

    Making it starts the workdir's records at the state's step. `stack` closes its writers.
    """

    def __init__(
        self, job: Job, workdir: Workdir, task: Task, header: Header, state: State, stack: ExitStack
    ) -> None:
        step = int(state["step"])
        self._metrics = MetricsLog(workdir.metrics_file, step)
        media.drop_after(workdir.path, step)
        self.writer = stack.enter_context(tracking.opened(job, workdir, step, job.config.log.writers))
        self._has_writers = bool(job.config.log.writers)
        super().__init__(workdir, task, job.config.train, header, state)
        self._progress = Progress(int(state["batches"]), task.recipe.total_batches)
        self._watcher = Watcher(workdir, step)
        self._units_in_epoch = state["epoch_loss"]["size"].clone()
        self._restart_window()

    def _restart_window(self) -> None:
        """Speeds are measured over the steps since the last logged one, without evaluations and saves."""
        self._window_began = time.perf_counter()
        self._examples = 0
        self._units: Tensor | float = 0.0
        self._waited = 0.0

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        self.writer.scalars(step, self._metrics.write(step, values))

    def on_step(self, state: State, metrics: dict[str, Tensor], examples: int, waited: float) -> None:
        recipe = self._task.recipe
        step = int(state["step"])
        batches = int(state["batches"])
        self._watcher.note(state, metrics, min(1, examples / min(recipe.batch_size, recipe.examples)))
        self._examples += examples
        self._waited += waited
        if self._task.unit:
            self._units = self._units + (state["epoch_loss"]["size"] - self._units_in_epoch)
            self._units_in_epoch = state["epoch_loss"]["size"].clone()
        self._progress.advance(batches)
        ends_epoch = batches % recipe.batches_per_epoch == 0 and self._marks_epochs
        if step == 1 or step % self._settings.log_every == 0 or ends_epoch or batches == recipe.total_batches:
            self._log_step(state, metrics)
        super().on_step(state, metrics, examples, waited)

    def _log_step(self, state: State, metrics: dict[str, Tensor]) -> None:
        recipe = self._task.recipe
        step = int(state["step"])
        batches = int(state["batches"])
        row = {f"train/{name}": float(value) for name, value in metrics.items()}
        self._watcher.flush()
        seconds = time.perf_counter() - self._window_began
        unit = self._task.unit or "examples"
        counts = {unit: float(self._units), "examples": self._examples}
        speed = {f"perf/{name}_per_second": round(count / seconds, 1) for name, count in counts.items()}
        speed["perf/data_wait"] = round(self._waited / seconds, 4)
        speed["perf/peak_mb"] = round(peak_mb(device_of(state)), 1)
        self._write(step, {"epoch": batches / recipe.batches_per_epoch, **row, **speed})
        shown = [f"{name} {row[f'train/{name}']:.3g}" for name in ("loss", "lr") if name in metrics]
        shown.append(f"{counts[unit] / seconds:,.0f} {unit}/s")
        if recipe.steps:
            place = f"step {step}/{recipe.steps}"
        else:
            place = f"epoch {int(state['epoch']) + 1}/{recipe.epochs}, step {step}"
        self._progress.show(batches, place, ", ".join(shown))
        self._restart_window()

    def on_files(self, state: State, files: Mapping[str, str | bytes]) -> None:
        step = int(state["step"])
        if self._has_writers and media.save(self._workdir.path, step, files):
            self._write(step, {})  # Trackers look for the files of each row.
            self.writer.media(step, media.files_of(self._workdir.path, step))

    def _write_checkpoint(self, state: State) -> None:
        self._watcher.flush()  # A resumed run finds every step up to its checkpoint.
        super()._write_checkpoint(state)

    def on_evaluated(self, state: State, metrics: dict[str, float], improved: Sequence[str]) -> None:
        recipe = self._task.recipe
        was_scored = any(not name.startswith("train/") for name in metrics)
        if was_scored or self._marks_epochs:
            if recipe.steps:
                place = f"Step {int(state['step'])}/{recipe.steps}"
            else:
                place = f"Epoch {int(state['epoch']) + 1}/{recipe.epochs}"
            self._log_scores(place, state, metrics, improved)
        super().on_evaluated(state, metrics, improved)

    def on_step_evaluated(self, state: State, metrics: dict[str, float], improved: Sequence[str]) -> None:
        self._log_scores(f"Step {int(state['step'])}", state, metrics, improved)
        super().on_step_evaluated(state, metrics, improved)

    def _log_scores(
        self, place: str, state: State, metrics: dict[str, float], improved: Sequence[str]
    ) -> None:
        self._write(int(state["step"]), metrics)
        shown = {name: x for name, x in metrics.items() if not name.endswith("/count")}
        figures = ", ".join(f"{name} {format_value(x)}" for name, x in shown.items())
        note = f"  (new {', '.join(improved)})" if improved else ""
        line = f"{place}: {figures}{note}"
        _log.info("%s", line if len(line) <= CONSOLE_WIDTH else f"{place}{note}\n{format_results(shown)}")
        self._restart_window()

    def on_epoch(self, state: State) -> None:
        super().on_epoch(state)
        self._units_in_epoch = state["epoch_loss"]["size"].clone()
        if self._marks_epochs:
            self._restart_window()

    def close(self) -> None:
        self._progress.close()
        self._watcher.flush()
        super().close()
