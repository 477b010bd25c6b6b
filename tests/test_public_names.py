"""The core's public names are those of each module's `__all__`, and WORKSPACE.md lists them."""

import ast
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


def core_names_used(tree):
    modules = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "core":
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                if whole in PUBLIC:
                    modules[alias.name] = whole
                else:
                    yield node.module, alias.name
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield modules[node.value.id], node.attr


def test_projects_and_adapters_need_only_public_names():
    files = [path for package in ("projects", "third_party") for path in (ROOT / package).rglob("*.py")]
    used = {pair for path in files for pair in core_names_used(ast.parse(path.read_text()))}
    assert ("core.rng", "fold") in used
    assert {x for x in used if x[1] not in getattr(PUBLIC.get(x[0]), "__all__", ())} == set()
