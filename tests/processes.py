"""Real processes for tests. They fork from a server that has imported torch, so they start at once."""

import contextlib
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from core.distributed import process_group
from core.launch import run
from core.reporting import pages
from tests.projects.registry import PROJECTS

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
PATIENCE = int(os.environ.get("PATIENCE", "300"))
"""Seconds after which a process counts as hung."""

_LATE_IMPORTS = (
    *("torch._dynamo", "torch.utils.tensorboard", "jinja2"),
    *("sklearn.datasets", "sklearn.metrics", "sklearn.svm", "h5py", "trimesh"),
)
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, *_LATE_IMPORTS])


def command(name, *arguments):
    """A project's command line, as the work of a process."""
    sys.exit(run(PROJECTS[name], [str(argument) for argument in arguments]))


def _enter(function, args, folder, rank, size, environment):
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it in a background job.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup ignores it.
    os.environ.update(environment | LOOPBACK | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
    os.environ["WORLD_SIZE"] = str(size)
    with (folder / f"{rank}.txt").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    torch.set_num_threads(1)
    pages._curves = lambda runs: []  # See `without_curves` in conftest.py.
    # The processes meet in a file, where torchrun's would meet at a port.
    dist.rendezvous = lambda *_, **__: iter([(dist.FileStore(str(folder / "store"), size), rank, size)])
    torch.save(function(*args), folder / f"{rank}.pt")


def _in_group(function, *args):
    with process_group(torch.device("cpu"), PATIENCE / 60):
        return function(*args)


class Ranks:
    """`function(*args)` in `size` processes that can form a group."""

    def __init__(self, size, function, *args):
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        self.processes = [
            _CONTEXT.Process(target=_enter, args=(function, args, self.folder, rank, size, dict(os.environ)))
            for rank in range(size)
        ]

    def __enter__(self):
        for process in self.processes:
            process.start()
        return self

    def __exit__(self, *error):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)  # Its data workers too.
            process.join()
        self._temporary.cleanup()

    def codes(self):
        """Waits for the exit codes. That of a process that hangs is None."""
        deadline = time.monotonic() + PATIENCE
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        return [process.exitcode for process in self.processes]

    def output(self, rank=0):
        return (self.folder / f"{rank}.txt").read_text()

    def succeed(self):
        assert not any(code != 0 for code in self.codes()), "\n".join(
            map(self.output, range(len(self.processes)))
        )


def results(size, function, *args):
    """What each of `size` processes returns."""
    with Ranks(size, _in_group, function, *args) as ranks:
        ranks.succeed()
        return [torch.load(ranks.folder / f"{rank}.pt", weights_only=False) for rank in range(size)]


def run_command(size, name, *arguments):
    """Runs a command line in `size` processes, which must succeed."""
    with Ranks(size, command, name, *arguments) as ranks:
        ranks.succeed()


def _as_main(script, *arguments):
    sys.argv = [str(script), *arguments]
    runpy.run_path(str(script), run_name="__main__")


def run_script(script, *arguments, code=0):
    """What a user's script prints. It starts many times sooner than in a new interpreter."""
    with Ranks(1, _as_main, script, *arguments) as ranks:
        assert ranks.codes() == [code], ranks.output()
        return ranks.output()


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value
