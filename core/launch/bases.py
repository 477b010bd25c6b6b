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
    if request.mode not in APPLYING_MODES or held.description is None:
        return False
    given = absolute(request.overrides.get("init.weights") or "")
    return given in ("", flatten(saved_values(held) or {}).get("init.weights"))


def base_of(
    project: Project,
    request: Request,
    held: Holdings,
    lookups: Lookups,
    source: Saved | None,
) -> Base:
    """The first that there is of: --config, the workdir's config, the branch's, the weights', and demo."""
    saved, recipe = saved_values(held), (held.description or {}).get("recipe", "")
    config_file, own_weights = str(Workdir(held.path).config_file), uses_own_weights(request, held)
    # The training command with another --mode means the run as it is, whichever overrides are repeated.
    names_its_run = own_weights and saved and isinstance(request.config, str) and request.config == recipe
    if isinstance(request.config, ConfigDict) or (request.config and not names_its_run):
        return _given(project, request, held, lookups.config(request.config))
    if saved and (source is None or not request.resume_from or recipe == "branch"):
        config = saved_config(project, saved, config_file)
        if "weights" in held.summary and 0 < config.train.stop_at_step <= held.summary["step"]:
            config.train.stop_at_step = 0  # That stop has been made.
        return Base(config, recipe, recipe_values(project, held))
    if source:
        config = saved_config(project, source.header["config"], str(source.path))
        config.train.stop_at_step = 0
        return Base(config, "branch", flatten(config))
    location = str(held.path) if own_weights else absolute(request.overrides.get("init.weights") or "")
    if location and request.mode not in ("train", "sweep", "inspect"):
        weights = lookups.weights(location)
        if not weights.project:
            raise UserError(f"{weights.origin} carries no config. Add the --config that fits these weights.")
        config = saved_config(project, weights.config, weights.origin)
        return Base(config, request.mode, flatten(config))
    if held.description is not None:
        raise UserError(f"{held.path} has lost its config.json. Give its --config and overrides again.")
    config = lookups.config("demo")
    return Base(config, "demo", flatten(config))


def recipe_values(project: Project, held: Holdings) -> dict[str, Any]:
    """What the run's recipe was when the run began: its config, with the recorded changes taken back."""
    config = saved_config(project, saved_values(held) or {}, str(Workdir(held.path).config_file))
    changes = (held.description or {}).get("changes", {})
    return flatten(config) | flatten({key: old for key, (old, _) in changes.items() if old is not None})


def _given(project: Project, request: Request, held: Holdings, config: ConfigDict) -> Base:
    """A named config keeps the values that it had when the run began, whatever becomes of it later."""
    name = "python" if isinstance(request.config, ConfigDict) else request.config
    then = request.recipe_values
    if request.mode == "train" and held.has_trained and (held.description or {}).get("recipe") == name:
        then = recipe_values(project, held)
    if then is None or name.partition(":")[0] not in project.config_names():
        return Base(config, name, flatten(config), is_given=True)
    now, then = flatten(config), flatten(saved_config(project, then, f"The saved values of {name}"))
    kept = {key: value for key, value in then.items() if now.get(key) != value}
    for _ in range(2):  # Putting one key back may move those that are linked to it.
        current = flatten(config)
        moved = {key: value for key, value in then.items() if current.get(key) != value}
        apply_saved(config, moved, f"The saved values of {name}")
    listed = [
        f"{key}={value} (now {now.get(key)})" for key, value in kept.items() if key not in request.overrides
    ]
    warning = f"The config {name} has changed since this run began. It keeps its saved {abridge(listed, 12)}."
    return Base(config, name, flatten(config), is_given=True, warnings=(warning,) if listed else ())
