"""A key's meaning, written once beside its default, from where --help and the manual take it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from core.config.links import Config

_ATTRIBUTE = "_key_meanings"


@dataclasses.dataclass(frozen=True)
class Key:
    """A default value with a line of meaning, for `base_config` and `extended`.

    >>> from core.config import base_config
    >>> config = base_config(model={"width": Key(64, "Units in the hidden layer.")})
    >>> config.model.width, meanings(config)["model.width"]
    (64, 'Units in the hidden layer.')
    """

    default: Any
    meaning: str


def meanings(config: ConfigDict) -> dict[str, str]:
    """The meanings by dotted key. A copy of the config does not have them."""
    return vars(config).get(_ATTRIBUTE, {})


def add_meanings(config: ConfigDict, more: Mapping[str, str]) -> None:
    """Keeps meanings on the config object, apart from its keys."""
    vars(config)[_ATTRIBUTE] = meanings(config) | dict(more)


def separate(section: Mapping[str, Any], prefix: str = "") -> tuple[dict[str, Any], dict[str, str]]:
    """Nested values with each `Key` replaced by its default, and the meanings by dotted key."""
    values: dict[str, Any] = {}
    found: dict[str, str] = {}
    for name, value in section.items():
        if isinstance(value, Key):
            values[name] = value.default
            found[prefix + name] = value.meaning
        elif isinstance(value, dict):
            inner_values, inner = separate(value, f"{prefix}{name}.")
            values[name] = Config(inner_values)
            found |= inner
        else:
            values[name] = value
    return values, found
