"""The points of a sweep: a grid, random draws from ranges, or each draw with each point of a grid."""

import itertools
import math
import random
import re

from core.errors import UserError

_EXAMPLE = '--sweep="seed=0,1,2;optim.lr=0.1,0.03"'
_RANGE = re.compile(r"(uniform|loguniform|randint|choice)\s*\((.*)\)")
_DIGITS = 4


def points(text: str, trials: int | None = None, seed: int = 0) -> list[dict[str, str]]:
    """Each point's values as text, for "key=a,b;key=loguniform(low,high)". Equal points count once.

    A draw follows from the seed, the key and the trial's number alone, so more trials extend fewer.
    """
    axes = _axes(text)
    ranges = {key: found for key, values in axes.items() if (found := _range(key, values))}
    if ranges and not trials:
        raise UserError(f"--sweep draws {', '.join(ranges)} at random. Say how often, as in --trials=16.")
    if trials and not ranges:
        raise UserError("--trials needs a range in --sweep, such as optim.lr=loguniform(1e-4,1e-1).")
    found_points: dict[tuple[str, ...], None] = {}
    for trial in range(trials or 1):
        # Python keeps `random()` the same across its releases, and no other method.
        shares = {key: random.Random(f"{seed} {key} {trial}").random() for key in ranges}
        drawn = {key: [_draw(key, *ranges[key], shares[key])] for key in ranges}
        found_points |= dict.fromkeys(itertools.product(*(axes | drawn).values()))
    return [dict(zip(axes, values, strict=True)) for values in found_points]


def _split(listed: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    items, depth = [""], 0
    for character in listed:
        depth += (character in "([") - (character in ")]")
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


def _range(key: str, values: list[str]) -> tuple[str, list[str]] | None:
    """The kind of range that the values are, and its arguments."""
    matches = [match for match in map(_RANGE.fullmatch, values) if match]
    if matches and len(values) > 1:
        raise UserError(f"--sweep: {key} takes either one range or a list of values.")
    return (matches[0][1], _split(matches[0][2])) if matches else None


def _draw(key: str, kind: str, arguments: list[str], share: float) -> str:
    """The value that lies `share` of the way through the range."""
    if kind == "choice":
        return arguments[int(share * len(arguments))]
    try:
        low, high = map(int if kind == "randint" else float, arguments)
        if not (math.isfinite(high - low) and low < high and (low > 0 or kind != "loguniform")):
            raise ValueError
    except ValueError:
        numbers = {"randint": "whole numbers", "loguniform": "positive numbers"}.get(kind, "numbers")
        raise UserError(f"--sweep: {key}={kind}(low,high) takes two rising {numbers}.") from None
    if kind == "randint":
        return str(low + int(share * (high - low + 1)))
    value = low * (high / low) ** share if kind == "loguniform" else low + share * (high - low)
    # Few digits make a readable folder's name. A narrow range, such as 0.999 to 0.9999, needs more.
    digits = _DIGITS + max(0, round(math.log10(max(abs(low), abs(high)) / (high - low))))
    return repr(min(high, max(low, float(f"{value:.{digits}g}"))))
