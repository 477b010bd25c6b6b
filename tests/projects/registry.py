"""Finds every project and its smoke configs, so that the shared tests cover new ones unasked."""

import importlib
import pkgutil

import pytest

import projects
from core.launch.config_files import load_config

PROJECTS = {
    module.name: importlib.import_module(f"projects.{module.name}.main").PROJECT
    for module in pkgutil.iter_modules(projects.__path__)
}
SMOKES = [
    (name, config)
    for name, project in PROJECTS.items()
    for config in project.config_names()
    if config.startswith("smoke")
]


def smoke_task(name, config):
    return PROJECTS[name].build(load_config(PROJECTS[name], config), None)


def smokes(*quick):
    """The (project, config) pairs of a costly test. All but the `quick` projects' `smoke` are `thorough`.

    Without any names, every project's `smoke` is quick.
    """
    parameters = []
    for name, config in SMOKES:
        is_quick = config == "smoke" and name in (quick or PROJECTS)
        marks = () if is_quick else pytest.mark.thorough
        parameters.append(pytest.param(name, config, marks=marks, id=f"{name}-{config}"))
    return parameters


def smoke_pairs():
    """`smokes()` for a fixture, which takes each pair as one value."""
    return [pytest.param(each.values, marks=each.marks, id=each.id) for each in smokes()]


_SIZE_KEYS = {
    "invreg": ("synthetic_identities", "image_size"),
    "parallelformer": ("synthetic_clips",),
    "simrec": ("synthetic_scenes",),
    "vipformer": ("synthetic_shapes", "stored_points"),
}


def synthetic_root(generator, config):
    """The folder that a project's `synthetic` module writes for a config."""
    project = generator.__name__.split(".")[1]
    sizes = [config.data[key] for key in _SIZE_KEYS[project]]
    return generator.folder(*sizes, cache_dir="")
