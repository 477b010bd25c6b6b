"""Runs a tracker's client in a process of its own.

There it cannot draw from the generators that a step has seeded, hold a lock while data workers fork, or keep
the program from exiting. The two sides exchange lines of JSON: a call, then "" or the reason that it failed.
"""

import contextlib
import dataclasses
import fcntl
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from core.writers.writer import RunInfo, Writer

TRACKERS = {"wandb": "WandbWriter", "mlflow": "MlflowWriter"}
"""By the name of the client, of its extra, and of its module here."""
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
_ORPHAN_SECONDS = 30
_ROOT = str(Path(__file__).parents[2])


class TrackerProcess(Writer):
    """Each method waits for the tracker's answer, and raises a `RuntimeError` with its failure."""

    def __init__(self, name: str, run: RunInfo) -> None:
        program = f"import sys; sys.path.append({_ROOT!r}); from {__name__} import serve; serve()"
        self._process = subprocess.Popen(
            # Without the working folder in its path, where wandb/ and mlflow/ are usual names for data.
            [sys.executable, "-P", "-c", program, name, json.dumps(dataclasses.asdict(run), default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=_NO_TELEMETRY | dict(os.environ),
            start_new_session=True,  # Ctrl-C is for the run, which then closes its writers.
        )
        self._killing = threading.Lock()

    def config(self, values: Mapping[str, Any]) -> None:
        self._call("config", values)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._call("scalars", step, values)

    def images(self, step: int, files: Mapping[str, Path]) -> None:
        self._call("images", step, files)

    def summary(self, values: Mapping[str, Any]) -> None:
        self._call("summary", values)

    def close(self) -> None:
        self._call("close")
        self.kill()

    def kill(self) -> None:
        """Ends the process, and any that its client has started."""
        with self._killing:
            if self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()

    def _call(self, method: str, *arguments: Any) -> None:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):  # Its last words are in the other pipe.
            print(json.dumps([method, *arguments], default=str), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        failure = json.loads(answer) if answer else "its process ended"
        if failure:
            self.kill()
            raise RuntimeError(failure)


def serve() -> None:
    """The tracker's process. It closes the writer if the run is killed."""
    name = sys.argv[1]
    fields = json.loads(sys.argv[2])
    fields |= {key: Path(fields[key]) for key in ("workdir", "sweep") if fields[key]}
    run = RunInfo(**fields)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Clients print.
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    try:
        with (run.notes / f".{name}.lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # That of a killed run may still be closing.
            module = importlib.import_module(f"{__package__}.{name}")
            writer = getattr(module, TRACKERS[name])(run)
            for line in sys.stdin:
                method, *arguments = json.loads(line)
                getattr(writer, method)(*arguments)
                with contextlib.suppress(BrokenPipeError):
                    print('""', file=answers, flush=True)
                if method == "close":
                    return
            writer.close()
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"), file=answers, flush=True)


def _end_with(parent: int) -> None:
    """A tracker that hangs must not outlive a killed run for long."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(_ORPHAN_SECONDS)
    os.killpg(0, signal.SIGKILL)
