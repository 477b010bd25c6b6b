"""Finds every project and its smoke configs, so that the shared tests cover new ones unasked."""

import importlib
import pkgutil

import projects
from core.launch.recipes import load_config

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
