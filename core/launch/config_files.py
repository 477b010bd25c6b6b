"""Reads a config from its name, from a user's file, or from what a run saved."""

import runpy
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml
from ml_collections import ConfigDict

from core import migrations
from core.config import flatten, links
from core.config.keys import add_meanings, meanings
from core.config.overrides import apply_saved, examples, from_text
from core.errors import UserError, suggest
from core.files import read_json
from core.launch.project import Project
from core.paths import user_path

_BASE = "base"
"""The entry of a JSON or YAML file that names the config that it changes."""
_KEPT_TAGS = ("tag:yaml.org,2002:merge", "tag:yaml.org,2002:null")


def load_config(project: Project, name: str | ConfigDict) -> ConfigDict:
    """A new config with every key, and with the links that its author made between them.

    Args:
        name: A packaged config or a .py file, either with an optional ":argument" for its `get_config`; a
            JSON or YAML file of changes; or a config to copy.
    """
    if isinstance(name, ConfigDict):
        return _completed(project, name, "The config")
    names = project.config_names()
    source, arguments = _split(name, names)
    if source in names:
        own = _call_get_config(lambda: project.config_module(source), arguments, name, f"/{source}.py")
        return _completed(project, own, name)
    path = user_path(source)
    if not path.is_file():
        raise UserError(
            f"--config={name} is neither a file nor a config's name.{suggest(path.stem, names)}\n"
            f"The configs are {', '.join(names)}."
        )
    if path.suffix.lower() not in (".json", ".yaml", ".yml"):
        own = _call_get_config(lambda: runpy.run_path(str(path)), arguments, name, str(path))
        return _completed(project, own, name)
    if arguments:
        raise UserError(f"--config={name}: only a .py file takes an argument.")
    return _changed(project, path)


def _split(name: str, names: Sequence[str]) -> tuple[str, list[str]]:
    """Splits "my.py:resnet20" into the file and [its argument]. Either may have colons of its own."""
    parts = name.split(":")
    for count in range(1, len(parts)):
        source = ":".join(parts[:count])
        if (source in names or user_path(source).is_file()) and not user_path(name).is_file():
            return source, [":".join(parts[count:])]
    return name, []


def _call_get_config(
    load: Callable[[], Mapping[str, Any]], arguments: Sequence[str], name: str, file: str
) -> ConfigDict:
    """Loads a module's names and calls its `get_config`. An error is reported at its line in `file`."""
    try:
        get_config = load().get("get_config")
        own = get_config(*arguments) if get_config else None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename.endswith(file)]
        place = f"{name}, line {lines[-1]}" if lines else name
        lacks_argument = isinstance(error, TypeError) and not lines and not arguments
        hint = f"\nGive it as --config={name}:ARGUMENT." if lacks_argument else ""
        raise UserError(f"{place}: {type(error).__name__}: {error}{hint}") from error
    if not isinstance(own, ConfigDict):
        raise UserError(f"{name} must define get_config(), returning an ml_collections.ConfigDict.")
    return own


class _TextLoader(yaml.SafeLoader):
    """Leaves values as text, for each key's own type to read. YAML takes 1e-3 for text, and off for False."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _yaml_texts(path: Path) -> dict[str, Any]:
    """The file's values by dotted key."""
    try:
        changes = yaml.load(path.read_bytes(), _TextLoader) or {}
        if not isinstance(changes, dict):
            raise UserError(f"{path} should hold sections of keys, such as `optim: {{lr: 0.03}}`.")
        return flatten(changes)
    except (yaml.YAMLError, RecursionError, TypeError) as error:
        raise UserError(f"Cannot read {path} as YAML: {error}") from error


def _changed(project: Project, path: Path) -> ConfigDict:
    """The defaults, or the named config that the file has as its base, with the file's changes."""
    config = project.defaults()
    is_json = path.suffix.lower() == ".json"
    changes = flatten(read_json(path)) if is_json else _yaml_texts(path)
    if _BASE in changes and _BASE not in config:
        base = str(changes.pop(_BASE))
        names = project.config_names()
        if base.partition(":")[0] not in names:
            raise UserError(f"{path}: {_BASE} must be one of {', '.join(names)}.{suggest(base, names)}")
        config = load_config(project, base)
    if not is_json:
        known = examples(config)
        for key, text in changes.items():
            try:
                changes[key] = from_text(text, known.get(key))
            except ValueError as error:
                raise UserError(f"{path}: {key}: {error}.") from error
    apply_saved(config, changes, str(path), new_keys=False)
    return config


def _completed(project: Project, own: ConfigDict, origin: str) -> ConfigDict:
    """A copy of a config, with the defaults of the keys that it lacks."""
    config = saved_config(project, own.to_dict(), origin)
    links.copy_links(own, config)
    add_meanings(config, meanings(own))
    return config


def saved_config(project: Project, saved: Mapping[str, Any], origin: str) -> ConfigDict:
    """A config that a run saved, with today's defaults for keys that were added since."""
    defaults = project.defaults()
    config = defaults.copy_and_resolve_references()
    links.copy_links(defaults, config, only_unset=True)
    add_meanings(config, meanings(defaults))
    apply_saved(config, migrations.upgraded_config(flatten(saved)), origin)
    return config.lock()
