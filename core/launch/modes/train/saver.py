"""Saves a run's checkpoints and weights in its workdir."""

import math
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict
from torch import Tensor

from core import distributed, tree
from core.distributed.gathered import as_shards
from core.distributed.shards import wholes_on_main
from core.state import State, replace
from core.storage import Header, Workdir, save_weights
from core.storage.checkpoints import Checkpoints
from core.task import Task
from core.train import Observer, inference_variables
from core.train.initial import trainable_names
from core.train.layout import gathered_cuts, layout_of

_STEPS_BETWEEN_CHECKPOINTS = 1000


class Saver(Observer):
    """Rank 0 has one. If the state is sharded every process does, and they act together.

    Args:
        settings: The config's `train` section.
        header: What checkpoints and weights carry besides tensors.
        state: The state that training starts from.
    """

    keeps_states = False

    def __init__(
        self, workdir: Workdir, task: Task, settings: ConfigDict, header: Header, state: State
    ) -> None:
        self._workdir = workdir
        self._task = task
        self._settings = settings
        self._header = header
        trainable = set(trainable_names(task))
        frozen = [name for name in state["params"] if name not in trainable]
        self._checkpoints = Checkpoints(workdir.checkpoints, settings.keep_checkpoints, frozen)
        self._layout = layout_of(task, trainable)
        # The step, the epoch and the last evaluated step, as of the last checkpoint.
        self._saved_at: tuple[int, int, int] | None = None
        self._evaluated_step = 0
        # An epoch of one step is no occasion for a checkpoint, or for a line in the log.
        self._marks_epochs = not task.recipe.is_full_batch
        found = distributed.from_main(self._checkpoints.paths) if self._layout else self._checkpoints.paths()
        # The best scores that training started with, for as long as the workdir has no checkpoint.
        self._first_best = None if found else state["best"]

    def on_step(self, state: State, metrics: dict[str, Tensor], examples: int, waited: float) -> None:
        self._checkpoints.check()
        interval = self._settings.checkpoint_every
        if not (interval or self._marks_epochs):
            interval = _STEPS_BETWEEN_CHECKPOINTS
        if interval and int(state["step"]) % interval == 0:
            self._checkpoint_if_healthy(state)

    def on_evaluated(self, state: State, metrics: dict[str, float], improved: Sequence[str]) -> None:
        epoch = int(state["epoch"]) + 1
        # Weights go first: a checkpoint that names a best score must find that score's file.
        self._keep_best(state, improved)
        if self._settings.keep_every and epoch % self._settings.keep_every == 0:
            self._save_weights(self._workdir.kept / f"epoch-{epoch:04d}.safetensors", state)
        if self._task.after_epoch and self._marks_epochs:
            self._checkpoint_if_healthy(state)

    def on_step_evaluated(self, state: State, metrics: dict[str, float], improved: Sequence[str]) -> None:
        self._keep_best(state, improved)

    def on_epoch(self, state: State) -> None:
        if self._marks_epochs:
            self._checkpoint_if_healthy(state)

    def on_interrupt(self, state: State) -> None:
        self.save(state)

    def save(self, state: State) -> None:
        """Writes the checkpoint and the last weights of a run that ends or stops, and waits for them."""
        self._checkpoint(state)
        self._checkpoints.wait()
        self._save_weights(self._workdir.last_file, state)
        if distributed.is_main():
            self._workdir.drop_source()

    def close(self) -> None:
        """Waits for any write that is under way."""
        self._checkpoints.wait()

    def _keep_best(self, state: State, improved: Sequence[str]) -> None:
        self._evaluated_step = int(state["step"])
        for name in improved:
            self._save_weights(self._workdir.path / f"{name}.safetensors", state)

    def _checkpoint_if_healthy(self, state: State) -> None:
        # A run that is diverging must not rotate its good checkpoints away.
        if int(state["bad_steps"]) == 0:
            self._checkpoint(state)

    def _checkpoint(self, state: State) -> None:
        place = (int(state["step"]), int(state["epoch"]), self._evaluated_step)
        if place != self._saved_at:
            self._write_checkpoint(state)
            self._saved_at = place

    def _write_checkpoint(self, state: State) -> None:
        self._first_best = None
        if self._layout:
            self._checkpoints.save_sharded(state, self._header, self._layout.cuts(state))
        else:
            self._checkpoints.save(state, self._header)

    def _save_weights(self, path: Path, state: State) -> None:
        # Weights without any checkpoint mean that the checkpoints were deleted, and are not resumed.
        if self._first_best is not None:
            self._write_checkpoint(replace(state, best=self._first_best))
        self._checkpoints.wait()  # Its copy of the state is then freed, too.
        tensors = tree.flatten(state)
        self._checkpoints.frozen.release(tensors, self._layout.cuts(state) if self._layout else None)
        variables = inference_variables(self._task, state)
        shards = as_shards(variables["params"], gathered_cuts(self._task))
        variables["params"] = wholes_on_main(shards, self._layout.params)
        if distributed.is_main():
            bests = [name for name, score in state["best"].items() if score > -math.inf]
            header: Header = {**self._header, "step": int(state["step"]), "bests": bests}
            save_weights(path, variables, header, self._task.blueprint)
        self._checkpoints.frozen.watch(tensors)
