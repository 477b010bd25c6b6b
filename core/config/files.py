"""Reads a file of changes to a config: JSON or YAML."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from core.config.overrides import flatten, from_text
from core.errors import UserError
from core.files import read_json

SUFFIXES = (".json", ".yaml", ".yml")
_KEPT_TAGS = ("tag:yaml.org,2002:merge", "tag:yaml.org,2002:null")


class _TextLoader(yaml.SafeLoader):
    """Leaves values as text, for each key's own type to read. YAML takes 1e-3 for text, and off for False."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_changes(path: Path) -> dict[str, Any]:
    """The file's values by dotted key. Those of a YAML file are text until `typed`."""
    if path.suffix.lower() == ".json":
        return flatten(read_json(path))
    try:
        changes = yaml.load(path.read_bytes(), _TextLoader) or {}
        if not isinstance(changes, dict):
            raise UserError(f"{path} should hold sections of keys, such as `optim: {{lr: 0.03}}`.")
        return flatten(changes)
    except (yaml.YAMLError, RecursionError, TypeError) as error:
        raise UserError(f"Cannot read {path} as YAML: {error}") from error


def typed(changes: Mapping[str, Any], known: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """What `read_changes` gave, with a YAML file's text read as the types of the `known` values."""
    if path.suffix.lower() == ".json":
        return dict(changes)
    values = {}
    for key, text in changes.items():
        try:
            values[key] = from_text(text, known.get(key))
        except ValueError as error:
            raise UserError(f"{path}: {key}: {error}.") from error
    return values
