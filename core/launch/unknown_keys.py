"""Finds the keys of a user's config that the project does not have and that nothing would read."""

import contextlib
import dataclasses
import inspect
import sys
import textwrap
from collections.abc import Collection, Iterator
from pathlib import Path

from core.config import flatten
from core.config.overrides import nearest_key, unknown_key
from core.config.uses import Uses
from core.errors import UserError
from core.launch import authorship
from core.launch.project import Project
from core.task import Recipe

_READ_BY_THE_CORE = {f"train.{field.name}" for field in dataclasses.fields(Recipe)}


def complaints(project: Project, keys: Collection[str], *, has_trained: bool) -> list[str]:
    """A warning for each of these keys, which the defaults lack, unless the project's code mentions it.

    Raises:
        UserError: For a key of a packaged project's model, which would not be the model that was meant.
    """
    if not keys:
        return []
    known = flatten(project.defaults())
    uses = Uses(_sources(project))
    strays = [key for key in keys if key not in _READ_BY_THE_CORE and not uses.may_read(key, known)]
    for key in strays:
        if key.startswith("model.") and _is_packaged(project) and not has_trained:
            raise UserError(unknown_key(key, known))
    return [f"The config sets {key}, which nothing reads.{nearest_key(key, known)}" for key in strays]


@contextlib.contextmanager
def explained(project: Project, keys: Collection[str]) -> Iterator[None]:
    """Names the key, when a section that is passed on as `**config.model` has one too many."""
    try:
        yield
    except TypeError as error:
        for key in keys:
            if f"unexpected keyword argument {key.rpartition('.')[2]!r}" in str(error):
                raise UserError(unknown_key(key, flatten(project.defaults()))) from error
        raise


def _is_packaged(project: Project) -> bool:
    is_ours = project.configs.__name__ == f"projects.{project.name}.configs"
    return is_ours and not authorship.label(project, project.build)


def _sources(project: Project) -> set[str]:
    """The text of the packages or scripts that are given the config."""
    sources: set[str] = set()
    for given in (project.build, project.load_data, *project.writers.values()):
        function = authorship.unwrapped(given)
        module = getattr(function, "__globals__", {}).get("__name__") or function.__module__
        for folder in getattr(sys.modules.get(module.rpartition(".")[0]), "__path__", ()):
            files = [file for file in Path(folder).rglob("*.py") if not file.name.startswith("test_")]
            sources |= {file.read_text(errors="replace") for file in files}
        for owner in (sys.modules.get(module), function):  # A notebook has source for its functions only.
            with contextlib.suppress(OSError, TypeError):
                sources.add(textwrap.dedent(inspect.getsource(owner)))  # type: ignore[arg-type]
    return sources
