"""Opens a job's writers, and tells them how its run ended."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from core.config import flatten
from core.errors import RunError, first_line
from core.launch.job import Job
from core.storage import Workdir
from core.writers import RunInfo, Writer, chosen
from core.writers.follower import TRACKERS, receipt

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def opened(job: Job, workdir: Workdir, step: int, names: Sequence[str]) -> Iterator[Writer]:
    """The named writers, which have been given the config, and are closed afterwards."""
    path = workdir.path.resolve()
    group = job.request.group
    # A run that only writes its own files has no need of an id.
    is_tracked = any(name != "tensorboard" for name in names)
    run = RunInfo(
        job.project.name,
        path,
        id=chosen.identity(path) if is_tracked else "",
        step=step,
        sweep=group.folder.resolve() if group else None,
        sweep_id=chosen.identity(group.folder) if group and is_tracked else "",
    )
    writers = chosen.ChosenWriters(names, job.project.writers, run, job.config.log.wait_seconds, group)
    with contextlib.closing(writers):
        writers.config(flatten(job.config))
        yield writers


def send_results(writer: Writer, workdir: Workdir) -> None:
    """Gives the writer the final evaluation's pictures and figures."""
    summary = workdir.summary()
    pictures = {file.stem: file.resolve() for file in sorted(workdir.outputs.glob("*.png"))}
    scored_step = summary["weights"]["step"] if "weights" in summary else None
    writer.images(summary["step"] if scored_step is None else scored_step, pictures)
    writer.summary({**summary["metrics"], "step": summary["step"], "finished": summary["finished"]})


def catch_up(job: Job, workdir: Workdir) -> None:
    """Sends a finished run to the trackers that were down, or not chosen, while it trained."""
    step = job.contents.summary["step"]
    stock = [name for name in job.config.log.writers if name not in job.project.writers]
    names = [name for name in stock if name in TRACKERS and not receipt(workdir.path, name, step).exists()]
    if not names:
        return
    try:
        chosen.check(names, {})
        with workdir.locked(), opened(job, workdir, step, names) as writer:
            _log.info("Sending the run to %s.", " and ".join(names))
            send_results(writer, workdir)
    except RunError as error:
        _log.warning("The run was not sent to %s. %s", " and ".join(names), first_line(error))
