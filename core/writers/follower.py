"""Runs a tracker's client in a process of its own, which follows the run by reading its workdir.

There the client cannot draw from the generators that a step has seeded, hold a lock while data workers fork,
or keep the program from exiting. It reads the metrics from metrics.jsonl, and the run's other calls from a
file in trackers/. If it fails, it prints the reason and exits. This module imports no torch.
"""

import contextlib
import dataclasses
import fcntl
import importlib
import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from core.files import replacing
from core.writers.writer import Row, RunInfo, describe_failure

TRACKERS = {"wandb": "WandbWriter", "mlflow": "MlflowWriter"}
"""By the name of the client, of its extra, and of its module here."""
RETRY_SECONDS = 300.0
_POLL_SECONDS = 0.5
_ORPHAN_SECONDS = 30
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
_PROGRAM = (
    f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); import {__name__} as m; m.main()"
)


def receipt(workdir: Path, name: str, step: int) -> Path:
    """The file that exists once a tracker has taken all of a run that ended at `step`."""
    return workdir / "trackers" / f"{name}.sent-{step}"


class Follower:
    """The run's side of a tracker's process. A process that fails is replaced some minutes later.

    Attributes:
        problem: The latest failure, or "" if there has been none.
    """

    def __init__(self, name: str, run: RunInfo) -> None:
        self.problem = ""
        self._calls: list[tuple[Any, ...]] = []
        self._calls_file = run.notes / f"{name}.json"
        self._arguments = [name, json.dumps(dataclasses.asdict(run), default=str), str(os.getpid())]
        self._process: subprocess.Popen[str] | None = None
        self._next_start = 0.0

    def call(self, method: str, *arguments: Any) -> None:
        """Passes on a call of a `Writer`'s method, without waiting for it."""
        if self._process and self._process.poll() is not None:
            self._stop(self._process)
        if method not in ("scalars", "media"):  # The process reads those from the workdir.
            self._calls.append((method, *arguments))
            with replacing(self._calls_file) as draft:
                draft.write_text(json.dumps(self._calls, default=str))
        if self._process is None and time.monotonic() >= self._next_start:
            self._process = subprocess.Popen(
                # Without the working folder in its path, where wandb/ and mlflow/ are usual names for data.
                [sys.executable, "-P", "-c", _PROGRAM, *self._arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=_NO_TELEMETRY | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the run, which then closes its writers.
            )

    def wait(self, seconds: float) -> bool:
        """Whether the process ends within that time. If it does not, it is killed."""
        if self._process is None:
            return True
        try:
            self._process.wait(seconds)
            return True
        except subprocess.TimeoutExpired:
            return False
        finally:
            self._stop(self._process)

    def _stop(self, process: subprocess.Popen[str]) -> None:
        with contextlib.suppress(ProcessLookupError):  # With any process that its client has started.
            os.killpg(process.pid, signal.SIGKILL)
        reason, _ = process.communicate()
        if process.returncode:
            self.problem = reason.strip() or "its process ended"
        self._process = None
        self._next_start = time.monotonic() + RETRY_SECONDS


def main() -> None:
    """The tracker's process."""
    name, described_run, parent = sys.argv[1:]
    fields = json.loads(described_run)
    run = RunInfo(**fields | {key: Path(fields[key]) for key in ("workdir", "sweep") if fields[key]})
    to_parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Clients print.
    threading.Thread(target=_end_after, args=(int(parent),), daemon=True).start()
    try:
        _follow(name, run, int(parent))
    except Exception as error:
        print(describe_failure(error), file=to_parent, flush=True)
        os._exit(1)  # A failed client may hang in its exit handlers.


def _follow(name: str, run: RunInfo, parent: int) -> None:
    """Sends the run from its first step, until it closes its writers or is killed."""
    calls_file = run.notes / f"{name}.json"
    calls = json.loads(calls_file.read_text())
    with (run.notes / f".{name}.lock").open("w") as lock, io.FileIO(run.workdir / "metrics.jsonl") as log:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # The follower of a killed run may still be closing.
        writer = getattr(importlib.import_module(f"{__package__}.{name}"), TRACKERS[name])(run)
        done = 0
        while True:
            # The calls were read before the rows, so no row comes after the results.
            has_ended = calls[-1] == ["close"]
            writer.rows(new_rows(log, is_growing=not has_ended))
            for method, *arguments in calls[done:]:
                getattr(writer, method)(*arguments)
            if has_ended:
                break
            done = len(calls)
            time.sleep(_POLL_SECONDS)
            calls = json.loads(calls_file.read_text()) if os.getppid() == parent else [*calls, ["close"]]
    for method, *arguments in calls:
        if method == "summary":
            receipt(run.workdir, name, arguments[0]["step"]).touch()


def new_rows(log: io.RawIOBase, *, is_growing: bool) -> list[Row]:
    """The rows of metrics.jsonl from the file's position on.

    The position is left before the last row, since an evaluation adds to that row in place. While the file
    grows, a line that is not JSON is being written, so it and those after it are left for the next call.
    """
    rows = []
    position = last_start = log.tell()
    for line in log.readall().splitlines(keepends=True):
        try:
            row = json.loads(line)
        except ValueError:
            if is_growing:
                break
        else:
            rows.append(Row.of(row))
            last_start = position
        position += len(line)
    log.seek(last_start)
    return rows


def _end_after(parent: int) -> None:
    """A tracker that hangs must not outlive a killed run for long."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(_ORPHAN_SECONDS)
    os.killpg(0, signal.SIGKILL)
