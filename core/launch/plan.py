"""The resume decision: (request, what the workdir holds) → a plan, or a refusal.

    The workdir has trained      another config, other code, or lost files    refuse
                                 it has finished at these lengths             SHOW
                                 otherwise                                    RESUME
    It has not                   --resume_from, or a recorded branch          BRANCH
                                 otherwise                                    START

Nothing here writes, logs or changes its arguments. Other files that a request names are read through
`Lookups`. Whether the data and the built task still fit is checked in modes/train/starting.py.
"""

import dataclasses
import enum
import os
from pathlib import Path

from ml_collections import ConfigDict

from core.config import differences, flatten
from core.config.base import HARMLESS_KEYS
from core.errors import UserError, abridge
from core.launch import code_labels
from core.launch.config_choice import Lookups, absolute, choose_config, uses_own_weights
from core.launch.config_files import saved_config
from core.launch.project import Project
from core.launch.request import Request
from core.storage import Header, Workdir
from core.storage.checkpoints import ALL_DAMAGED
from core.storage.records import Branch, Description, Lengths, Summary
from core.storage.workdir_contents import Saved, WorkdirContents

_LENGTH_KEYS = ("train.epochs", "train.steps", "train.patience")


class Action(enum.Enum):
    """What carrying out a plan does."""

    START = "trains from the beginning"
    BRANCH = "trains on from another run's checkpoint"
    RESUME = "trains on from the workdir's newest checkpoint"
    SHOW = "gives a finished run's results"
    OTHER = "runs a mode other than train"


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a command will do.

    Attributes:
        description: What run.json will say, apart from its version and the user's own flags.
        source: The checkpoint that a branch starts from, until it has one of its own.
        weights: Where the modes that apply weights find them; empty if there are none.
        checks_data: Whether a finished run must first be shown to have trained on the given data.
        notes: What the user should know about how the request was read, as do `warnings`.
    """

    action: Action
    config: ConfigDict
    description: Description
    source: Saved | None = None
    weights: str = ""
    checks_data: bool = False
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def decide(project: Project, request: Request, contents: WorkdirContents, lookups: Lookups) -> Plan:
    """Raises a `UserError` rather than plan anything that would lose work or mix two runs."""
    project.check_owns(contents.description.get("project", ""), contents.path)
    is_training = request.mode == "train"
    source, branch = _branch(project, request.resume_from, contents, lookups) if is_training else (None, None)
    chosen = choose_config(project, request, contents, lookups, source)
    config = chosen.config
    action = _action(project, request, contents, config, source) if is_training else Action.OTHER
    description = Description(
        project=project.name,
        recipe=chosen.recipe,
        changes=chosen.changes,
        branch=branch,
        extended_to=lengths_of(config) if request.extend else contents.description.get("extended_to"),
    )
    return Plan(
        action,
        config,
        description,
        source,
        weights=str(contents.path) if uses_own_weights(request, contents) else config.init.weights,
        checks_data=action is Action.SHOW and _names_data(request, contents, config.data.root),
        notes=chosen.notes,
        warnings=chosen.warnings,
    )


def _action(
    project: Project, request: Request, contents: WorkdirContents, config: ConfigDict, source: Saved | None
) -> Action:
    if contents.clashes:
        is_sweep = Workdir(contents.path).sweep_file.name in contents.clashes
        advice = "Add --mode=sweep to go on with its sweep, or choose" if is_sweep else "Choose"
        raise UserError(
            f"{contents.path} is not a purestep run, but already has {', '.join(contents.clashes)}. "
            f"{advice} another --workdir."
        )
    if not contents.has_trained:
        if request.extend:
            raise UserError("--extend needs the --workdir of a run that has trained.")
        return Action.BRANCH if source else Action.START
    if contents.trained:
        _check_config(project, contents, contents.trained, config, extend=request.extend)
        code = {"build": code_labels.label(project, project.build)}
        check_code(contents.path, contents.trained.header, code)
        if has_finished(contents.summary, config):
            return Action.SHOW
    _check_resumable(contents)
    return Action.RESUME


def _branch(
    project: Project, resume_from: str, contents: WorkdirContents, lookups: Lookups
) -> tuple[Saved | None, Branch | None]:
    """The checkpoint to start from and run.json's record of it. --resume_from must agree with any record."""
    given = absolute(resume_from)
    record = contents.description.get("branch")
    agrees_with_record = record is not None and given in ("", record["given"], record["checkpoint"])
    if contents.has_trained:
        if given and not agrees_with_record and given != absolute(str(contents.path)):
            lookups.checkpoint(resume_from)  # One that does not exist is refused first.
            if "branch" in contents.description:  # Without the key, the run's origin is not known.
                raise UserError(
                    f"{contents.path} already holds a run, which did not branch from {resume_from}.\n"
                    "Leave out --resume_from to go on with it, or choose a new --workdir."
                )
        return None, record
    if record is not None and agrees_with_record:
        return _recorded_source(contents, record, lookups), record
    if given:
        source = lookups.checkpoint(resume_from)
        project.check_owns(source.header["project"], source.path)
        checkpoint = absolute(str(source.path))
        return source, Branch(given=given, checkpoint=checkpoint, sha256=source.header["sha256"])
    if contents.description.get("recipe") == "branch":
        raise UserError(f"{contents.path} is a branch without a checkpoint. Give its --resume_from again.")
    return None, None


def _recorded_source(contents: WorkdirContents, record: Branch, lookups: Lookups) -> Saved:
    """The workdir's copy of its source, or else the original, if it is still the same."""
    for location in (str(Workdir(contents.path).source_file), record["checkpoint"]):
        try:
            source = lookups.checkpoint(location)
        except UserError:
            continue
        if source.header["sha256"] == record["sha256"]:
            return source
    raise UserError(
        f"{contents.path} has no checkpoint of its own, and the one that it branched from, "
        f"{record['checkpoint']}, is gone or has changed. Branch again into a new --workdir."
    )


def lengths_of(config: ConfigDict) -> Lengths:
    """The values that decide when a run of this config is over."""
    return Lengths(epochs=config.train.epochs, steps=config.train.steps, patience=config.train.patience)


def has_finished(summary: Summary, config: ConfigDict) -> bool:
    """Whether a run has finished, and at the config's lengths."""
    is_as_long = all(summary.get(name, 0) == length for name, length in lengths_of(config).items())
    return summary.get("finished", False) and is_as_long


def _check_config(
    project: Project, contents: WorkdirContents, trained: Saved, config: ConfigDict, *, extend: bool
) -> None:
    """Refuses a config that would change the workdir's training. The checkpoint has the true one."""
    saved = saved_config(project, trained.header["config"], str(trained.path))
    ignored = (*HARMLESS_KEYS, *project.harmless_keys, *_LENGTH_KEYS)
    changed = {key: pair for key, pair in differences(saved, config).items() if key not in ignored}

    # An extension counts from when it was asked for, although the checkpoint may be from before.
    old_lengths = contents.description.get("extended_to") or lengths_of(saved)
    new_lengths = lengths_of(config)
    is_longer = _is_longer(old_lengths, new_lengths, max(contents.checkpoints, default=0))
    is_only_longer = is_longer and not changed
    if not (is_longer and extend):
        changed |= differences(ConfigDict({"train": old_lengths}), ConfigDict({"train": new_lengths}))
    if not changed:
        return

    lines = [f"{contents.path} was trained with a different config:"]
    lines += [f"  {key}: {old!r} then, {new!r} now" for key, (old, new) in changed.items()]
    recorded = flatten(contents.config or {})
    edited = [key for key, (old, _) in changed.items() if recorded.get(key, old) != old]
    if edited:
        lines.append(f"Its config.json differs from its checkpoint in {abridge(edited)}. Was it edited?")
    if is_only_longer:
        lines.append("Add --extend to train it for longer.")
    else:
        lines.append(f"Use a new --workdir, with --resume_from={contents.path} to branch from this run.")
    raise UserError("\n".join(lines))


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
    difference = code_labels.mismatch(header.get("code", {}), code)
    if difference:
        raise UserError(
            f"{workdir} was trained by other code: {difference}.\nGo on with the program that began it, "
            f"or use a new --workdir with --resume_from={workdir}."
        )


def _check_resumable(contents: WorkdirContents) -> None:
    """Refuses a run that lacks a whole checkpoint, or the best weights that its checkpoint refers to."""
    if not contents.checkpoints:
        raise UserError(
            f"{contents.path} has weights ({abridge(contents.weights)}) but no checkpoint to resume from.\n"
            f"Train on from them in a new workdir, with --config.init.weights={contents.path}."
        )
    if contents.trained is None or contents.trained.header["kind"] != "checkpoint":
        raise UserError(ALL_DAMAGED.format(Workdir(contents.path).checkpoints))
    lost = [name for name in contents.trained.bests if name not in contents.weights]
    if lost:
        raise UserError(
            f"{contents.path} has lost its {abridge(lost)}, and so could not end with its best weights.\n"
            f"Put that back, or use a new --workdir with --resume_from={contents.path}."
        )


def _names_data(request: Request, contents: WorkdirContents, root: str) -> bool:
    """Whether the request gives a data.root of its own. The run's may since have been deleted."""
    trained_with = contents.trained.header["config"] if contents.trained else {}
    if root != flatten(trained_with).get("data.root"):
        return True
    gives_config = isinstance(request.config, ConfigDict) or bool(request.config)
    return (gives_config or "data.root" in request.overrides) and os.path.exists(root)
