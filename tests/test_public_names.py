"""The core's public names are those of each module's `__all__`, and WORKSPACE.md lists them."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import core

ROOT = Path(__file__).parents[1]
MODULES = (importlib.import_module(found.name) for found in pkgutil.walk_packages(core.__path__, "core."))
PUBLIC = {module.__name__: module for module in MODULES if hasattr(module, "__all__")}


def test_the_manual_lists_every_public_name_and_no_other():
    section = (ROOT / "WORKSPACE.md").read_text().partition("## Public names")[2]
    rows = re.findall(r"^\| `(core[\w.]*)` \| (.*) \|$", section, re.MULTILINE)
    listed = {module: sorted(re.findall(r"`(\w+)`", names)) for module, names in rows}
    assert listed == {name: sorted(module.__all__) for name, module in PUBLIC.items()}


def test_every_public_function_and_class_has_a_docstring():
    objects = [getattr(module, name) for module in PUBLIC.values() for name in module.__all__]
    defined = [
        x
        for x in objects
        if inspect.isfunction(x) or (inspect.isclass(x) and x.__module__.startswith("core"))
    ]
    assert [x for x in defined if not x.__doc__ or x.__doc__.startswith(f"{x.__name__}(")] == []
