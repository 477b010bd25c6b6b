"""The entry point: runs a mode, and turns failures into messages and exit codes."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch

from core import distributed
from core.config import flatten
from core.errors import CorruptFile, Interrupted, RunError, UserError
from core.launch import flags
from core.launch.allocator import keep_freed_memory
from core.launch.applying import evaluate_weights, predict
from core.launch.auditing import audit
from core.launch.exporting import export
from core.launch.job import Job, resolve
from core.launch.profiling import profile
from core.launch.project import Project
from core.launch.sweeping import sweep
from core.launch.training import train
from core.reporting import logs

_MODES = {
    "train": train,
    "eval": evaluate_weights,
    "predict": predict,
    "export": export,
    "profile": profile,
    "sweep": sweep,
    "audit": audit,
}
_SHARDED_MODES = ("train", "eval")
_SKIP_HINT = "\nMend or remove it, or leave such files out with --config.data.skip_corrupt=true."


def launch(project: Project) -> NoReturn:
    """Runs the process's command line, and exits."""
    gc.freeze()  # The collector then skips torch's many objects, in the run and at its exit.
    sys.exit(run(project, sys.argv[1:]))


def run(project: Project, arguments: Sequence[str]) -> int:
    """Runs a command line, given without the program's name, and returns its exit code."""
    processes, skipping = int(os.environ.get("WORLD_SIZE", "1")), False
    try:
        with logs.following(project.configs.__name__.partition(".")[0]), logs.to_console():
            job = resolve(project, flags.parse(project, arguments))
            skipping = job.config.data.skip_corrupt
            if job.options.help:
                print(flags.usage(project, flatten(job.config)))
                return 0
            if processes > 1 and job.options.mode not in _SHARDED_MODES:
                raise UserError(f"--mode={job.options.mode} runs in one process. Start it without torchrun.")
            if processes > 1 and job.workdir is None:
                raise UserError("Under torchrun, give a --workdir that all nodes share.")
            _set_up_torch(job)
            with distributed.process_group(job.device, job.config.train.timeout_minutes):
                _MODES[job.options.mode](job)
        sys.stdout.flush()
    except RunError as error:
        place = f"[rank {os.environ.get('RANK')}] " if processes > 1 else ""
        hint = _SKIP_HINT if isinstance(error, CorruptFile) and not skipping else ""
        print(f"{place}{'' if isinstance(error, Interrupted) else 'Error: '}{error}{hint}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Whoever read the output has had enough, as `| head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _set_up_torch(job: Job) -> None:
    if job.device.type != "cuda":
        if job.config.train.keep_freed_memory:
            keep_freed_memory()
        return
    deterministic = job.config.train.deterministic
    torch.cuda.set_device(job.device)
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
