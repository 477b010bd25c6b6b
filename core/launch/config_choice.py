"""Chooses a command's config: a base, and the request's overrides. Like the plan, it changes nothing."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from core.backbones import is_pretrained
from core.config import apply_override, check_shared, flatten
from core.config.keys import meanings
from core.config.links import followed_keys, references
from core.config.overrides import apply_saved, unknown_key
from core.errors import UserError, abridge
from core.launch.config_files import saved_config
from core.launch.modes import MODES
from core.launch.project import Project
from core.launch.request import Request
from core.paths import user_path
from core.storage import Summary, Weights, Workdir
from core.storage.weights import HUB_PREFIX
from core.storage.workdir_contents import Saved, WorkdirContents
from core.task import Recipe

PATH_KEYS = ("data.root", "data.cache_dir", "init.weights")
_FILE_KEYS = ("data.table", "data.detector")
_READ_BY_THE_CORE = {f"train.{field.name}" for field in dataclasses.fields(Recipe)}


class Lookups(NamedTuple):
    """Readers of what a request names. Each raises a `UserError` if there is no such thing."""

    config: Callable[[str | ConfigDict], ConfigDict]
    checkpoint: Callable[[str], Saved]
    weights: Callable[[str], Weights]


class Base(NamedTuple):
    """The config that overrides apply to, its recipe's name, and the recipe's own values."""

    config: ConfigDict
    recipe: str
    values: Mapping[str, Any]
    warnings: tuple[str, ...] = ()


class ChosenConfig(NamedTuple):
    """A command's config, its recipe's name, (the recipe's value, its own) where they differ, and remarks."""

    config: ConfigDict
    recipe: str
    changes: dict[str, tuple[Any, Any]]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def choose_config(
    project: Project, request: Request, contents: WorkdirContents, lookups: Lookups, source: Saved | None
) -> ChosenConfig:
    """`source` is the checkpoint that a branch starts from."""
    base = _base(project, request, contents, lookups, source)
    # The base is this call's own copy. Its keys are still linked, so those that follow an override move too.
    linked = base.config
    for key, value in request.overrides.items():
        apply_override(linked, key, value)
    check_shared(linked)
    _make_paths_absolute(linked)
    earlier = flatten(saved_values(contents) or (source.header["config"] if source else {}))
    inherited = _inherited(project, request, linked, earlier, lookups)
    for key, value in inherited.items():
        apply_override(linked, key, value)

    config = saved_config(project, linked.to_dict(), base.recipe)
    values = sorted(flatten(config).items())
    changes = {key: (base.values.get(key), value) for key, value in values if base.values.get(key) != value}
    linked_keys = references(linked).keys() - request.overrides.keys()
    followers = {key: new for key, (_, new) in changes.items() if key in linked_keys}
    notes = []
    for heading, moved in (("From init.weights", inherited), ("Through the config's links", followers)):
        if moved:
            notes.append(f"{heading}: {', '.join(f'{key}={value}' for key, value in moved.items())}.")
    return ChosenConfig(config, base.recipe, changes, tuple(notes), base.warnings)


def _make_paths_absolute(config: ConfigDict) -> None:
    """A saved config has to work from any folder. A file that lies in the data's stays relative to that."""
    values = flatten(config)
    files = [key for key in _FILE_KEYS if os.path.isfile(values.get(key, ""))]
    outside_data = [key for key in files if not os.path.isfile(user_path(config.data.root) / values[key])]
    for key in (*PATH_KEYS, *outside_data):
        if values[key] != absolute(values[key]):
            apply_override(config, key, absolute(values[key]))


def _check_known_keys(project: Project, config: ConfigDict) -> None:
    """Refuses a key that the project lacks, unless it is declared with a `Key` or others are linked to it."""
    known = flatten(project.defaults())
    allowed = known.keys() | meanings(config).keys() | followed_keys(config) | _READ_BY_THE_CORE
    for key in flatten(config):
        if key not in allowed:
            raise UserError(
                f"{unknown_key(key, known)}\nDeclare a key of your own with a meaning, as in "
                'extended(config, loss={"l1": Key(0.0, "The L1 weight.")}).'
            )


def _inherited(
    project: Project, request: Request, config: ConfigDict, earlier: dict[str, Any], lookups: Lookups
) -> dict[str, Any]:
    """The project's inherited keys, from init.weights or from the `earlier` config of a run that has them."""
    if not (config.init.weights and project.inherited_keys):
        return {}
    # A config's own weights may need a download, which help and profiling should not.
    if (request.help or request.mode == "profile") and not request.overrides.get("init.weights"):
        return {}
    if earlier.get("init.weights") != config.init.weights:
        weights = lookups.weights(config.init.weights)
        earlier = flatten(weights.config)
        if weights.header:  # A run's own network may be named anew, where it has moved.
            earlier.pop(project.backbone_key, None)
    keys = [project.backbone_key] if is_pretrained(earlier.get(project.backbone_key, "")) else []
    wanted = [key for key in (*keys, *project.inherited_keys) if key not in request.overrides]
    return {key: earlier[key] for key in wanted if key in earlier and config[key] != earlier[key]}


def absolute(location: str) -> str:
    """A path that means the same from any folder. A hub's name stays as it is."""
    if not location or location.startswith(HUB_PREFIX):
        return location
    return os.path.normpath(user_path(location).absolute())


def saved_values(contents: WorkdirContents) -> Mapping[str, Any]:
    """The workdir's config, if any: config.json or, if that has been lost, the copy in its checkpoint."""
    return contents.config or (contents.trained.header["config"] if contents.trained else {})


def uses_own_weights(request: Request, contents: WorkdirContents) -> bool:
    """A run's weights win over init.weights, unless the command names others than the run started from."""
    if not MODES[request.mode].applies_weights or not contents.is_run:
        return False
    started_from = flatten(saved_values(contents)).get("init.weights")
    return _given_weights(request) in ("", started_from)


def _given_weights(request: Request) -> str:
    return absolute(request.overrides.get("init.weights") or "")


def _base(
    project: Project, request: Request, contents: WorkdirContents, lookups: Lookups, source: Saved | None
) -> Base:
    """The first that there is of: --config, the workdir's config, the branch's, the weights', and demo."""
    if _gives_another_config(request, contents):
        base = _from_request(project, request, contents, lookups.config(request.config))
        if not contents.has_trained:
            _check_known_keys(project, base.config)
        return base

    # A workdir that has not trained yet may be started again as a branch.
    becomes_branch = source and request.resume_from and contents.description.get("recipe") != "branch"
    if saved_values(contents) and not becomes_branch:
        config = workdir_config(project, contents)
        if has_stopped(contents.summary, config):
            config.train.stop_at_step = 0
        return Base(config, contents.description.get("recipe", ""), recipe_values(project, contents))

    if source:
        config = saved_config(project, source.header["config"], str(source.path))
        config.train.stop_at_step = 0
        return Base(config, "branch", flatten(config))

    location = str(contents.path) if uses_own_weights(request, contents) else _given_weights(request)
    if location and request.mode not in ("train", "sweep", "inspect"):
        weights = lookups.weights(location)
        if not weights.project:
            raise UserError(f"{weights.origin} carries no config. Add the --config that fits these weights.")
        config = saved_config(project, weights.config, weights.origin)
        return Base(config, request.mode, flatten(config))

    if contents.is_run:
        raise UserError(f"{contents.path} has lost its config.json. Give its --config and overrides again.")
    config = lookups.config("demo")
    return Base(config, "demo", flatten(config))


def _gives_another_config(request: Request, contents: WorkdirContents) -> bool:
    """The training command with another --mode means the run as it is, whichever overrides are repeated."""
    if isinstance(request.config, ConfigDict):
        return True
    if request.config == contents.description.get("recipe") and saved_values(contents):
        return bool(request.config) and not uses_own_weights(request, contents)
    return bool(request.config)


def workdir_config(project: Project, contents: WorkdirContents) -> ConfigDict:
    """The `saved_values`, as a config."""
    return saved_config(project, saved_values(contents), str(Workdir(contents.path).config_file))


def has_stopped(summary: Summary, config: ConfigDict) -> bool:
    """Whether a run has made the stop that the config asks for."""
    return "weights" in summary and 0 < config.train.stop_at_step <= summary["step"]


def recipe_values(project: Project, contents: WorkdirContents) -> dict[str, Any]:
    """What the run's recipe was when the run began: its config, with the recorded changes taken back."""
    changes = contents.description.get("changes", {})
    originals = {key: old for key, (old, _) in changes.items() if old is not None}
    return flatten(workdir_config(project, contents)) | flatten(originals)


def _from_request(project: Project, request: Request, contents: WorkdirContents, config: ConfigDict) -> Base:
    """A named config keeps the values that it had when the run began, whatever becomes of it later."""
    name = "python" if isinstance(request.config, ConfigDict) else request.config
    first_values = request.recipe_values
    if request.mode == "train" and contents.has_trained and contents.description.get("recipe") == name:
        first_values = recipe_values(project, contents)
    is_packaged = name.partition(":")[0] in project.config_names()
    if first_values is None or not is_packaged:
        return Base(config, name, flatten(config))

    origin = f"The saved values of {name}"
    then = flatten(saved_config(project, first_values, origin))
    now = flatten(config)
    for _ in range(2):  # Putting one key back may move those that are linked to it.
        current = flatten(config)
        apply_saved(config, {key: value for key, value in then.items() if current.get(key) != value}, origin)

    kept = [key for key in then if now.get(key) != then[key] and key not in request.overrides]
    listed = abridge([f"{key}={then[key]} (now {now.get(key)})" for key in kept], 12)
    warning = f"The config {name} has changed since this run began. It keeps its saved {listed}."
    return Base(config, name, flatten(config), warnings=(warning,) if kept else ())
