"""What surrounds any job, from the command line or from Python: logging, signals, torch, and clear errors."""

import contextlib
import os
import re
from collections.abc import Iterator

from core import distributed, paths, signals
from core.errors import CorruptFile, UserError
from core.launch import code_labels, torch_settings
from core.launch.job import Job
from core.launch.modes import MODES
from core.launch.project import Project
from core.reporting import logs

_SKIP_HINT = "\nMend or remove it, or leave such files out with --config.data.skip_corrupt=true."
# torch, numpy and Python each have their own words for a size that is too large, under several types.
_TOO_LARGE = re.compile(
    "can't allocate memory|out of memory|overflow(ed)? (when|with)|multiplication overflow|array is too big"
    "|Maximum allowed (size|dimension)|too large to convert|cannot fit 'int'",
    re.IGNORECASE,
)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns the system's refusal of a path or of a size into a `UserError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in paths.MISTAKES or error.filename is None:
            raise
        raise UserError(f"Cannot use {os.fsdecode(error.filename)}: {error.strerror}.") from error
    except (MemoryError, RuntimeError, OverflowError, TypeError, ValueError) as error:
        is_too_large = isinstance(error, MemoryError) or _TOO_LARGE.search(str(error))
        if isinstance(error, UserError) or not is_too_large:
            raise
        reason = (str(error) or type(error).__name__).splitlines()[0][-200:]
        raise UserError(
            f"There is not enough memory for a size that this config asks for ({reason}).\n"
            "Lower the model's sizes, the input size or the batch sizes."
        ) from error


@contextlib.contextmanager
def session(project: Project) -> Iterator[None]:
    """Shows the log, handles signals and resets torch's settings. Afterwards all are as they were."""
    own = code_labels.package_of(project) or project.name
    builder = code_labels.unwrapped(project.build).__module__
    packages = [module.partition(".")[0] for module in (own, builder, "__main__")]
    with (
        logs.following(packages),
        logs.to_console(),
        signals.handled(),
        explained(),
        torch_settings.defaults(),
    ):
        yield


@contextlib.contextmanager
def carrying_out(job: Job) -> Iterator[None]:
    """Sets torch up for the job's device, and joins the other processes that torchrun has started."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        if not MODES[job.request.mode].is_distributed:
            raise UserError(f"--mode={job.request.mode} runs in one process. Start it without torchrun.")
        if job.workdir is None and job.request.mode != "predict":
            raise UserError("Under torchrun, give a --workdir that all nodes share.")
    try:
        with (
            torch_settings.chosen(job.config.train, job.device),
            distributed.process_group(job.device, job.config.train.timeout_minutes),
        ):
            yield
    except CorruptFile as error:
        if job.config.data.skip_corrupt:
            raise
        raise CorruptFile(f"{error}{_SKIP_HINT}") from error
