"""A request, resolved: its plan, with the project, workdir and device that will carry it out."""

import dataclasses
import functools
import inspect
import logging
import os
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from ml_collections import ConfigDict

from core import distributed
from core.backbones import hub
from core.backbones.describing import remembering
from core.config import flatten
from core.data import Spec
from core.errors import UserError
from core.launch import code_labels
from core.launch.config_choice import Lookups
from core.launch.config_files import load_config
from core.launch.modes import MODES
from core.launch.plan import Plan, decide
from core.launch.project import Project
from core.launch.request import Request
from core.model.variables import under_own_names
from core.paths import user_path
from core.reporting.machine import provenance
from core.storage import Header, Weights, Workdir, read_weights
from core.storage.records import Provenance
from core.storage.weights import fit_weights
from core.storage.workdir_contents import WorkdirContents, find_checkpoint, survey
from core.task import Task
from core.tree import Params

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    """One command, ready to be carried out. Making it writes nothing.

    Attributes:
        contents: What the plan was made from.
        workdir: None if the command is to make a new one.
    """

    project: Project
    request: Request
    contents: WorkdirContents
    plan: Plan
    workdir: Workdir | None
    device: torch.device

    @property
    def config(self) -> ConfigDict:
        return self.plan.config

    def announce(self) -> None:
        """Logs how the request was read."""
        for note in self.plan.notes:
            _log.info("%s", note)
        for warning in self.plan.warnings:
            _log.warning("%s", warning)

    def make_workdir(self) -> Workdir:
        """The workdir, created if need be. Call this once the command is known to be sound."""
        if self.workdir is None:
            label = f"{self.project.name}-{Path(self.plan.description['recipe']).stem}"
            return distributed.from_main(lambda: Workdir.new(label))
        self.workdir.create()
        return self.workdir

    @property
    def saved_header(self) -> Header:
        """That of the checkpoint that training goes on from, or of the run that has finished; or empty."""
        saved = self.contents.trained or self.plan.source
        return saved.header if saved else {}

    def build(self, spec: Spec | None) -> Task:
        """The project's task. A run that has begun keeps the pretrained architectures that it began with."""
        with remembering(self.saved_header.get("spec")):
            task = self.project.build(self.config, spec)
        # A stored run that began to accumulate such a loss, before that was refused, goes on so.
        has_accumulated = self.contents.trained and task.whole_batches and task.recipe.accumulate != 1
        return dataclasses.replace(task, whole_batches=False) if has_accumulated else task

    def provenance(self) -> Provenance:
        """Versions, hardware and the project's commit."""
        code = self.project.configs or code_labels.unwrapped(self.project.defaults)
        return provenance(Path(inspect.getfile(code)), self.device)

    def read_weights(self, location: str) -> Weights:
        """The weights at a location, which must be this project's or importable by it."""
        return _read_weights(self.project, self.request, location)

    def trained_weights(self) -> Weights:
        """What eval, predict, export and audit use."""
        name = flatten(self.config).get(self.project.backbone_key, "")
        if not self.plan.weights and hub.is_pretrained(name):
            _log.warning("No run or init.weights is given, so this is %s with its own head.", name)
            snapshot = hub.fetch_configs(name)
            return self.read_weights(str(hub.fetch_weights(snapshot.location, snapshot.revision)))
        if not self.plan.weights:
            missing = f"{self.workdir.path} holds no run. " if self.workdir else ""
            raise UserError(
                f"{missing}--mode={self.request.mode} needs weights: "
                "give a run's --workdir, or --config.init.weights."
            )
        return self.read_weights(self.plan.weights)

    def fit_weights(self, task: Task, weights: Weights, *, to_train: bool) -> Params:
        """The tensors to load into the task's model. Only training may leave any as initialised."""
        model = {"model": code_labels.label(self.project, task.model)}
        difference = code_labels.mismatch(weights.code, model)
        if difference and not to_train:
            raise UserError(
                f"{weights.origin} is of another model: {difference}. Use the program that made it."
            )
        blueprint = task.blueprint
        shapes = blueprint.shapes()
        tensors = task.adapt(weights) if to_train and task.adapt else weights.tensors
        unsaved = {name: tensor for name, tensor in weights.unsaved.items() if name in blueprint.names}
        may_be_missing: tuple[str, ...] = ()
        if to_train:
            names = shapes["params"] | shapes["buffers"]
            uncovered = [name for name in names if not fnmatchcase(name, weights.covers)]
            may_be_missing = (*task.fresh, *uncovered)
        try:
            return fit_weights(
                under_own_names(blueprint, unsaved | tensors),
                shapes,
                weights.origin,
                fresh=may_be_missing,
                spare=task.spare,
                strict=self.config.init.strict or not to_train,
                optional=blueprint.unsaved,
            )
        except UserError as error:
            raise UserError("\n".join([str(error), *self._ways_to_fit(weights, to_train)])) from error

    def _ways_to_fit(self, weights: Weights, to_train: bool) -> list[str]:
        ours = flatten(self.config)
        theirs = flatten(weights.config.get("model", {}), "model.")
        flags = [f"--config.{key}={value}" for key, value in theirs.items() if ours.get(key, value) != value]
        ways = [f"They were made with {' '.join(flags)}."] if flags else []
        if to_train and self.config.init.strict:
            ways.append("--config.init.strict=false loads whichever tensors fit.")
        return ways


def resolve(project: Project, request: Request) -> Job:
    """Reads the workdir, and decides what to do."""
    workdir = Workdir(user_path(request.workdir)) if request.workdir else None
    goes_on = request.mode == "train" or MODES[request.mode].replays
    contents = survey(workdir, verify=goes_on) if workdir else WorkdirContents()
    read_once = functools.cache(functools.partial(_read_weights, project, request))
    lookups = Lookups(functools.partial(load_config, project), find_checkpoint, read_once)
    plan = decide(project, request, contents, lookups)
    return Job(project, request, contents, plan, workdir, _device(request.device))


def _read_weights(project: Project, request: Request, location: str) -> Weights:
    weights = read_weights(location, request.weights, project.import_weights)
    project.check_owns(weights.project, weights.origin)
    return weights


def _device(name: str) -> torch.device:
    kind, _, number = name.partition(":")
    if kind == "cpu" or (kind in ("", "auto") and not torch.cuda.is_available()):
        return torch.device("cpu")
    if kind not in ("", "auto", "cuda") or not (number or "0").isdigit():
        raise UserError(f"--device is {name!r}, but must be cpu, cuda or cuda:N.")
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    found = torch.cuda.device_count()
    if number and processes > 1:
        raise UserError(
            f"--device={name} would put all {processes} processes on one GPU. Give --device=cuda, and choose "
            "the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if processes > found > 0:
        raise UserError(
            f"{processes} processes need a GPU each, but there are {found}. Set --nproc-per-node={found}."
        )
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= found:
        advice = f" Set --nproc-per-node={found}." if found and not number else ""
        raise UserError(f"--device: there is no GPU cuda:{index} here ({found} found).{advice}")
    return torch.device("cuda", index)
