"""The decision: (request, what the workdir holds) → a plan, or a refusal.

Nothing here writes, logs or changes its arguments. The few other files that a request may name are read
through `Lookups`.
"""

import dataclasses
import enum
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from core.config import apply_override, check_shared, differences, flatten
from core.config.base import HARMLESS_KEYS
from core.config.overrides import apply_saved
from core.errors import UserError, abridge
from core.launch import authorship
from core.launch.holdings import Holdings, Saved
from core.launch.project import Project
from core.launch.recipes import saved_config
from core.launch.request import APPLYING_MODES, Request
from core.paths import user_path
from core.storage import Weights, Workdir
from core.storage.weights import HUB_PREFIX

_PATH_KEYS = ("data.root", "data.cache_dir", "init.weights")


class Action(enum.Enum):
    """What carrying out a plan does."""

    START = "trains from the beginning"
    BRANCH = "trains on from another run's checkpoint"
    RESUME = "trains on from the workdir's newest checkpoint"
    SHOW = "gives a finished run's results"
    OTHER = "runs a mode other than train"


class Lookups(NamedTuple):
    """Readers of what a request names. Each raises a `UserError` if there is no such thing."""

    config: Callable[[str | ConfigDict], ConfigDict]
    checkpoint: Callable[[str], Saved]
    weights: Callable[[str], Weights]


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a command will do.

    Attributes:
        description: For run.json: the "recipe" that the config started from and its "changes", the checkpoint
            of a "branch", and the epochs that the run has been "extended_to".
        source: The checkpoint that a branch starts from.
        weights: Where the modes that apply weights find them; empty if there are none.
        checks_data: Whether a finished run must first be shown to have trained on the given data.
        notes: What the user should know about how the request was read, as do `warnings`.
    """

    action: Action
    config: ConfigDict
    description: dict[str, Any]
    source: Saved | None = None
    weights: str = ""
    checks_data: bool = False
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class _Base(NamedTuple):
    """The config that overrides apply to, its recipe's name, and the recipe's own values."""

    config: ConfigDict
    recipe: str
    values: Mapping[str, Any]
    warnings: tuple[str, ...] = ()


def decide(project: Project, request: Request, held: Holdings, lookups: Lookups) -> Plan:
    """Raises a `UserError` rather than plan anything that would lose work or mix two runs."""
    earlier = held.description or {}
    check_project(project, earlier.get("project", ""), held.path)
    source, branch = _branch(project, request, held, lookups) if request.mode == "train" else (None, None)
    own_weights = _uses_own_weights(request, held)

    base = _base(project, request, held, lookups, source, own_weights)
    config = base.config
    for key, value in request.overrides.items():
        apply_override(config, key, value)
    check_shared(config)
    for key in _PATH_KEYS:  # A saved config has to work from any folder.
        if config[key] != absolute(config[key]):
            apply_override(config, key, absolute(config[key]))
    inherited = _inherited(project, request, config, held, lookups, source)
    for key, value in inherited.items():
        apply_override(config, key, value)

    values = flatten(config)
    changes = {
        key: (base.values.get(key), x) for key, x in sorted(values.items()) if base.values.get(key) != x
    }
    extended_to = config.train.epochs if request.extend else earlier.get("extended_to")
    description = {"recipe": base.recipe, "changes": changes, "branch": branch, "extended_to": extended_to}
    action = _action(project, request, held, config, source) if request.mode == "train" else Action.OTHER
    taken = ", ".join(f"{key}={value}" for key, value in inherited.items())
    return Plan(
        action,
        config,
        description,
        source,
        weights=str(held.path) if own_weights else config.init.weights,
        checks_data=action is Action.SHOW and _names_data(request, held, config),
        notes=(f"From init.weights: {taken}.",) if taken else (),
        warnings=base.warnings,
    )


def absolute(location: str) -> str:
    """A path that means the same from any folder. A hub's name stays as it is."""
    if not location or location.startswith(HUB_PREFIX):
        return location
    return os.path.normpath(user_path(location).absolute())


def check_project(project: Project, owner: str, origin: object) -> None:
    """Refuses what another project saved."""
    if owner and owner != project.name:
        raise UserError(f"{origin} belongs to the project {owner}, not to {project.name}.")


def _saved_values(held: Holdings) -> Mapping[str, Any] | None:
    """The workdir's config: config.json or, if that has been lost, the copy in its checkpoint."""
    return held.config or (held.trained.header["config"] if held.trained else None)


def _uses_own_weights(request: Request, held: Holdings) -> bool:
    """A run's weights win over init.weights, unless the command names others than the run started from."""
    if request.mode not in APPLYING_MODES or held.description is None:
        return False
    given = absolute(request.overrides.get("init.weights") or "")
    return given in ("", flatten(_saved_values(held) or {}).get("init.weights"))


def _branch(
    project: Project, request: Request, held: Holdings, lookups: Lookups
) -> tuple[Saved | None, dict[str, Any] | None]:
    """The checkpoint to start from, if the workdir is a branch that has none yet, and its record."""
    earlier, given = held.description or {}, absolute(request.resume_from)
    record = earlier.get("branch")
    repeated = record is not None and given in ("", record["given"], record["checkpoint"])
    if held.has_trained:
        if given and not repeated and given != absolute(str(held.path)):
            lookups.checkpoint(request.resume_from)
            # A run.json without the key does not say where the run came from.
            if "branch" in earlier:
                raise UserError(
                    f"{held.path} already holds a run, which did not branch from {request.resume_from}.\n"
                    "Leave out --resume_from to go on with it, or choose a new --workdir."
                )
        return None, record
    if record is not None and repeated:
        return _recorded_source(held, record, lookups), record
    if given:
        source = lookups.checkpoint(request.resume_from)
        check_project(project, source.header["project"], source.path)
        place = {"given": given, "checkpoint": absolute(str(source.path))}
        return source, place | {"sha256": source.header["sha256"]}
    if earlier.get("recipe") == "branch":
        raise UserError(f"{held.path} is a branch without a checkpoint. Give its --resume_from again.")
    return None, None


def _recorded_source(held: Holdings, record: Mapping[str, str], lookups: Lookups) -> Saved:
    for location in (str(Workdir(held.path).source_file), record["checkpoint"]):
        try:
            source = lookups.checkpoint(location)
        except UserError:
            continue
        if source.header["sha256"] == record["sha256"]:
            return source
    raise UserError(
        f"{held.path} has no checkpoint of its own, and the one that it branched from, "
        f"{record['checkpoint']}, is gone or has changed. Branch again into a new --workdir."
    )


def _base(
    project: Project,
    request: Request,
    held: Holdings,
    lookups: Lookups,
    source: Saved | None,
    own_weights: bool,
) -> _Base:
    """The first that there is of: --config, the workdir's config, the branch's, the weights', and demo."""
    saved, recipe = _saved_values(held), (held.description or {}).get("recipe", "")
    config_file = str(Workdir(held.path).config_file)
    # The training command with another --mode means the run as it is, whichever overrides are repeated.
    names_its_run = own_weights and saved and isinstance(request.config, str) and request.config == recipe
    if isinstance(request.config, ConfigDict) or (request.config and not names_its_run):
        return _given(project, request, held, lookups.config(request.config))
    if saved and (source is None or not request.resume_from or recipe == "branch"):
        config = saved_config(project, saved, config_file)
        if "weights" in held.summary and 0 < config.train.stop_at_step <= held.summary["step"]:
            config.train.stop_at_step = 0  # That stop has been made.
        return _Base(config, recipe, recipe_values(project, held))
    if source:
        config = saved_config(project, source.header["config"], str(source.path))
        config.train.stop_at_step = 0
        return _Base(config, "branch", flatten(config))
    location = str(held.path) if own_weights else absolute(request.overrides.get("init.weights") or "")
    if location and request.mode not in ("train", "sweep"):
        weights = lookups.weights(location)
        if not weights.project:
            raise UserError(f"{weights.origin} carries no config. Add the --config that fits these weights.")
        config = saved_config(project, weights.config, weights.origin)
        return _Base(config, request.mode, flatten(config))
    if held.description is not None:
        raise UserError(f"{held.path} has lost its config.json. Give its --config and overrides again.")
    config = lookups.config("demo")
    return _Base(config, "demo", flatten(config))


def recipe_values(project: Project, held: Holdings) -> dict[str, Any]:
    """What the run's recipe was when the run began: its config, with the recorded changes taken back."""
    config = saved_config(project, _saved_values(held) or {}, str(Workdir(held.path).config_file))
    changes = (held.description or {}).get("changes", {})
    return flatten(config) | flatten({key: old for key, (old, _) in changes.items() if old is not None})


def _given(project: Project, request: Request, held: Holdings, config: ConfigDict) -> _Base:
    """A named config keeps the values that it had when the run began, whatever becomes of it later."""
    name = "python" if isinstance(request.config, ConfigDict) else request.config
    then = request.recipe_values
    if request.mode == "train" and held.has_trained and (held.description or {}).get("recipe") == name:
        then = recipe_values(project, held)
    if then is None or name not in project.config_names():
        return _Base(config, name, flatten(config))
    now, then = flatten(config), flatten(saved_config(project, then, f"The saved values of {name}"))
    kept = {key: value for key, value in then.items() if now.get(key) != value}
    apply_saved(config, kept, f"The saved values of {name}")
    listed = [
        f"{key}={value} (now {now.get(key)})" for key, value in kept.items() if key not in request.overrides
    ]
    warning = f"The config {name} has changed since this run began. It keeps its saved {abridge(listed, 12)}."
    return _Base(config, name, flatten(config), (warning,) if listed else ())


def _inherited(
    project: Project,
    request: Request,
    config: ConfigDict,
    held: Holdings,
    lookups: Lookups,
    source: Saved | None,
) -> dict[str, Any]:
    """The project's inherited keys, from init.weights or from a run that has taken them already."""
    # A config's own weights may need a download, which help and profiling should not.
    needed = request.overrides.get("init.weights") or not (request.help or request.mode == "profile")
    if not (config.init.weights and project.inherited_keys and needed):
        return {}
    earlier = flatten(_saved_values(held) or (source.header["config"] if source else {}))
    if earlier.get("init.weights") != config.init.weights:
        earlier = flatten(lookups.weights(config.init.weights).config)
    wanted = [key for key in project.inherited_keys if key in earlier and key not in request.overrides]
    return {key: earlier[key] for key in wanted if config[key] != earlier[key]}


def _action(
    project: Project, request: Request, held: Holdings, config: ConfigDict, source: Saved | None
) -> Action:
    if held.clashes:
        is_sweep = Workdir(held.path).sweep_file.name in held.clashes
        advice = "Add --mode=sweep to go on with its sweep, or choose" if is_sweep else "Choose"
        raise UserError(
            f"{held.path} is not a purestep run, but already has {', '.join(held.clashes)}. "
            f"{advice} another --workdir."
        )
    if not held.has_trained:
        if request.extend:
            raise UserError("--extend needs the --workdir of a run that has trained.")
        return Action.BRANCH if source else Action.START
    if held.trained:
        _check_config(project, request, held, held.trained, config)
        check_code(held.path, held.trained.header, {"build": authorship.label(project, project.build)})
        if held.summary.get("finished") and held.summary.get("epochs") == config.train.epochs:
            return Action.SHOW
    _check_resumable(held)
    return Action.RESUME


def _check_config(
    project: Project, request: Request, held: Holdings, trained: Saved, config: ConfigDict
) -> None:
    """Refuses a config that would change the workdir's training. The checkpoint has the true one."""
    saved = saved_config(project, trained.header["config"], str(trained.path))
    harmless = (*HARMLESS_KEYS, *project.harmless_keys)
    changed = {key: pair for key, pair in differences(saved, config).items() if key not in harmless}
    # An extension counts from when it was asked for, although the checkpoint may be from before.
    epochs = max(saved.train.epochs, (held.description or {}).get("extended_to") or 0)
    longer = config.train.epochs > epochs
    changed.pop("train.epochs", None)
    if config.train.epochs != epochs and not (longer and request.extend):
        changed["train.epochs"] = (epochs, config.train.epochs)
    if not changed:
        return
    lines = [f"  {key}: {old!r} then, {new!r} now" for key, (old, new) in changed.items()]
    recorded = flatten(held.config or {})
    if edited := [key for key, (old, _) in changed.items() if recorded.get(key, old) != old]:
        lines.append(f"Its config.json differs from its checkpoint in {abridge(edited)}. Was it edited?")
    fix = (
        "Add --extend to train it for longer."
        if longer and list(changed) == ["train.epochs"]
        else f"Use a new --workdir, with --resume_from={held.path} to branch from this run."
    )
    raise UserError("\n".join([f"{held.path} was trained with a different config:", *lines, fix]))


def check_code(workdir: Path, header: Mapping[str, Any], code: dict[str, str]) -> None:
    """Refuses to go on with a run that another model or loss has trained."""
    if difference := authorship.mismatch(header.get("code", {}), code):
        raise UserError(
            f"{workdir} was trained by other code: {difference}.\nGo on with the program that began it, "
            f"or use a new --workdir with --resume_from={workdir}."
        )


def _check_resumable(held: Holdings) -> None:
    checkpoints = Workdir(held.path).checkpoints
    if not held.checkpoints:
        raise UserError(
            f"{held.path} has weights ({abridge(held.weights)}) but no checkpoint to resume from.\n"
            f"Train on from them in a new workdir, with --config.init.weights={held.path}."
        )
    if held.trained is None or held.trained.header["kind"] != "checkpoint":
        raise UserError(f"Every checkpoint in {checkpoints} is damaged. Start again in a new workdir.")
    if lost := [name for name in held.trained.bests if name not in held.weights]:
        raise UserError(
            f"{held.path} has lost its {abridge(lost)}, so going on would not end with its best weights.\n"
            f"Put that back, or use a new --workdir with --resume_from={held.path}."
        )


def _names_data(request: Request, held: Holdings, config: ConfigDict) -> bool:
    """Whether the request gives a data.root of its own. The run's may since have been deleted."""
    given = isinstance(request.config, ConfigDict) or request.config or "data.root" in request.overrides
    saved = flatten(held.trained.header["config"] if held.trained else {}).get("data.root")
    return config.data.root != saved or bool(given and config.data.root and os.path.exists(config.data.root))
