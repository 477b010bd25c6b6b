"""Says whose code a run trains with, so that a project and an extension of it are not taken for each other.

The labels are only ever compared. Nothing is imported from them.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from core.launch.project import Project

_LIBRARIES = ("core", "third_party", "torch")


def unwrapped(function: Any) -> Any:
    """The function or class inside any `functools.partial`."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def package_of(project: Project) -> str:
    """The name of the package that holds a project's configs or, without one, of its module."""
    if project.configs is None:
        return _definition_of(unwrapped(project.defaults)).module
    return project.configs.__name__.rpartition(".")[0]


def label(project: Project, function: Any) -> str:
    """The file and name of a function or class; empty if it is of the project's package or a library's."""
    place = _definition_of(unwrapped(function))
    packages = (package_of(project), f"projects.{project.name}", *_LIBRARIES)
    if any(f"{place.module}.".startswith(f"{package}.") for package in packages if package):
        return ""
    # A script is the same code whether it is run or imported.
    return f"{Path(place.file).stem}.{place.name}" if place.file else place.name


class _Definition(NamedTuple):
    module: str
    file: str | None
    name: str


def _definition_of(function: Any) -> _Definition:
    if not hasattr(function, "__code__"):
        kind = function if isinstance(function, type) else type(function)
        return _Definition(kind.__module__, None, kind.__qualname__)
    namespace = function.__globals__  # Unlike `__module__`, this is not changed by `functools.wraps`.
    module = namespace.get("__name__", "")
    if module == "__main__" and namespace.get("__package__"):
        module = f"{namespace['__package__']}.{Path(namespace['__file__']).stem}"
    return _Definition(module, namespace.get("__file__"), function.__code__.co_qualname)


def mismatch(saved: dict[str, str], now: dict[str, str]) -> str:
    """How the code differs in the roles that both have, or "" if it does not."""
    own = "the project's own"
    differing = [role for role in now if role in saved and saved[role] != now[role]]
    return "; ".join(f"its {x} was {saved[x] or own}, and is now {now[x] or own}" for x in differing)
