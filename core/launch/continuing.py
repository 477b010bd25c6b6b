"""Decides whether a request may go on with the run that a workdir holds. It changes nothing."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from core.config import differences, flatten
from core.config.base import HARMLESS_KEYS
from core.errors import UserError, abridge
from core.launch import authorship
from core.launch.holdings import Holdings, Saved
from core.launch.project import Project
from core.launch.recipes import saved_config
from core.storage import Header, Summary, Workdir
from core.storage.records import Lengths

_LENGTH_KEYS = ("train.epochs", "train.steps", "train.patience")


def lengths_of(config: ConfigDict) -> Lengths:
    """The values that decide when a run of this config is over."""
    return Lengths(epochs=config.train.epochs, steps=config.train.steps, patience=config.train.patience)


def has_finished(summary: Summary, config: ConfigDict) -> bool:
    """Whether the run has ended, and at the lengths that the config asks for."""
    ended_with = Lengths(
        epochs=summary.get("epochs", 0), steps=summary.get("steps", 0), patience=summary.get("patience", 0)
    )
    return bool(summary.get("finished")) and ended_with == lengths_of(config)


def check_project(project: Project, owner: str, origin: object) -> None:
    """Refuses what another project saved."""
    if owner and owner != project.name:
        raise UserError(f"{origin} belongs to the project {owner}, not to {project.name}.")


def check_config(
    project: Project, held: Holdings, trained: Saved, config: ConfigDict, *, extend: bool
) -> None:
    """Refuses a config that would change the workdir's training. The checkpoint has the true one."""
    saved = saved_config(project, trained.header["config"], str(trained.path))
    ignored = (*HARMLESS_KEYS, *project.harmless_keys, *_LENGTH_KEYS)
    changed = {key: pair for key, pair in differences(saved, config).items() if key not in ignored}

    # An extension counts from when it was asked for, although the checkpoint may be from before.
    old_lengths = held.description.get("extended_to") or lengths_of(saved)
    new_lengths = lengths_of(config)
    is_longer = _is_longer(old_lengths, new_lengths, max(held.checkpoints, default=0))
    is_only_longer = is_longer and not changed
    if not (is_longer and extend):
        changed |= differences(ConfigDict({"train": old_lengths}), ConfigDict({"train": new_lengths}))
    if not changed:
        return

    lines = [f"{held.path} was trained with a different config:", *_describe_changes(held, changed)]
    if is_only_longer:
        lines.append("Add --extend to train it for longer.")
    else:
        lines.append(f"Use a new --workdir, with --resume_from={held.path} to branch from this run.")
    raise UserError("\n".join(lines))


def _describe_changes(held: Holdings, changed: dict[str, tuple[Any, Any]]) -> list[str]:
    lines = [f"  {key}: {old!r} then, {new!r} now" for key, (old, new) in changed.items()]
    recorded = flatten(held.config or {})
    edited = [key for key, (old, _) in changed.items() if recorded.get(key, old) != old]
    if edited:
        lines.append(f"Its config.json differs from its checkpoint in {abridge(edited)}. Was it edited?")
    return lines


def _is_longer(old: Lengths, new: Lengths, step: int) -> bool:
    """Whether the lengths have changed only so that a run, which has reached `step`, may go on further."""
    if new["patience"] and not 0 < old["patience"] <= new["patience"]:
        return False
    if new["steps"]:  # The epochs then only shape the schedules.
        fewest_steps = old["steps"] or step + 1
        return new["epochs"] == old["epochs"] and new["steps"] >= fewest_steps
    return not old["steps"] and new["epochs"] >= old["epochs"]


def check_code(workdir: Path, header: Header, code: dict[str, str]) -> None:
    """Refuses to go on with a run that another model or loss has trained."""
    difference = authorship.mismatch(header.get("code", {}), code)
    if difference:
        raise UserError(
            f"{workdir} was trained by other code: {difference}.\nGo on with the program that began it, "
            f"or use a new --workdir with --resume_from={workdir}."
        )


def check_resumable(held: Holdings) -> None:
    """Refuses a run that lacks a whole checkpoint, or the best weights that its checkpoint refers to."""
    if not held.checkpoints:
        raise UserError(
            f"{held.path} has weights ({abridge(held.weights)}) but no checkpoint to resume from.\n"
            f"Train on from them in a new workdir, with --config.init.weights={held.path}."
        )
    if held.trained is None or held.trained.header["kind"] != "checkpoint":
        folder = Workdir(held.path).checkpoints
        raise UserError(f"Every checkpoint in {folder} is damaged. Start again in a new workdir.")
    lost = [name for name in held.trained.bests if name not in held.weights]
    if lost:
        raise UserError(
            f"{held.path} has lost its {abridge(lost)}, so going on would not end with its best weights.\n"
            f"Put that back, or use a new --workdir with --resume_from={held.path}."
        )
