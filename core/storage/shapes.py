"""Checks that JSON from a workdir has the shape that its readers expect.

A shape is a type or a union of types; `[shape]` for a list; a tuple for a list of that length; or a dict of
shapes by key, in which "*" stands for every other key and a leading "!" marks a key that must be there.
"""

from typing import Any

from core.errors import UserError

Number = int | float | None
"""NaN and infinity are saved as null."""


def _problem(value: Any, shape: Any, place: str) -> str:
    kind = dict if isinstance(shape, dict) else list if isinstance(shape, list | tuple) else shape
    if not isinstance(value, kind) or (isinstance(shape, tuple) and len(value) != len(shape)):
        return f"{place or 'it'} is {_abridged(value)}"
    if isinstance(shape, list):
        found = (_problem(item, shape[0], f"{place}[{number}]") for number, item in enumerate(value))
        return next(filter(None, found), "")
    if isinstance(shape, dict) and isinstance(value, dict):
        prefix = f"{place}." if place else ""
        if missing := [key[1:] for key in shape if key[0] == "!" and key[1:] not in value]:
            return f"{prefix}{missing[0]} is missing"
        for key, item in value.items():
            inner = shape.get(f"!{key}", shape.get(key, shape.get("*", object)))
            if problem := _problem(item, inner, prefix + key):
                return problem
    return ""


def _abridged(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def checked(value: Any, shape: Any, origin: object) -> Any:
    """`value`, if it has the shape."""
    if problem := _problem(value, shape, ""):
        raise UserError(f"{origin} is not as purestep writes it: {problem}. Restore it, or move it away.")
    return value
