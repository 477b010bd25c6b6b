"""Locked, typed configs: the shared keys, overriding them, and checking their values."""

from core.config.base import HARMLESS_KEYS, base_config, check_shared, data_root, extended
from core.config.checks import at_least, between, one_of, require
from core.config.overrides import apply_override, apply_saved, differences, flatten

__all__ = [
    "HARMLESS_KEYS",
    "apply_override",
    "apply_saved",
    "at_least",
    "base_config",
    "between",
    "check_shared",
    "data_root",
    "differences",
    "extended",
    "flatten",
    "one_of",
    "require",
]
