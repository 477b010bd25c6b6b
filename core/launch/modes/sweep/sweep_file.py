"""sweep.json: the command that began a sweep, and what has become of each of its runs."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from core.files import read_json
from core.launch.request import Request
from core.storage import Workdir
from core.storage.records import checked


class Command(TypedDict):
    """The flags of a sweep. `seed` is --sweep_seed, and `overrides` has the text of each --config.KEY."""

    config: str
    overrides: dict[str, str | None]
    sweep: str
    vmap: NotRequired[str]
    trials: NotRequired[int | None]
    seed: NotRequired[int]


class RunEntry(TypedDict):
    """One run of a sweep.

    Attributes:
        overrides: Its values of the swept keys.
        workdir: Its folder's name.
        status: "finished", "unfinished" or "diverged".
        trained: "vmapped" or "in sequence", once it has begun.
    """

    overrides: dict[str, Any]
    metrics: Mapping[str, float | None]
    workdir: str
    status: str
    trained: NotRequired[str | None]


class SweepFile(TypedDict, total=False):
    """The whole file. `recipe` has the config's values, by dotted key, from when the sweep began."""

    command: Command
    recipe: dict[str, Any]
    runs: list[RunEntry]


def read_sweep(workdir: Workdir | None) -> SweepFile:
    """Empty if the sweep has not begun."""
    if workdir is None or not workdir.sweep_file.exists():
        return {}
    return checked(read_json(workdir.sweep_file), SweepFile, workdir.sweep_file, "command", "runs")


def command_of(request: Request, saved: SweepFile) -> Command:
    """The request's flags, over those that the sweep was begun with. A new --config drops its overrides."""
    blank = Command(config="demo", overrides={}, sweep="", vmap="", trials=None, seed=0)
    earlier = blank | saved.get("command", blank)
    kept_overrides = {} if request.config else earlier["overrides"]
    is_same_search = request.sweep in ("", earlier["sweep"])
    return Command(
        config=request.config or earlier["config"],
        overrides={**kept_overrides, **request.overrides},
        sweep=request.sweep or earlier["sweep"],
        vmap=request.vmap or earlier["vmap"],
        trials=request.trials or (earlier["trials"] if is_same_search else None),
        seed=earlier["seed"] if request.sweep_seed is None else request.sweep_seed,
    )
