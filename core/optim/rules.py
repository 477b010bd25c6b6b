"""Rules that pick parameters by name. Patterns are shell globs, such as `layers.0.*`."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from core.errors import UserError, abridge
from core.tree import Params

Rule: TypeAlias = Callable[[Params], list[str]]
"""Picks names from a set of parameters."""

Multipliers: TypeAlias = Callable[[Params], dict[str, float]]
"""Gives factors on the learning rate, by parameter name. A parameter that it leaves out has the factor 1."""

Layers: TypeAlias = Sequence[Sequence[str]]
"""The patterns of each layer of a network, from the input up."""


def everything(params: Params) -> list[str]:
    """All parameters."""
    return list(params)


def kernels(params: Params) -> list[str]:
    """Convolution and linear weights: no biases, norm scales, tokens or position tables."""
    return [name for name, param in params.items() if param.ndim > 1 and name.endswith("weight")]


def matches_any(name: str, patterns: Sequence[str]) -> bool:
    """Whether any of the patterns matches the name."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _top_level_patterns(params: Params) -> list[str]:
    """A pattern for each direct child of the model, to show in an error."""
    patterns = []
    for name in params:
        child, dot, _ = name.partition(".")
        patterns.append(f"{child}.*" if dot else child)
    return list(dict.fromkeys(patterns))


def matching(*patterns: str) -> Rule:
    """The parameters that match any pattern. A pattern that matches none is an error."""

    def rule(params: Params) -> list[str]:
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in params):
                examples = abridge(_top_level_patterns(params), 8)
                raise UserError(f"The pattern {pattern!r} matches no parameter. Names look like {examples}.")
        return [name for name in params if matches_any(name, patterns)]

    return rule


def other_than(*rules: Rule) -> Rule:
    """The parameters that none of these rules picks."""

    def rule(params: Params) -> list[str]:
        taken = {name for other in rules for name in other(params)}
        return [name for name in params if name not in taken]

    return rule


def layer_decay(
    layers: Layers | Callable[[Params], Layers],
    decay: float,
    *,
    strict: bool = True,
    include_head: bool = False,
) -> Multipliers:
    """Layer-wise learning-rate decay (Clark et al., 2020), for `scale_by_name`.

    Layer i of L, counted from 0 at the input, gets the factor decay^(L − i). The head, which is whatever
    no layer matches, gets 1.

    Args:
        layers: Each layer's patterns, from the input up, or a function that finds them from the trainable
            parameters.
        strict: Whether a pattern that matches no trainable parameter is an error. Turn it off where a layer
            may be frozen or absent.
        include_head: Whether the head's factors of 1 are listed too, and so kept in the optimiser's state.
    """

    def multipliers(params: Params) -> dict[str, float]:
        layer_patterns = layers(params) if callable(layers) else layers
        factors = dict.fromkeys(params, 1.0) if include_head else {}
        for depth, patterns in enumerate(layer_patterns):
            if strict:
                names = matching(*patterns)(params)
            else:
                names = [name for name in params if matches_any(name, patterns)]
            factors |= dict.fromkeys(names, decay ** (len(layer_patterns) - depth))
        return factors

    return multipliers
