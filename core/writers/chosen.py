"""The writers that `log.writers` names, as one."""

import importlib.util
import logging
import queue
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from core.errors import RunError, UserError, suggest
from core.files import replacing
from core.writers.follower import TRACKERS, Follower
from core.writers.tensorboard import TensorBoardWriter
from core.writers.writer import Group, RunInfo, Writer, describe_failure, with_nans

_log = logging.getLogger(__name__)
OwnWriters: TypeAlias = Mapping[str, Callable[[RunInfo], Writer]]


def check(names: Sequence[str], own: OwnWriters) -> None:
    """Refuses a name that is no writer's, and a tracker that is not installed."""
    known = ["tensorboard", *TRACKERS, *own]
    for name in names:
        if name not in known:
            hint = suggest(str(name), known)
            raise UserError(f"log.writers has {name!r}, but takes {', '.join(known)}.{hint}")
        if name in TRACKERS and name not in own and not _is_installed(name):
            raise UserError(
                f"log.writers has {name}, which is not installed. Install it with `pip install {name}`, "
                f"or in a clone with `pip install '.[{name}]'`."
            )


def _is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    # A folder of that name, which the clients themselves make, would pass for a package without a file.
    return spec is not None and spec.origin is not None


def identity(folder: Path) -> str:
    """The id of a run's or a sweep's folder, made when it is first asked for."""
    path = folder / "trackers" / "id"
    if not path.exists():
        with replacing(path) as draft:
            draft.write_text(uuid.uuid4().hex)
    return path.read_text().strip()


def forget(folder: Path) -> None:
    """Gives a workdir that starts again, as another run, new runs in the trackers too."""
    shutil.rmtree(folder / "trackers", ignore_errors=True)


class _OwnWriter:
    """Opens a project's own writer and makes its calls, in order, on a thread. A failure drops it."""

    def __init__(self, open_writer: Callable[[RunInfo], Writer], run: RunInfo) -> None:
        self.problem = ""
        self._calls: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=(open_writer, run), daemon=True)
        self._thread.start()

    def call(self, method: str, *arguments: Any) -> None:
        if not self.problem:
            self._calls.put((method, *arguments))

    def wait(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _work(self, open_writer: Callable[[RunInfo], Writer], run: RunInfo) -> None:
        try:
            writer = open_writer(run)
            method = ""
            while method != "close":
                method, *arguments = self._calls.get()
                if method != "media" or hasattr(writer, method):  # A writer need not inherit from `Writer`.
                    getattr(writer, method)(*arguments)
        except Exception as error:
            self.problem = describe_failure(error)


class ChosenWriters(Writer):
    """TensorBoard's files are written at once. The other writers work in the background, and may fail.

    Args:
        wait_seconds: How long `close` waits for them.
    """

    def __init__(
        self, names: Sequence[str], own: OwnWriters, run: RunInfo, wait_seconds: float, group: Group | None
    ) -> None:
        self._wait_seconds = wait_seconds
        self._failed = group.failed if group else set()
        self._files: Writer | None = None
        self._others: dict[str, Follower | _OwnWriter] = {}
        for name in dict.fromkeys(names):
            if name == "tensorboard" and name not in own:
                self._files = TensorBoardWriter(run)
            elif name not in self._failed:
                self._others[name] = _OwnWriter(own[name], run) if name in own else Follower(name, run)

    def config(self, values: Mapping[str, Any]) -> None:
        self._call("config", dict(values))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if values:
            self._call("scalars", step, with_nans(values))

    def media(self, step: int, files: Mapping[str, Path]) -> None:
        self._call("media", step, dict(files))

    def images(self, step: int, files: Mapping[str, Path]) -> None:
        if files:
            self._call("images", step, dict(files))

    def summary(self, values: Mapping[str, Any]) -> None:
        self._call("summary", with_nans(values))

    def close(self) -> None:
        self._call("close")
        deadline = time.monotonic() + self._wait_seconds
        for name, writer in self._others.items():
            if not writer.wait(max(0, deadline - time.monotonic())):
                self._warn(name, f"it did not catch up within log.wait_seconds={self._wait_seconds:g}")
            if writer.problem:
                self._warn(name, writer.problem)

    def _call(self, method: str, *arguments: Any) -> None:
        if self._files:
            getattr(self._files, method)(*arguments)
        for name, writer in self._others.items():
            try:
                writer.call(method, *arguments)
            except (OSError, RunError) as error:  # Such as no memory for another process.
                writer.problem = describe_failure(error)
            if writer.problem:
                self._warn(name, writer.problem)

    def _warn(self, name: str, problem: str) -> None:
        if name in self._failed:
            return
        self._failed.add(name)
        message = f"The writer {name} failed: {problem.rstrip('.')}. metrics.jsonl is whole."
        if name in TRACKERS:
            message += " The same command, once the run has ended, sends it what it lacks."
        _log.warning("%s", message)
