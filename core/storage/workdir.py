"""A run's folder: its file names, its description, and its lock."""

import contextlib
import datetime
import errno
import fcntl
import itertools
import logging
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from core.errors import UserError
from core.files import read_json, replacing, write_json, writing
from core.storage import tensor_files
from core.storage.parts import folders_in, folders_of
from core.storage.records import Description, Summary, checked
from core.storage.tensor_files import FORMAT_VERSION, check_version

_log = logging.getLogger(__name__)
# The system's lock is a process's, and so would let in a second thread.
_locked_here: set[Path] = set()


class Workdir:
    """The files of one run. Making this object touches nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run_file = path / "run.json"
        self.config_file = path / "config.json"
        self.log_file = path / "log.txt"
        self.metrics_file = path / "metrics.jsonl"
        self.steps_file = path / "steps.bin"
        self.summary_file = path / "summary.json"
        self.last_file = path / "last.safetensors"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.kept = path / "epochs"
        self.scratch = path / "scratch"
        self.outputs = path / "outputs"
        self.figures_file = self.outputs / "figures.json"
        self.report_file = path / "report.html"
        self.sweep_file = path / "sweep.json"
        self.reference = path / "reference"
        self.rungs_file = path / "rungs.json"
        self.eval_outputs = path / "eval_outputs"
        self.source_file = path / ".branched-from"

    @staticmethod
    def new(label: str) -> "Workdir":
        """Creates a folder with an unused name under `runs/`."""
        stem = f"{label}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        while True:
            workdir = Workdir(Path("runs", next(names)))
            with contextlib.suppress(FileExistsError):
                workdir.create(exist_ok=False)
                return workdir

    def create(self, exist_ok: bool = True) -> None:
        """Makes the folder."""
        try:
            self.path.mkdir(parents=True, exist_ok=exist_ok)
        except OSError as error:
            if isinstance(error, FileExistsError) and not exist_ok:
                raise
            raise UserError(f"Cannot create the workdir {self.path}: {error.strerror}.") from error

    @property
    def holds_run(self) -> bool:
        return self.run_file.exists() and self.config_file.exists()

    def description(self) -> Description:
        """run.json: the run's project, and how its config came about."""
        description = read_json(self.run_file)
        version = description.get("format_version", FORMAT_VERSION)
        check_version(checked(version, int, self.run_file), self.run_file)
        return checked(description, Description, self.run_file, "project", "recipe")

    def config(self) -> dict[str, Any]:
        """The values of config.json."""
        return checked(read_json(self.config_file), dict, self.config_file, "seed", "train")

    def summary(self) -> Summary:
        """What the run last ended or stopped with; empty before then."""
        if not self.summary_file.exists():
            return {}
        saved = read_json(self.summary_file)
        return checked(saved, Summary, self.summary_file, "step", "finished", "metrics")

    def status(self) -> str:
        """One of "finished", "diverged", "paused" at a rung of successive halving, and "unfinished"."""
        summary = self.summary()
        if summary.get("finished") or summary.get("diverged"):
            return "finished" if summary["finished"] else "diverged"
        return "paused" if self.rungs_file.exists() and "weights" in summary else "unfinished"

    def describe(
        self, project: str, recipe: str, config: dict[str, Any], changes: dict[str, Any], **more: Any
    ) -> None:
        """Marks the folder as a run's, and saves its config and how that differs from the recipe's."""
        description = {"format_version": FORMAT_VERSION, "project": project, "recipe": recipe}
        write_json(self.run_file, {**description, "changes": changes, **more})
        write_json(self.config_file, config)

    def keep_source(self, checkpoint: Path) -> None:
        """Copies a branch's source, which its own run may delete before the branch has a checkpoint."""
        if checkpoint != self.source_file:
            with replacing(self.source_file) as draft:
                for parts in folders_of(checkpoint):
                    copy = self.path / parts.name
                    shutil.copytree(parts, copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
                shutil.copyfile(checkpoint, draft)

    def drop_source(self) -> None:
        """Removes that copy, once the branch has its own."""
        folders = folders_of(self.source_file)
        self.source_file.unlink(missing_ok=True)
        for parts in folders:
            shutil.rmtree(parts, ignore_errors=True)

    def check_readable(self) -> None:
        """Refuses a folder that is there but cannot be listed, which would pass for an empty one."""
        for folder in (self.path, self.checkpoints):
            try:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder):
                    pass
            except OSError as error:
                raise UserError(f"Cannot read {folder}: {error.strerror}.") from error

    def clashes(self) -> list[str]:
        """The names here that a run would write."""
        ours = (self.config_file, self.log_file, self.metrics_file, self.summary_file, self.last_file)
        folders = (self.tensorboard, self.checkpoints, self.kept, self.scratch, self.outputs)
        others = (self.sweep_file, self.report_file, self.path / "best.safetensors")
        of_source = folders_in(self.path)  # See `keep_source`.
        return [path.name for path in (*ours, *folders, *others, *of_source) if path.exists()]

    def weights(self, which: str = "") -> Path:
        """The file `<which>.safetensors`: by default the best weights if the run kept any, else the last."""
        path = self.path / f"{which or self._default_weights()}.safetensors"
        if not path.exists():
            hint = " Only a run with validation data keeps them; try --weights=last."
            raise UserError(f"{self.path} has no {path.name}.{hint if which == 'best' else ''}")
        return path

    def _default_weights(self) -> str:
        if (self.path / "best.safetensors").exists():
            return "best"
        scored = self.summary().get("weights") if self.run_file.exists() else None
        was_scored = scored is not None and scored["file"] == "best.safetensors"
        was_kept = "best" in tensor_files.peek(self.last_file).get("bests", ())
        if self.last_file.exists() and (was_scored or was_kept):
            raise UserError(
                f"{self.path} has lost its best.safetensors, which its results are of. "
                "--weights=last takes the last weights instead."
            )
        return "last"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from training here. The kernel frees the lock when its holder dies."""
        path = self.path / ".lock"
        real = path.resolve()
        if real in _locked_here:
            raise UserError(f"{self.path} is in use by this process. Choose another --workdir.")
        with writing(path):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _locked_here.add(real)
        try:
            try:
                # Unlike flock, this kind is not inherited by data workers, which may outlive a killed run.
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    holder = os.read(descriptor, 200).decode(errors="replace").strip() or "another process"
                    raise UserError(
                        f"{self.path} is in use by {holder}. Stop that run, or choose another --workdir."
                    ) from error
                _log.warning("This file system has no locks, so a second run here would go unnoticed.")
            with writing(path):
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
            yield
        finally:
            os.close(descriptor)
            _locked_here.remove(real)
