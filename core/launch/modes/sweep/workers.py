"""Processes that share a sweep: how each claims a run, and how --parallel starts them."""

import contextlib
import dataclasses
import errno
import fcntl
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from core.errors import UserError, first_line
from core.files import writing
from core.launch.job import Job
from core.storage import Workdir

POLL_SECONDS = 0.1
_MARK = "PURESTEP_SWEEP_WORKER"
# What a worker of a Python program runs. It needs that program's path before it can import anything.
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from core.launch.main import run_request; run_request(*pickle.load(sys.stdin.buffer))"
)


def is_worker() -> bool:
    """Whether --parallel has started this process."""
    return _MARK in os.environ


@contextlib.contextmanager
def claimed(folder: Path, *, wait: bool = False) -> Iterator[bool]:
    """Gives whether this process has the folder to itself. The kernel frees the claim of one that dies."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".claim").open("ab")
    with file:
        while not (is_ours := _try_lock(file.fileno())) and wait:
            time.sleep(POLL_SECONDS)
        yield is_ours


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        if is_worker() or "SLURM_ARRAY_TASK_ID" in os.environ:
            raise UserError("This file system has no locks, so processes cannot share a sweep.") from error
    return True


def run_workers(job: Job, home: Workdir, count: int) -> None:
    """Runs the job's sweep in so many new processes, on a GPU each if there are any, until they end."""
    # Rounding depends on the number of threads, so each has as many as a lone run. Idle ones must not spin.
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "OMP_WAIT_POLICY": "PASSIVE"}
    processes = []
    try:
        for number in range(count):
            device = str(job.device)
            if job.device.type == "cuda" and ":" not in job.request.device:
                device = f"cuda:{number % torch.cuda.device_count()}"
            processes.append(_start(job, home, device, {**os.environ, **threads, _MARK: "1"}))
        for process in processes:
            process.wait()
    finally:
        for process in processes:
            process.terminate()  # It saves its run first.
        for process in processes:
            process.wait()


def _start(job: Job, home: Workdir, device: str, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    if job.request.command_line:
        own_flags = [f"--workdir={home.path}", f"--device={device}"]
        command = [sys.executable, *job.request.command_line[1:], *own_flags]
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)

    import cloudpickle

    request = dataclasses.replace(job.request, workdir=str(home.path), device=device)
    try:
        message = pickle.dumps(sys.path) + cloudpickle.dumps((job.project, request))
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"The project cannot be sent to other processes: {first_line(error)}\nStart it as a command."
        ) from error
    process = subprocess.Popen([sys.executable, "-c", _START], env=environment, stdin=subprocess.PIPE)
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write(message)
    return process
