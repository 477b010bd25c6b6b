"""Rules that pick parameters by name. Patterns are shell globs, such as `layers.0.*`."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from core.errors import UserError, abridge
from core.tree import Params

Rule: TypeAlias = Callable[[Params], list[str]]
"""Picks names from a set of parameters."""


def everything(params: Params) -> list[str]:
    """All parameters."""
    return list(params)


def kernels(params: Params) -> list[str]:
    """Convolution and linear weights: no biases, norm scales, tokens or position tables."""
    return [name for name, param in params.items() if param.ndim > 1 and name.endswith("weight")]


def matching(*patterns: str) -> Rule:
    """The parameters that match any pattern. A pattern that matches none is an error."""

    def rule(params: Params) -> list[str]:
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in params):
                tops = dict.fromkeys(name.split(".")[0] + ".*" * ("." in name) for name in params)
                raise UserError(
                    f"The pattern {pattern!r} matches no parameter. Names look like {abridge(list(tops), 8)}."
                )
        return [name for name in params if any(fnmatchcase(name, pattern) for pattern in patterns)]

    return rule


def other_than(*rules: Rule) -> Rule:
    """The parameters that none of these rules picks."""

    def rule(params: Params) -> list[str]:
        taken = {name for other in rules for name in other(params)}
        return [name for name in params if name not in taken]

    return rule


def layer_decay(layers: Sequence[Sequence[str]], decay: float) -> Callable[[Params], dict[str, float]]:
    """Rate multipliers that shrink towards the input (Clark et al., 2020).

    Args:
        layers: The patterns of each of L layers, from the input up. Layer i gets decay^(L − i), and
            parameters above them all (the head) get 1.
    """

    def multipliers(params: Params) -> dict[str, float]:
        return {
            name: decay ** (len(layers) - depth)
            for depth, patterns in enumerate(layers)
            for name in matching(*patterns)(params)
        }

    return multipliers
