"""The decision: (request, what the workdir holds) → a plan, or a refusal.

Nothing here writes, logs or changes its arguments. The few other files that a request may name are read
through `Lookups`.
"""

import dataclasses
import enum
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from core.backbones import is_pretrained
from core.config import apply_override, check_shared, flatten
from core.config.links import followed_keys, references
from core.errors import UserError
from core.launch import authorship, continuing
from core.launch.bases import Base, Lookups, absolute, base_of, saved_values, uses_own_weights
from core.launch.branches import Origin, origin_of
from core.launch.holdings import Holdings, Saved
from core.launch.project import Project
from core.launch.recipes import saved_config
from core.launch.request import Request
from core.storage import Workdir
from core.storage.records import Description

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
        description: What run.json will say, apart from its version and the user's own flags.
        source: The checkpoint that a branch starts from.
        weights: Where the modes that apply weights find them; empty if there are none.
        checks_data: Whether a finished run must first be shown to have trained on the given data.
        own_keys: The keys that --config has added to the project's, apart from those that others follow.
        notes: What the user should know about how the request was read, as do `warnings`.
    """

    action: Action
    config: ConfigDict
    description: Description
    source: Saved | None = None
    weights: str = ""
    checks_data: bool = False
    own_keys: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def decide(project: Project, request: Request, held: Holdings, lookups: Lookups) -> Plan:
    """Raises a `UserError` rather than plan anything that would lose work or mix two runs."""
    base, origin = _start(project, request, held, lookups)
    own_keys = _own_keys(project, base.config) if base.is_given else ()

    # The base is this call's own copy. Its keys are still linked, so those that follow an override move too.
    linked = base.config
    _apply_overrides(linked, request.overrides)
    inherited = _inherited(project, request, linked, held, lookups, origin.source)
    for key, value in inherited.items():
        apply_override(linked, key, value)
    config = saved_config(project, linked.to_dict(), base.recipe)

    changes = _changes(base.values, flatten(config))
    linked_keys = references(linked).keys() - request.overrides.keys()
    followers = {key: new for key, (_, new) in changes.items() if key in linked_keys}
    notes = []
    if inherited:
        notes.append(f"From init.weights: {_listed(inherited)}.")
    if followers:
        notes.append(f"Through the config's links: {_listed(followers)}.")

    extended_to = continuing.lengths_of(config) if request.extend else held.description.get("extended_to")
    description = Description(
        project=project.name,
        recipe=base.recipe,
        changes=changes,
        branch=origin.record,
        extended_to=extended_to,
    )
    action = _action(project, request, held, config, origin.source)
    return Plan(
        action,
        config,
        description,
        origin.source,
        weights=str(held.path) if uses_own_weights(request, held) else config.init.weights,
        checks_data=action is Action.SHOW and _names_data(request, held, config.data.root),
        own_keys=own_keys,
        notes=tuple(notes),
        warnings=base.warnings,
    )


def starting_config(project: Project, request: Request, held: Holdings, lookups: Lookups) -> ConfigDict:
    """The config that the overrides will apply to. Of them, only init.weights has a say in it."""
    base, _ = _start(project, request, held, lookups)
    return base.config


def _start(project: Project, request: Request, held: Holdings, lookups: Lookups) -> tuple[Base, Origin]:
    continuing.check_project(project, held.description.get("project", ""), held.path)
    origin = origin_of(project, request.resume_from, held, lookups) if request.mode == "train" else Origin()
    return base_of(project, request, held, lookups, origin.source), origin


def _own_keys(project: Project, config: ConfigDict) -> tuple[str, ...]:
    accounted_for = flatten(project.defaults()).keys() | followed_keys(config)
    return tuple(key for key in flatten(config) if key not in accounted_for)


def _apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        apply_override(config, key, value)
    check_shared(config)
    for key in _PATH_KEYS:  # A saved config has to work from any folder.
        if config[key] != absolute(config[key]):
            apply_override(config, key, absolute(config[key]))


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {key: (old.get(key), new[key]) for key in sorted(new) if old.get(key) != new[key]}


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def _inherited(
    project: Project,
    request: Request,
    config: ConfigDict,
    held: Holdings,
    lookups: Lookups,
    source: Saved | None,
) -> dict[str, Any]:
    """The project's inherited keys, from init.weights or from a run that has taken them already."""
    if not (config.init.weights and project.inherited_keys):
        return {}
    # A config's own weights may need a download, which help and profiling should not.
    if (request.help or request.mode == "profile") and not request.overrides.get("init.weights"):
        return {}
    earlier = flatten(saved_values(held) or (source.header["config"] if source else {}))
    if earlier.get("init.weights") != config.init.weights:
        weights = lookups.weights(config.init.weights)
        earlier = flatten(weights.config)
        if weights.header:  # A run's own network may be named anew, where it has moved.
            earlier.pop(project.backbone_key, None)
    keys = [project.backbone_key] if is_pretrained(earlier.get(project.backbone_key, "")) else []
    wanted = [
        key for key in (*keys, *project.inherited_keys) if key in earlier and key not in request.overrides
    ]
    return {key: earlier[key] for key in wanted if config[key] != earlier[key]}


def _action(
    project: Project, request: Request, held: Holdings, config: ConfigDict, source: Saved | None
) -> Action:
    if request.mode != "train":
        return Action.OTHER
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
        continuing.check_config(project, held, held.trained, config, extend=request.extend)
        builder = {"build": authorship.label(project, project.build)}
        continuing.check_code(held.path, held.trained.header, builder)
        if continuing.has_finished(held.summary, config):
            return Action.SHOW
    continuing.check_resumable(held)
    return Action.RESUME


def _names_data(request: Request, held: Holdings, root: str) -> bool:
    """Whether the request gives a data.root of its own. The run's may since have been deleted."""
    trained_with = held.trained.header["config"] if held.trained else {}
    if root != flatten(trained_with).get("data.root"):
        return True
    gives_config = isinstance(request.config, ConfigDict) or bool(request.config)
    return (gives_config or "data.root" in request.overrides) and os.path.exists(root)
