"""Chooses the config that a request's overrides apply to. Like the plan, it changes nothing."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from core.config import flatten
from core.config.overrides import apply_saved
from core.errors import UserError, abridge
from core.launch.holdings import Holdings, Saved
from core.launch.project import Project
from core.launch.recipes import saved_config
from core.launch.request import APPLYING_MODES, Request
from core.paths import user_path
from core.storage import Weights, Workdir
from core.storage.weights import HUB_PREFIX


class Lookups(NamedTuple):
    """Readers of what a request names. Each raises a `UserError` if there is no such thing."""

    config: Callable[[str | ConfigDict], ConfigDict]
    checkpoint: Callable[[str], Saved]
    weights: Callable[[str], Weights]


class Base(NamedTuple):
    """The config that overrides apply to, its recipe's name, and the recipe's own values.

    Attributes:
        is_given: Whether --config gave it, and not something that was saved.
    """

    config: ConfigDict
    recipe: str
    values: Mapping[str, Any]
    is_given: bool = False
    warnings: tuple[str, ...] = ()


def absolute(location: str) -> str:
    """A path that means the same from any folder. A hub's name stays as it is."""
    if not location or location.startswith(HUB_PREFIX):
        return location
    return os.path.normpath(user_path(location).absolute())


def saved_values(held: Holdings) -> Mapping[str, Any] | None:
    """The workdir's config: config.json or, if that has been lost, the copy in its checkpoint."""
    return held.config or (held.trained.header["config"] if held.trained else None)


def uses_own_weights(request: Request, held: Holdings) -> bool:
    """A run's weights win over init.weights, unless the command names others than the run started from."""
    if request.mode not in APPLYING_MODES or not held.is_run:
        return False
    started_from = flatten(saved_values(held) or {}).get("init.weights")
    return _given_weights(request) in ("", started_from)


def _given_weights(request: Request) -> str:
    return absolute(request.overrides.get("init.weights") or "")


def base_of(
    project: Project, request: Request, held: Holdings, lookups: Lookups, source: Saved | None
) -> Base:
    """The first that there is of: --config, the workdir's config, the branch's, the weights', and demo."""
    if _gives_another_config(request, held):
        return _from_request(project, request, held, lookups.config(request.config))

    # A workdir that has not trained yet may be started again as a branch.
    becomes_branch = source is not None and request.resume_from and held.description.get("recipe") != "branch"
    if saved_values(held) and not becomes_branch:
        return _from_workdir(project, held)

    if source:
        config = saved_config(project, source.header["config"], str(source.path))
        config.train.stop_at_step = 0
        return Base(config, "branch", flatten(config))

    location = str(held.path) if uses_own_weights(request, held) else _given_weights(request)
    if location and request.mode not in ("train", "sweep", "inspect"):
        weights = lookups.weights(location)
        if not weights.project:
            raise UserError(f"{weights.origin} carries no config. Add the --config that fits these weights.")
        config = saved_config(project, weights.config, weights.origin)
        return Base(config, request.mode, flatten(config))

    if held.is_run:
        raise UserError(f"{held.path} has lost its config.json. Give its --config and overrides again.")
    config = lookups.config("demo")
    return Base(config, "demo", flatten(config))


def _gives_another_config(request: Request, held: Holdings) -> bool:
    """The training command with another --mode means the run as it is, whichever overrides are repeated."""
    if isinstance(request.config, ConfigDict):
        return True
    if request.config == held.description.get("recipe") and saved_values(held):
        return bool(request.config) and not uses_own_weights(request, held)
    return bool(request.config)


def _workdir_config(project: Project, held: Holdings) -> ConfigDict:
    return saved_config(project, saved_values(held) or {}, str(Workdir(held.path).config_file))


def _from_workdir(project: Project, held: Holdings) -> Base:
    config = _workdir_config(project, held)
    if "weights" in held.summary and 0 < config.train.stop_at_step <= held.summary["step"]:
        config.train.stop_at_step = 0  # That stop has been made.
    return Base(config, held.description.get("recipe", ""), recipe_values(project, held))


def recipe_values(project: Project, held: Holdings) -> dict[str, Any]:
    """What the run's recipe was when the run began: its config, with the recorded changes taken back."""
    changes = held.description.get("changes", {})
    originals = {key: old for key, (old, _) in changes.items() if old is not None}
    return flatten(_workdir_config(project, held)) | flatten(originals)


def _from_request(project: Project, request: Request, held: Holdings, config: ConfigDict) -> Base:
    """A named config keeps the values that it had when the run began, whatever becomes of it later."""
    name = "python" if isinstance(request.config, ConfigDict) else request.config
    first_values = request.recipe_values
    if request.mode == "train" and held.has_trained and held.description.get("recipe") == name:
        first_values = recipe_values(project, held)
    is_packaged = name.partition(":")[0] in project.config_names()
    if first_values is None or not is_packaged:
        return Base(config, name, flatten(config), is_given=True)

    origin = f"The saved values of {name}"
    then = flatten(saved_config(project, first_values, origin))
    now = flatten(config)
    for _ in range(2):  # Putting one key back may move those that are linked to it.
        current = flatten(config)
        apply_saved(config, {key: value for key, value in then.items() if current.get(key) != value}, origin)

    kept = [key for key in then if now.get(key) != then[key] and key not in request.overrides]
    listed = abridge([f"{key}={then[key]} (now {now.get(key)})" for key in kept], 12)
    warning = f"The config {name} has changed since this run began. It keeps its saved {listed}."
    return Base(config, name, flatten(config), is_given=True, warnings=(warning,) if kept else ())
