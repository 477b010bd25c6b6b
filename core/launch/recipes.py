"""Reads a config from its name, from a user's file, or from what a run saved."""

import importlib
import runpy
import traceback
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from core.config.overrides import apply_saved, flatten, unknown_key
from core.errors import UserError, suggest
from core.launch import authorship
from core.launch.project import Project
from core.paths import user_path
from core.storage.atomic import read_json


def load_config(project: Project, name: str | ConfigDict) -> ConfigDict:
    """A new config: a packaged one, a .py file's `get_config()`, a .json file of changes, or a copy."""
    if isinstance(name, ConfigDict):
        return _own_config(project, name, "The config")
    names = project.config_names()
    if name in names:
        config = importlib.import_module(f"{project.configs.__name__}.{name}").get_config()
        return saved_config(project, config.to_dict(), name)  # An extended project has more keys.
    path = user_path(name)
    if not path.is_file():
        raise UserError(
            f"--config={name} is neither a file nor a config's name.{suggest(path.stem, names)}\n"
            f"The configs are {', '.join(names)}."
        )
    config = project.defaults()
    if path.suffix == ".json":
        apply_saved(config, read_json(path), name, new_keys=False)
        return config
    try:
        own = runpy.run_path(str(path)).get("get_config", lambda: None)()
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        place = f"{name}, line {lines[-1]}" if lines else name
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error
    if not isinstance(own, ConfigDict):
        raise UserError(f"{name} must define get_config(), returning an ml_collections.ConfigDict.")
    return _own_config(project, own, name)


def _own_config(project: Project, own: ConfigDict, origin: str) -> ConfigDict:
    """A user's config over the defaults. It may have new keys, but not for the project's own model."""
    config, known = saved_config(project, own.to_dict(), origin), flatten(project.defaults())
    if not authorship.label(project, project.build):
        for key in flatten(config).keys() - known.keys():
            if key.startswith("model."):
                raise UserError(f"{origin}: {unknown_key(key, known)}")
    return config


def saved_config(project: Project, saved: Mapping[str, Any], origin: str) -> ConfigDict:
    """A config that a run saved, with today's defaults for keys that were added since."""
    config = project.defaults()
    apply_saved(config, saved, origin)
    return config.lock()
