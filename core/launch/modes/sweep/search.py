"""The points of a sweep: a grid, random draws from ranges, or each draw with each point of a grid."""

import contextlib
import itertools
import math
import random
import re
from collections.abc import Mapping
from typing import Any

from core.errors import UserError

_EXAMPLE = '--sweep="seed=0,1,2;optim.lr=0.1,0.03"'
_RANGE = re.compile(r"(uniform|loguniform|randint|choice)\s*\((.*)\)")
_DIGITS = 4


def points(text: str, trials: int | None = None, seed: int = 0) -> list[dict[str, str]]:
    """Each point's values as text, for "key=a,b;key=loguniform(low,high)". Equal points count once.

    A draw follows from the seed, the key and the trial's number alone, so more trials extend fewer.
    """
    axes = _axes(text)
    ranges = _ranges(axes)
    if ranges and not trials:
        raise UserError(f"--sweep draws {', '.join(ranges)} at random. Say how often, as in --trials=16.")
    if trials and not ranges:
        raise UserError("--trials needs a range in --sweep, such as optim.lr=loguniform(1e-4,1e-1).")
    combinations: list[tuple[str, ...]] = []
    for trial in range(trials or 1):
        grid = dict(axes)
        for key, (kind, arguments) in ranges.items():
            # Python keeps `random()` the same across its releases, and no other method.
            quantile = random.Random(f"{seed} {key} {trial}").random()
            grid[key] = [_draw(key, kind, arguments, quantile)]
        combinations += itertools.product(*grid.values())
    return [dict(zip(axes, values, strict=True)) for values in dict.fromkeys(combinations)]


def as_text(axes: Mapping[str, Any]) -> str:
    """The text for `points` of each key's values. A text is taken as it is, so it may be a range."""
    parts = []
    for key, given in axes.items():
        values = _split(given) if isinstance(given, str) else [str(value) for value in given]
        parts.append(f"{key}={','.join(values)}")
        if ";" in parts[-1] or _split(",".join(values)) != values:
            raise UserError(f"A sweep's values cannot have a semicolon, or a comma outside brackets: {key}.")
    return ";".join(parts)


def _split(listed: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    items = [""]
    depth = 0
    for character in listed:
        if character in "([":
            depth += 1
        elif character in ")]":
            depth -= 1
        if character == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items]


def _axes(text: str) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for axis in filter(str.strip, text.split(";")):
        key, equals, listed = (part.strip() for part in axis.partition("="))
        key = key.removeprefix("config.")
        if not equals or not listed or key in axes:
            raise UserError(f"--sweep: {axis.strip()!r} should give a new key its values, as in {_EXAMPLE}.")
        axes[key] = _split(listed)
    if not axes:
        raise UserError(f"--mode=sweep needs a grid, such as {_EXAMPLE}.")
    return axes


def _ranges(axes: dict[str, list[str]]) -> dict[str, tuple[str, list[str]]]:
    """For each key that is given a range, the range's kind and its arguments."""
    ranges = {}
    for key, values in axes.items():
        matches = [match for match in map(_RANGE.fullmatch, values) if match]
        if matches and len(values) > 1:
            raise UserError(f"--sweep: {key} takes either one range or a list of values.")
        if matches:
            kind, arguments = matches[0].groups()
            ranges[key] = (kind, _split(arguments))
    return ranges


def _bounds(key: str, kind: str, arguments: list[str]) -> tuple[float, float]:
    with contextlib.suppress(ValueError):
        low, high = map(int if kind == "randint" else float, arguments)
        if math.isfinite(high - low) and low < high and (low > 0 or kind != "loguniform"):
            return low, high
    numbers = {"randint": "whole numbers", "loguniform": "positive numbers"}.get(kind, "numbers")
    raise UserError(f"--sweep: {key}={kind}(low,high) takes two rising {numbers}.")


def _draw(key: str, kind: str, arguments: list[str], quantile: float) -> str:
    """The range's value at a quantile in [0, 1), as text."""
    if kind == "choice":
        return arguments[int(quantile * len(arguments))]
    low, high = _bounds(key, kind, arguments)
    if kind == "randint":
        return str(low + int(quantile * (high - low + 1)))
    value = low * (high / low) ** quantile if kind == "loguniform" else low + quantile * (high - low)
    # Few digits make a readable folder's name. A narrow range, such as 0.999 to 0.9999, needs more.
    narrowness = max(abs(low), abs(high)) / (high - low)
    digits = _DIGITS + max(0, round(math.log10(narrowness)))
    rounded = float(f"{value:.{digits}g}")
    return repr(min(high, max(low, rounded)))
