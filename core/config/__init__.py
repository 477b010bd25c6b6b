"""Locked, typed configs: the shared keys, overriding them, and checking their values."""

from core.config.base import base_config, check_shared, extended
from core.config.checks import at_least, between, multiple_of, one_of, require
from core.config.keys import Key
from core.config.optimization import Optimization, check_optim, optim_section
from core.config.overrides import apply_override, differences, flatten

__all__ = ["Key", "Optimization", "apply_override", "base_config", "extended", "optim_section"]
