"""sweep.json: the command that a sweep goes on with, and what has become of its runs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from ml_collections import ConfigDict

from core.errors import UserError
from core.files import read_json
from core.launch.config_choice import PATH_KEYS, absolute
from core.launch.request import Request
from core.storage import Workdir
from core.storage.records import checked

FROM_PYTHON = "python"
"""Stands for a config that was given as an object."""


class Command(TypedDict):
    """The flags of a sweep.

    Attributes:
        overrides: The text, or from Python the value, of each --config.KEY.
        seed: --sweep_seed.
        folder: Where --sweep was given. Relative paths in it, or in a config's file, start from there.
    """

    config: str
    overrides: dict[str, Any]
    sweep: str
    vmap: NotRequired[str]
    trials: NotRequired[int | None]
    seed: NotRequired[int]
    halving: NotRequired[int]
    folder: NotRequired[str]


class RunEntry(TypedDict):
    """One run of a sweep.

    Attributes:
        overrides: Its values of the swept keys.
        workdir: Its folder's name.
        status: "finished", "unfinished", "diverged", or "paused" at a rung of successive halving.
        trained: "vmapped" or "in sequence", once it has begun.
    """

    overrides: dict[str, Any]
    metrics: Mapping[str, float | None]
    workdir: str
    status: str
    trained: NotRequired[str | None]


class SweepFile(TypedDict, total=False):
    """`recipes` has each named config's values, by dotted key, from when the sweep first used it."""

    command: Command
    recipes: dict[str, dict[str, Any]]
    runs: list[RunEntry]


def read_sweep(home: Workdir | None) -> SweepFile:
    """The folder's sweep.json. It is empty if there is none."""
    if home is None or not home.sweep_file.exists():
        return {}
    saved = checked(read_json(home.sweep_file), SweepFile, home.sweep_file, "command", "runs")
    if "recipe" in saved:  # That of a sweep of one config, as releases up to 91e60be wrote it.
        saved["recipes"] = {saved["command"]["config"]: checked(saved.pop("recipe"), dict, home.sweep_file)}
    return saved


def swept_keys(home: Workdir) -> list[str]:
    """The keys that any of the folder's commands has swept, with repetitions."""
    return [key for entry in read_sweep(home).get("runs", []) for key in entry["overrides"]]


def command_of(request: Request, saved: SweepFile) -> Command:
    """The request's flags, over those that the sweep was begun with. A new --config drops its overrides."""
    here = str(Path.cwd())
    blank = Command(
        config="demo", overrides={}, sweep="", vmap="", trials=None, seed=0, halving=0, folder=here
    )
    earlier = blank | saved.get("command", blank)
    is_object = isinstance(request.config, ConfigDict)
    if earlier["config"] == FROM_PYTHON and not (is_object or request.config):
        raise UserError("This sweep began with a config object. Give that to core.runs.sweep again.")
    config = FROM_PYTHON if is_object else request.config
    if os.path.isfile(config.partition(":")[0]):
        config = absolute(config)
    overrides = {} if config else dict(earlier["overrides"])
    for key, value in request.overrides.items():
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        overrides[key] = absolute(text) if key in PATH_KEYS and isinstance(text, str) else text
    is_same_search = request.sweep in ("", earlier["sweep"])
    return Command(
        config=config or earlier["config"],
        overrides=overrides,
        sweep=request.sweep or earlier["sweep"],
        vmap=request.vmap or earlier["vmap"],
        trials=request.trials or (earlier["trials"] if is_same_search else None),
        seed=earlier["seed"] if request.sweep_seed is None else request.sweep_seed,
        halving=earlier["halving"] if request.halving is None else request.halving,
        folder=earlier["folder"] if not request.sweep and os.path.isdir(earlier["folder"]) else here,
    )
