"""Changes to a config from the command line and from saved files."""

import contextlib
import math
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from core.config.links import references
from core.errors import UserError, suggest

_BOOLEANS = dict.fromkeys(("true", "t", "1", "yes", "on"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "0", "no", "off"), False)
_PLAIN = (bool, int, float, str, tuple)
_KINDS = {bool: "true or false", int: "a whole number", float: "a finite number"}


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves by dotted key, with JSON's lists turned back into tuples."""
    leaves: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            leaves |= flatten(value, f"{prefix}{key}.")
        else:
            leaves[prefix + key] = _tuples(value)
    return leaves


def examples(config: ConfigDict) -> dict[str, Any]:
    """`flatten`, with a value of its type for each placeholder that is unset."""
    leaves = flatten(config)
    for key, reference in references(config).items():
        kind = reference.get_type()
        if key in leaves and leaves[key] is None and kind in _PLAIN:
            leaves[key] = kind()
    return leaves


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def differences(old: ConfigDict, new: ConfigDict) -> dict[str, tuple[Any, Any]]:
    """(old value, new value) for each key that differs. A missing key counts as None."""
    before = flatten(old)
    after = flatten(new)
    changed = [key for key in sorted(before | after) if before.get(key) != after.get(key)]
    return {key: (before.get(key), after.get(key)) for key in changed}


class Spaced(str):
    """A value that followed its flag after a space, as a switch's must not."""


class Negated(str):
    """The value of a flag such as --noconfig.train.sync_bn, which only a switch has."""


def apply_override(config: ConfigDict, key: str, text: Any) -> None:
    """Sets a leaf to a value, or from text that is read as the leaf's type. None switches a boolean on."""
    leaves = examples(config)
    if key not in leaves:
        raise UserError(unknown_key(key, leaves))
    if text is None and not isinstance(leaves[key], bool):
        raise UserError(f"--config.{key} needs a value, joined with '=': --config.{key}=VALUE.")
    if isinstance(text, Spaced) and isinstance(leaves[key], bool):
        raise UserError(
            f"Unexpected argument {text!r}. A switch takes its value after '=': --config.{key}={text}"
        )
    if isinstance(text, Negated) and not isinstance(leaves[key], bool):
        raise UserError(f"{key} is not a switch, so it has no --noconfig.{key}.")
    if text == "None" and key in references(config) and flatten(config)[key] is None:
        return
    value = os.fspath(text) if isinstance(text, os.PathLike) else text
    if value is None:
        value = True
    elif isinstance(value, str):
        try:
            value = from_text(str(value), leaves[key])
        except ValueError as error:
            raise UserError(f"--config.{key}: {error}.") from error
    try:
        apply_saved(config, {key: value}, "The overrides")
        flatten(config)
    except ArithmeticError as error:
        raise UserError(f"With {key}={value}, a key that is linked to it has no value: {error}.") from error


def unknown_key(key: str, leaves: Mapping[str, Any]) -> str:
    """Says that a config lacks a key, and which one may have been meant."""
    inside = [leaf for leaf in leaves if leaf.startswith(f"{key}.")]
    if inside:
        return f"{key} is a section of the config. Set one of its keys: {', '.join(inside)}."
    name = key.rpartition(".")[2]
    initials = "".join(word[:1] for word in name.split("_"))  # learning_rate for lr.
    # The right name in the wrong section is as common as a misspelling.
    namesakes = [leaf for leaf in leaves if leaf.rpartition(".")[2] in (name, initials)]
    hint = f" Did you mean {' or '.join(namesakes)}?" if namesakes else suggest(key, leaves)
    return f"The config has no key {key}.{hint} --help lists the keys."


def from_text(text: Any, like: Any) -> Any:
    """A text, or a tuple of texts, read as the type of `like`.

    absl's parsers would refuse `1e3` for a whole number and `stem.*,head.*` for a tuple, and accept `nan`.

    Raises:
        ValueError: If it is no such value.
    """
    if isinstance(text, tuple) and isinstance(like, tuple | None):
        return tuple(from_text(item, like[0] if like else None) for item in text)
    if not isinstance(text, str) or isinstance(like, str):
        return text
    if isinstance(like, tuple):
        text = text.strip()
        inner = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
        return from_text(tuple(item.strip().strip("'\"") for item in inner.split(",") if item.strip()), like)
    if like is None:
        return _guess(text)
    with contextlib.suppress(ValueError, KeyError):
        if isinstance(like, bool):
            return _BOOLEANS[text.lower()]
        if isinstance(like, int) and text.lstrip("+-").isdigit():
            return int(text)
        number = float(text)
        if math.isfinite(number) and (isinstance(like, float) or number.is_integer()):
            return type(like)(number)
    raise ValueError(f"{text!r} is not {_KINDS.get(type(like), 'a value that can be given as text')}")


def _guess(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def apply_saved(config: ConfigDict, saved: Mapping[str, Any], origin: str, *, new_keys: bool = True) -> None:
    """Copies saved values over a config of defaults, which fill in keys that were added since.

    Args:
        new_keys: Whether to keep keys that the defaults lack, such as those of a user's own config.
    """
    known = flatten(config)
    with config.unlocked():
        for key, value in flatten(saved).items():
            if key not in known:
                _check_new_key(key, value, known, origin, new_keys)
            if value is None and known.get(key) is not None:
                raise UserError(f"{origin}: {key} is empty, but should be like {known[key]!r}.")
            nested: Any = value
            for part in reversed(key.split(".")):
                nested = {part: nested}
            try:
                config.update(nested)
            except TypeError as error:
                like = known.get(key)
                raise UserError(f"{origin}: {key} is {value!r}, but should be like {like!r}.") from error


def _check_new_key(key: str, value: Any, known: Mapping[str, Any], origin: str, is_allowed: bool) -> None:
    if not is_allowed:
        raise UserError(f"{origin}: {unknown_key(key, known)}")
    for leaf in known:
        if leaf.startswith(f"{key}."):
            raise UserError(f"{origin}: {key} is {value!r}, but should be a section of keys.")
        if key.startswith(f"{leaf}."):
            raise UserError(f"{origin}: {leaf} is a section, but should be like {known[leaf]!r}.")
