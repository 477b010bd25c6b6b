"""Decides whether a command may go on with the run that its workdir holds."""

from typing import Any

from core import distributed
from core.config import differences
from core.config.base import HARMLESS_KEYS
from core.errors import UserError
from core.launch.job import Job, saved_config
from core.storage import Checkpoint, Workdir, read_checkpoint
from core.storage.atomic import read_json
from core.storage.checkpoints import Checkpoints


def has_trained(workdir: Workdir) -> bool:
    """Whether the folder holds results. Until it does, it may be started again with any config."""
    return bool(Checkpoints(workdir.checkpoints).paths()) or workdir.last_file.exists()


def check_config(job: Job, workdir: Workdir) -> None:
    """Refuses a config that would change the workdir's training."""
    saved = saved_config(job.project, read_json(workdir.config_file), str(workdir.config_file))
    harmless = (*HARMLESS_KEYS, *job.project.harmless_keys)
    changed = {key: pair for key, pair in differences(saved, job.config).items() if key not in harmless}
    longer = job.config.train.epochs > saved.train.epochs
    if longer and job.options.extend:
        del changed["train.epochs"]
    if changed:
        lines = [f"  {key}: {old!r} then, {new!r} now" for key, (old, new) in changed.items()]
        fix = (
            "Add --extend to train it for longer."
            if longer and list(changed) == ["train.epochs"]
            else f"Use a new --workdir, with --resume_from={workdir.path} to branch from this run."
        )
        raise UserError("\n".join([f"{workdir.path} was trained with a different config:", *lines, fix]))


def finished_summary(job: Job, workdir: Workdir) -> dict[str, Any] | None:
    """The summary, if the run has done all the epochs that the config asks for."""
    summary = workdir.summary()
    return summary if summary.get("finished") and summary["epochs"] == job.config.train.epochs else None


def newest_checkpoint(workdir: Workdir) -> Checkpoint:
    """The newest whole checkpoint. Rank 0 chooses, so that all processes take the same one."""
    chosen = Checkpoints(workdir.checkpoints).newest() if distributed.is_main() else None
    if distributed.is_main() and chosen is None:
        raise UserError(
            f"{workdir.path} has weights but no checkpoint to resume from. "
            f"Train on from them in a new workdir, with --config.init.weights={workdir.path}."
        )
    path = distributed.gather_objects(chosen.path if chosen else workdir.path)[0]
    return chosen or read_checkpoint(path)


def check_data(checkpoint: Checkpoint, fingerprint: str) -> None:
    """Refuses data other than the run's own. It may have moved."""
    if checkpoint.header["fingerprint"] != fingerprint:
        raise UserError(
            f"The data has changed since {checkpoint.path} was saved (fingerprint "
            f"{checkpoint.header['fingerprint']} then, {fingerprint} now).\n"
            "Point data.root at the original data, or start a new workdir with init.weights."
        )
