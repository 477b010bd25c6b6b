"""The decision: (request, what the workdir holds) → a plan, or a refusal.

Nothing here writes, logs or changes its arguments. The few other files that a request may name are read
through `Lookups`.
"""

import dataclasses
import enum
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from core.config import apply_override, check_shared, differences, flatten
from core.config.base import HARMLESS_KEYS
from core.config.links import followed_keys, references
from core.errors import UserError, abridge
from core.launch import authorship
from core.launch.bases import Base, Lookups, absolute, base_of, saved_values, uses_own_weights
from core.launch.holdings import Holdings, Saved
from core.launch.project import Project
from core.launch.recipes import saved_config
from core.launch.request import Request
from core.storage import Workdir

LENGTHS = ("epochs", "steps", "patience")
"""The keys under `train` that --extend may raise."""
_PATH_KEYS = ("data.root", "data.cache_dir", "init.weights")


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
        description: For run.json: the "recipe" that the config started from and its "changes", the checkpoint
            of a "branch", and the `LENGTHS` that the run has been "extended_to".
        source: The checkpoint that a branch starts from.
        weights: Where the modes that apply weights find them; empty if there are none.
        checks_data: Whether a finished run must first be shown to have trained on the given data.
        own_keys: The keys that --config has added to the project's, apart from those that others follow.
        notes: What the user should know about how the request was read, as do `warnings`.
    """

    action: Action
    config: ConfigDict
    description: dict[str, Any]
    source: Saved | None = None
    weights: str = ""
    checks_data: bool = False
    own_keys: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def decide(project: Project, request: Request, held: Holdings, lookups: Lookups) -> Plan:
    """Raises a `UserError` rather than plan anything that would lose work or mix two runs."""
    earlier = held.description or {}
    base, source, branch = _start(project, request, held, lookups)
    config = base.config
    own_keys = _own_keys(project, config) if base.is_given else ()
    for key, value in request.overrides.items():
        apply_override(config, key, value)
    check_shared(config)
    for key in _PATH_KEYS:  # A saved config has to work from any folder.
        if config[key] != absolute(config[key]):
            apply_override(config, key, absolute(config[key]))
    inherited = _inherited(project, request, config, held, lookups, source)
    for key, value in inherited.items():
        apply_override(config, key, value)

    notes = [f"From init.weights: {_listed(inherited)}."] if inherited else []
    config, linked = saved_config(project, config.to_dict(), base.recipe), references(config)
    values = flatten(config)
    changes = {
        key: (base.values.get(key), x) for key, x in sorted(values.items()) if base.values.get(key) != x
    }
    extended_to = _lengths(config) if request.extend else earlier.get("extended_to")
    description = {"recipe": base.recipe, "changes": changes, "branch": branch, "extended_to": extended_to}
    action = _action(project, request, held, config, source) if request.mode == "train" else Action.OTHER
    if followers := {key: values[key] for key in changes if key in linked and key not in request.overrides}:
        notes.append(f"Through the config's links: {_listed(followers)}.")
    return Plan(
        action,
        config,
        description,
        source,
        weights=str(held.path) if uses_own_weights(request, held) else config.init.weights,
        checks_data=action is Action.SHOW and _names_data(request, held, config),
        own_keys=own_keys,
        notes=tuple(notes),
        warnings=base.warnings,
    )


def starting_config(project: Project, request: Request, held: Holdings, lookups: Lookups) -> ConfigDict:
    """The config that the overrides will apply to. Of them, only init.weights has a say in it."""
    return _start(project, request, held, lookups)[0].config


def _start(
    project: Project, request: Request, held: Holdings, lookups: Lookups
) -> tuple[Base, Saved | None, dict[str, Any] | None]:
    """The base config, and a branch's source and record."""
    check_project(project, (held.description or {}).get("project", ""), held.path)
    source, branch = _branch(project, request, held, lookups) if request.mode == "train" else (None, None)
    return base_of(project, request, held, lookups, source), source, branch


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def _own_keys(project: Project, config: ConfigDict) -> tuple[str, ...]:
    accounted_for = flatten(project.defaults()).keys() | followed_keys(config)
    return tuple(key for key in flatten(config) if key not in accounted_for)


def check_project(project: Project, owner: str, origin: object) -> None:
    """Refuses what another project saved."""
    if owner and owner != project.name:
        raise UserError(f"{origin} belongs to the project {owner}, not to {project.name}.")


def _branch(
    project: Project, request: Request, held: Holdings, lookups: Lookups
) -> tuple[Saved | None, dict[str, Any] | None]:
    """The checkpoint to start from, if the workdir is a branch that has none yet, and its record."""
    earlier, given = held.description or {}, absolute(request.resume_from)
    record = earlier.get("branch")
    repeated = record is not None and given in ("", record["given"], record["checkpoint"])
    if held.has_trained:
        if given and not repeated and given != absolute(str(held.path)):
            lookups.checkpoint(request.resume_from)
            # A run.json without the key does not say where the run came from.
            if "branch" in earlier:
                raise UserError(
                    f"{held.path} already holds a run, which did not branch from {request.resume_from}.\n"
                    "Leave out --resume_from to go on with it, or choose a new --workdir."
                )
        return None, record
    if record is not None and repeated:
        return _recorded_source(held, record, lookups), record
    if given:
        source = lookups.checkpoint(request.resume_from)
        check_project(project, source.header["project"], source.path)
        place = {"given": given, "checkpoint": absolute(str(source.path))}
        return source, place | {"sha256": source.header["sha256"]}
    if earlier.get("recipe") == "branch":
        raise UserError(f"{held.path} is a branch without a checkpoint. Give its --resume_from again.")
    return None, None


def _recorded_source(held: Holdings, record: Mapping[str, str], lookups: Lookups) -> Saved:
    for location in (str(Workdir(held.path).source_file), record["checkpoint"]):
        try:
            source = lookups.checkpoint(location)
        except UserError:
            continue
        if source.header["sha256"] == record["sha256"]:
            return source
    raise UserError(
        f"{held.path} has no checkpoint of its own, and the one that it branched from, "
        f"{record['checkpoint']}, is gone or has changed. Branch again into a new --workdir."
    )


def _inherited(
    project: Project,
    request: Request,
    config: ConfigDict,
    held: Holdings,
    lookups: Lookups,
    source: Saved | None,
) -> dict[str, Any]:
    """The project's inherited keys, from init.weights or from a run that has taken them already."""
    # A config's own weights may need a download, which help and profiling should not.
    needed = request.overrides.get("init.weights") or not (request.help or request.mode == "profile")
    if not (config.init.weights and project.inherited_keys and needed):
        return {}
    earlier = flatten(saved_values(held) or (source.header["config"] if source else {}))
    if earlier.get("init.weights") != config.init.weights:
        earlier = flatten(lookups.weights(config.init.weights).config)
    wanted = [key for key in project.inherited_keys if key in earlier and key not in request.overrides]
    return {key: earlier[key] for key in wanted if config[key] != earlier[key]}


def _action(
    project: Project, request: Request, held: Holdings, config: ConfigDict, source: Saved | None
) -> Action:
    if held.clashes:
        is_sweep = Workdir(held.path).sweep_file.name in held.clashes
        advice = "Add --mode=sweep to go on with its sweep, or choose" if is_sweep else "Choose"
        raise UserError(
            f"{held.path} is not a purestep run, but already has {', '.join(held.clashes)}. "
            f"{advice} another --workdir."
        )
    if not held.has_trained:
        if request.extend:
            raise UserError("--extend needs the --workdir of a run that has trained.")
        return Action.BRANCH if source else Action.START
    if held.trained:
        _check_config(project, request, held, held.trained, config)
        check_code(held.path, held.trained.header, {"build": authorship.label(project, project.build)})
        ended_with = {name: held.summary.get(name, 0) for name in LENGTHS}
        if held.summary.get("finished") and ended_with == _lengths(config):
            return Action.SHOW
    _check_resumable(held)
    return Action.RESUME


def _check_config(
    project: Project, request: Request, held: Holdings, trained: Saved, config: ConfigDict
) -> None:
    """Refuses a config that would change the workdir's training. The checkpoint has the true one."""
    saved = saved_config(project, trained.header["config"], str(trained.path))
    harmless = (*HARMLESS_KEYS, *project.harmless_keys)
    changed = {key: pair for key, pair in differences(saved, config).items() if key not in harmless}
    # An extension counts from when it was asked for, although the checkpoint may be from before.
    before, now = (held.description or {}).get("extended_to") or _lengths(saved), _lengths(config)
    longer = _is_longer(before, now, max(held.checkpoints, default=0))
    for name in LENGTHS:
        changed.pop(f"train.{name}", None)
        if before[name] != now[name] and not (longer and request.extend):
            changed[f"train.{name}"] = (before[name], now[name])
    if not changed:
        return
    lines = [f"  {key}: {old!r} then, {new!r} now" for key, (old, new) in changed.items()]
    recorded = flatten(held.config or {})
    if edited := [key for key, (old, _) in changed.items() if recorded.get(key, old) != old]:
        lines.append(f"Its config.json differs from its checkpoint in {abridge(edited)}. Was it edited?")
    fix = (
        "Add --extend to train it for longer."
        if longer and all(key.removeprefix("train.") in LENGTHS for key in changed)
        else f"Use a new --workdir, with --resume_from={held.path} to branch from this run."
    )
    raise UserError("\n".join([f"{held.path} was trained with a different config:", *lines, fix]))


def _lengths(config: ConfigDict) -> dict[str, int]:
    return {name: config.train[name] for name in LENGTHS}


def _is_longer(before: Mapping[str, int], now: Mapping[str, int], step: int) -> bool:
    """Whether the `LENGTHS` have changed only so that a run, which has reached `step`, may go on further."""
    if now["patience"] and not 0 < before["patience"] <= now["patience"]:
        return False
    if now["steps"]:  # The epochs then only shape the schedules.
        return now["epochs"] == before["epochs"] and now["steps"] >= (before["steps"] or step + 1)
    return not before["steps"] and now["epochs"] >= before["epochs"]


def check_code(workdir: Path, header: Mapping[str, Any], code: dict[str, str]) -> None:
    """Refuses to go on with a run that another model or loss has trained."""
    if difference := authorship.mismatch(header.get("code", {}), code):
        raise UserError(
            f"{workdir} was trained by other code: {difference}.\nGo on with the program that began it, "
            f"or use a new --workdir with --resume_from={workdir}."
        )


def _check_resumable(held: Holdings) -> None:
    checkpoints = Workdir(held.path).checkpoints
    if not held.checkpoints:
        raise UserError(
            f"{held.path} has weights ({abridge(held.weights)}) but no checkpoint to resume from.\n"
            f"Train on from them in a new workdir, with --config.init.weights={held.path}."
        )
    if held.trained is None or held.trained.header["kind"] != "checkpoint":
        raise UserError(f"Every checkpoint in {checkpoints} is damaged. Start again in a new workdir.")
    if lost := [name for name in held.trained.bests if name not in held.weights]:
        raise UserError(
            f"{held.path} has lost its {abridge(lost)}, so going on would not end with its best weights.\n"
            f"Put that back, or use a new --workdir with --resume_from={held.path}."
        )


def _names_data(request: Request, held: Holdings, config: ConfigDict) -> bool:
    """Whether the request gives a data.root of its own. The run's may since have been deleted."""
    given = isinstance(request.config, ConfigDict) or request.config or "data.root" in request.overrides
    saved = flatten(held.trained.header["config"] if held.trained else {}).get("data.root")
    return config.data.root != saved or bool(given and config.data.root and os.path.exists(config.data.root))
