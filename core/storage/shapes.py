"""Checks that JSON from a workdir has the shape that its readers expect.

A shape is a type or a union of types; `[shape]` for a list; a tuple for a list of that length; or a dict of
shapes by key, in which "*" stands for every other key and a leading "!" marks a key that must be there.
"""

from typing import Any

from core.errors import UserError

Number = int | float | None
"""NaN and infinity are saved as null."""


def _problem(value: Any, shape: Any, place: str) -> str:
    """The first way in which `value`, found at the path `place`, departs from `shape`; or ""."""
    if not _has_type(value, shape):
        return f"{place or 'it'} is {_abridged(value)}"
    if isinstance(shape, list):
        return _problem_in_list(value, shape[0], place)
    if isinstance(shape, dict):
        return _problem_in_dict(value, shape, place)
    return ""


def _has_type(value: Any, shape: Any) -> bool:
    if isinstance(shape, tuple):
        return isinstance(value, list) and len(value) == len(shape)
    if isinstance(shape, dict | list):
        return isinstance(value, type(shape))
    return isinstance(value, shape)


def _problem_in_list(items: list, item_shape: Any, place: str) -> str:
    for number, item in enumerate(items):
        problem = _problem(item, item_shape, f"{place}[{number}]")
        if problem:
            return problem
    return ""


def _problem_in_dict(items: dict, shape: dict, place: str) -> str:
    prefix = f"{place}." if place else ""
    for key in shape:
        if key.startswith("!") and key[1:] not in items:
            return f"{prefix}{key[1:]} is missing"
    shape_of = {key.removeprefix("!"): item_shape for key, item_shape in shape.items()}
    other_shape = shape.get("*", object)
    for key, item in items.items():
        problem = _problem(item, shape_of.get(key, other_shape), prefix + key)
        if problem:
            return problem
    return ""


def _abridged(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def checked(value: Any, shape: Any, origin: object) -> Any:
    """Returns `value` if it has the shape, and otherwise raises a `UserError` that names `origin`."""
    problem = _problem(value, shape, "")
    if problem:
        raise UserError(f"{origin} is not as purestep writes it: {problem}. Restore it, or move it away.")
    return value
