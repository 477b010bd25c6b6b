"""Checks of config values, whose errors name the key, the value and what is allowed."""

import math
from collections.abc import Collection

from ml_collections import ConfigDict

from core.errors import UserError, suggest


def require(config: ConfigDict, key: str, condition: bool, expected: str) -> None:
    """Raises "<key> is <value>, but must be <expected>" unless `condition` holds."""
    if not condition:
        raise UserError(f"{key} is {config[key]!r}, but must be {expected}.")


def one_of(config: ConfigDict, key: str, choices: Collection[str]) -> None:
    """The value is among `choices`."""
    if config[key] not in choices:
        hint = suggest(config[key], choices)
        raise UserError(f"{key} is {config[key]!r}, but must be one of {', '.join(choices)}.{hint}")


def between(config: ConfigDict, low: float, high: float, *keys: str) -> None:
    """Each value, or each item of a tuple, is a number with low ≤ x ≤ high."""
    for key in keys:
        values = config[key] if isinstance(config[key], tuple) else (config[key],)
        fits = all(isinstance(x, int | float) and math.isfinite(x) and low <= x <= high for x in values)
        require(config, key, fits, f"at least {low}" if high == math.inf else f"between {low} and {high}")


def at_least(config: ConfigDict, low: float, *keys: str) -> None:
    """Each value, or each item of a tuple, is a number of at least `low`."""
    between(config, low, math.inf, *keys)


def multiple_of(config: ConfigDict, key: str, other: str) -> None:
    """The value is a multiple of that of the key `other`."""
    require(config, key, config[key] % config[other] == 0, f"a multiple of {other}, which is {config[other]}")
