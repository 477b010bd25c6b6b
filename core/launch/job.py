"""Works out a command's config, device and weights from its flags and the files they name."""

import dataclasses
import importlib
import inspect
import logging
import os
import runpy
import traceback
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict

from core import distributed
from core.config import apply_override, check_shared, differences, flatten
from core.config.overrides import apply_saved
from core.errors import UserError, suggest
from core.launch.flags import Options
from core.launch.project import Project
from core.model.variables import under_own_names
from core.reporting.machine import provenance
from core.storage import Checkpoint, Weights, Workdir, read_checkpoint, read_weights
from core.storage.atomic import read_json
from core.storage.checkpoints import Checkpoints
from core.storage.weights import HUB_PREFIX, fit_weights
from core.task import Task
from core.tree import Params

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    """One command, resolved. Making it writes nothing.

    Attributes:
        recipe: The name or file that the config started from.
        workdir: None if the command is to make a new one.
        branch: The checkpoint of --resume_from.
    """

    project: Project
    options: Options
    config: ConfigDict
    recipe: str
    workdir: Workdir | None
    device: torch.device
    branch: Checkpoint | None

    def make_workdir(self) -> Workdir:
        """The workdir, created if need be. Call this once the command is known to be sound."""
        if self.workdir is None:
            return distributed.from_main(lambda: Workdir.new(f"{self.project.name}-{Path(self.recipe).stem}"))
        self.workdir.create()
        return self.workdir

    def changes(self) -> dict[str, tuple[Any, Any]]:
        """How the config differs from its recipe's, or from the defaults if that is not to be had."""
        try:
            return differences(load_config(self.project, self.recipe), self.config)
        except UserError:
            return differences(self.project.defaults(), self.config)

    def provenance(self) -> dict[str, Any]:
        """Versions, hardware and the project's commit."""
        return provenance(Path(inspect.getfile(self.project.configs)), self.device)

    def read_weights(self, location: str) -> Weights:
        """The weights at a location, which must be this project's or importable by it."""
        return _read_weights(self.project, self.options, location)

    def trained_weights(self) -> Weights:
        """What eval, predict and export use: the run's weights, unless init.weights is given anew."""
        if self.workdir and self.workdir.holds_run and not self.options.overrides.get("init.weights"):
            return self.read_weights(str(self.workdir.path))
        if not self.config.init.weights:
            missing = f"{self.workdir.path} holds no run. " if self.workdir else ""
            raise UserError(
                f"{missing}--mode={self.options.mode} needs weights: "
                "give a run's --workdir, or --config.init.weights."
            )
        return self.read_weights(self.config.init.weights)

    def fit_weights(self, task: Task, weights: Weights, *, to_train: bool) -> Params:
        """The tensors to load into the task's model. Only training may leave any as initialised."""
        blueprint, shapes = task.blueprint, task.blueprint.shapes()
        tensors = task.adapt(weights) if to_train and task.adapt else weights.tensors
        unsaved = {name: x for name, x in weights.unsaved.items() if name in blueprint.names}
        beyond = [
            name for name in shapes["params"] | shapes["buffers"] if not fnmatchcase(name, weights.covers)
        ]
        try:
            return fit_weights(
                under_own_names(blueprint, unsaved | tensors),
                shapes,
                weights.origin,
                fresh=task.spare + ((*task.fresh, *beyond) if to_train else ()),
                strict=self.config.init.strict or not to_train,
                optional=blueprint.unsaved,
            )
        except UserError as error:
            ours = flatten(self.config)
            theirs = flatten(weights.config.get("model", {}), "model.")
            flags = [
                f"--config.{key}={value}" for key, value in theirs.items() if ours.get(key, value) != value
            ]
            fixes = [f"They were made with {' '.join(flags)}."] if flags else []
            if to_train and self.config.init.strict:
                fixes.append("--config.init.strict=false loads whichever tensors fit.")
            raise UserError("\n".join([str(error), *fixes])) from error


def resolve(project: Project, options: Options) -> Job:
    """Builds the job. Its config is that of --config, the workdir, the branch or the weights, or demo."""
    workdir = Workdir(Path(options.workdir).expanduser()) if options.workdir else None
    resuming = workdir is not None and workdir.holds_run
    if workdir and resuming:
        _check_project(project, workdir.description().get("project", ""), str(workdir.path))
    # Once a branch has checkpoints of its own, the same command resumes it.
    started = workdir is not None and bool(Checkpoints(workdir.checkpoints).paths())
    branch = _branch(project, options.resume_from) if options.resume_from and not started else None

    given_weights = options.overrides.get("init.weights")
    if options.config:
        config, recipe = load_config(project, options.config), options.config
    elif workdir and resuming:
        config = saved_config(project, read_json(workdir.config_file), str(workdir.config_file))
        recipe = workdir.description().get("recipe", "")
        if 0 < config.train.stop_at_step <= workdir.summary().get("step", 0):
            config.train.stop_at_step = 0  # That stop has been made.
    elif branch:
        config, recipe = saved_config(project, branch.header["config"], str(branch.path)), "branch"
        config.train.stop_at_step = 0
    elif given_weights and options.mode not in ("train", "sweep"):
        weights = _read_weights(project, options, _absolute(given_weights))
        if not weights.project:
            raise UserError(f"{weights.origin} carries no config. Add the --config that fits these weights.")
        config, recipe = saved_config(project, weights.config, weights.origin), options.mode
    else:
        config, recipe = load_config(project, "demo"), "demo"

    for key, text in options.overrides.items():
        apply_override(config, key, text)
    check_shared(config)
    # A saved config has to work from any folder.
    paths = ("data.root", "data.cache_dir", "init.weights")
    config.update_from_flattened_dict({key: _absolute(config[key]) for key in paths})
    # A config's own weights may need a download, which help and profiling should not.
    needed = given_weights or not (options.help or options.mode == "profile")
    if config.init.weights and project.inherited_keys and needed:
        _inherit(project, options, config, workdir, branch)
    return Job(project, options, config, recipe, workdir, _device(options.device), branch)


def _inherit(
    project: Project, options: Options, config: ConfigDict, workdir: Workdir | None, branch: Checkpoint | None
) -> None:
    """Copies the project's inherited keys from init.weights, or from a run that has done so already."""
    earlier = branch.header["config"] if branch else {}
    if workdir and workdir.holds_run:
        earlier = read_json(workdir.config_file)
    if flatten(earlier).get("init.weights") != config.init.weights:
        earlier = _read_weights(project, options, config.init.weights).config
    taken = {
        key: value
        for key, value in flatten(earlier).items()
        if key in project.inherited_keys and key not in options.overrides and config[key] != value
    }
    config.update_from_flattened_dict(taken)
    if taken:
        _log.info("From init.weights: %s.", ", ".join(f"{key}={value}" for key, value in taken.items()))


def _absolute(location: str) -> str:
    if not location or location.startswith(HUB_PREFIX):
        return location
    return os.path.normpath(Path(location).expanduser().absolute())


def load_config(project: Project, name: str) -> ConfigDict:
    """A packaged config by name, or a user's .py file with `get_config()`, or a .json file of changes."""
    names = project.config_names()
    if name in names:
        return importlib.import_module(f"{project.configs.__name__}.{name}").get_config().lock()
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(
            f"--config={name} is neither a file nor a config's name.{suggest(path.stem, names)}\n"
            f"The configs are {', '.join(names)}."
        )
    config = project.defaults()
    if path.suffix == ".json":
        apply_saved(config, read_json(path), name, new_keys=False)
        return config
    try:
        own = runpy.run_path(str(path)).get("get_config", lambda: None)()
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        place = f"{name}, line {lines[-1]}" if lines else name
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error
    if not isinstance(own, ConfigDict):
        raise UserError(f"{name} must define get_config(), returning an ml_collections.ConfigDict.")
    apply_saved(config, own.to_dict(), name)
    return config


def saved_config(project: Project, saved: dict[str, Any], origin: str) -> ConfigDict:
    """A config that a run saved, with today's defaults for keys that were added since."""
    config = project.defaults()
    apply_saved(config, saved, origin)
    return config


def _check_project(project: Project, owner: str, origin: str) -> None:
    if owner and owner != project.name:
        raise UserError(f"{origin} belongs to the project {owner}, not to {project.name}.")


def _read_weights(project: Project, options: Options, location: str) -> Weights:
    weights = read_weights(location, options.weights, project.import_weights)
    _check_project(project, weights.project, weights.origin)
    return weights


def _branch(project: Project, location: str) -> Checkpoint:
    path = Path(location).expanduser()
    if path.is_file():
        checkpoint: Checkpoint | None = read_checkpoint(path)
    else:
        checkpoint = Checkpoints(Workdir(path).checkpoints).newest() or Checkpoints(path).newest()
    if checkpoint is None:
        raise UserError(f"--resume_from: {path} is neither a checkpoint nor a run that has one.")
    _check_project(project, checkpoint.header["project"], str(checkpoint.path))
    return checkpoint


def _device(name: str) -> torch.device:
    kind, _, number = name.partition(":")
    if kind == "cpu" or (kind in ("", "auto") and not torch.cuda.is_available()):
        return torch.device("cpu")
    if kind not in ("", "auto", "cuda") or not (number or "0").isdigit():
        raise UserError(f"--device is {name!r}, but must be cpu, cuda or cuda:N.")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(f"--device: there is no GPU cuda:{index} here ({torch.cuda.device_count()} found).")
    return torch.device("cuda", index)
