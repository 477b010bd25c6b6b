"""A sweep's runs: one for each distinct config among its points, each in a folder of its own."""

import contextlib
import dataclasses
import urllib.parse
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from core.config import differences, flatten
from core.config.base import HARMLESS_KEYS
from core.errors import UserError, abridge
from core.files import to_json
from core.launch.config_choice import has_stopped, recipe_values, workdir_config
from core.launch.config_files import load_config, saved_config
from core.launch.job import Job, resolve
from core.launch.modes.sweep import search
from core.launch.modes.sweep.records import FROM_PYTHON, Command, SweepFile
from core.launch.plan import has_finished
from core.storage import Workdir
from core.storage.workdir_contents import survey
from core.writers.writer import Group

_LONGEST_NAME = 250


@dataclasses.dataclass(frozen=True)
class Member:
    """One run of a sweep.

    Attributes:
        name: That of its folder, which is in that of its `group`.
        settings: Its values of the swept keys. "config" is the name of its config.
        draft: Its job as if it had no workdir, from which its config and data can be had at any time.
        origin: The folder from which its relative paths start.
    """

    name: str
    settings: dict[str, Any]
    draft: Job
    origin: str
    group: Group

    @property
    def workdir(self) -> Workdir:
        return Workdir(self.group.folder / self.name)

    def job(self, **changes: Any) -> Job:
        """Its job, given what its workdir holds now."""
        draft = self.draft.request
        workdir = str(self.workdir.path.absolute())
        overrides = {**draft.overrides, **changes}
        request = dataclasses.replace(draft, workdir=workdir, overrides=overrides, group=self.group)
        with contextlib.chdir(self.origin):
            job = resolve(self.draft.project, request)
        # A config's file is read anew each time. Only a run that has trained is held to its checkpoint.
        edited = [key for key in differences(self.draft.config, job.config) if key not in changes]
        if edited and not job.contents.has_trained:
            raise UserError(
                f"{job.plan.description['recipe']} has changed in {abridge(edited)} while the sweep ran.\n"
                "Put that back and repeat the command, or choose a new --workdir."
            )
        return job

    def has_diverged(self) -> bool:
        """Whether it did with this config. If that was before any checkpoint, it may start with another."""
        if not self.workdir.summary().get("diverged"):
            return False
        then = saved_config(self.draft.project, self.workdir.config(), str(self.workdir.config_file))
        return _identity(self.draft, flatten(then)) == _identity(self.draft, flatten(self.draft.config))

    def is_settled(self) -> bool:
        """Whether it has finished, diverged, or stopped where its config says."""
        summary = self.workdir.summary()
        config = self.draft.config
        return has_finished(summary, config) or has_stopped(summary, config) or self.has_diverged()


def members_of(
    job: Job, command: Command, saved: SweepFile
) -> tuple[list[Member], dict[str, dict[str, Any]]]:
    """The runs of a command, and the values of each config that they or the earlier ones are made from.

    A point whose config an earlier run has, under whichever name, is that run. Or it would count twice.
    """
    points = search.points(command["sweep"], command["trials"], command["seed"])
    swept = points[0].keys()
    recipes = dict(saved.get("recipes", {}))
    names = {}
    for entry in saved.get("runs", []):
        contents = survey(Workdir(job.contents.path / entry["workdir"]), verify=False)
        if contents.has_trained and contents.config:
            recipe = contents.description["recipe"]
            if recipe not in recipes:
                recipes[recipe] = recipe_values(job.project, contents)
            values = flatten(workdir_config(job.project, contents))
            names[_identity(job, values | {"config": Path(recipe).name}, swept)] = entry["workdir"]

    members: dict[str, Member] = {}
    group = Group(job.contents.path)
    with contextlib.chdir(command["folder"]):
        for point in points:
            recipe = point.get("config", command["config"])
            config = job.request.config if recipe == FROM_PYTHON else recipe
            if recipe not in recipes:
                recipes[recipe] = flatten(load_config(job.project, config))
            request = dataclasses.replace(
                job.request,
                mode="train",
                workdir="",
                config=config,
                overrides=command["overrides"] | {key: x for key, x in point.items() if key != "config"},
                recipe_values=recipes[recipe],
            )
            draft = resolve(job.project, request)
            values = flatten(draft.config) | {"config": Path(recipe).name}
            name = names.setdefault(_identity(job, values, swept), _folder_name(point))
            settings = {key: recipe if key == "config" else values[key] for key in swept}
            members.setdefault(name, Member(name, settings, draft, command["folder"], group))
    return list(members.values()), recipes


def _identity(job: Job, values: Mapping[str, Any], swept: Iterable[str] = ()) -> str:
    """Text that is equal for configs that train the same run."""
    ignored = {*HARMLESS_KEYS, *job.project.harmless_keys} - set(swept)
    return to_json(sorted((key, value) for key, value in values.items() if key not in ignored))


def _folder_name(point: dict[str, str]) -> str:
    name = ",".join(f"{key}={urllib.parse.quote(value, safe='(),')}" for key, value in point.items())
    if len(name) > _LONGEST_NAME:
        raise UserError(f"--sweep: a run's folder cannot be named {name}, which is too long.")
    return name
