"""A task's initial state, and the parts of a state that training and inference use."""

import functools
import math
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from core import distributed, optim, rng, tree
from core.distributed.gathered import as_wholes
from core.distributed.shards import Cut
from core.errors import InvalidArgument, UserError, suggest
from core.isolation import isolated
from core.model import Variables, initialize
from core.model.variables import overwrite, under_own_names
from core.optim.rules import matches_any
from core.state import State, to_device
from core.task import Task
from core.torch_internals import outside_transforms, own_buffers
from core.train import precision
from core.train.layout import Layout, gathered_cuts, layout_of
from core.tree import Params, Tree


def init_state(
    task: Task, seed: int = 0, *, device: torch.device | str = "cpu", weights: Params | None = None
) -> State:
    """The state before the first step.

    Args:
        seed: The root of all randomness: initial weights, data order, augmentation and dropout.
        weights: Tensors to use in place of the initial parameters and buffers of the same names, such as a
            module's `state_dict()`. Missing keys keep their initial values. An unexpected key, or another
            shape, is refused. A sharded tensor is given whole.
    """
    if weights and tree.is_traced():
        raise InvalidArgument(
            "init_state copies its weights. Under torch.func, put them in the state after it."
        )
    recipe = task.recipe
    names = trainable_names(task)
    layout = layout_of(task, names)
    variables = _initial_variables(task, layout, seed, weights or {})
    params = variables["params"]
    buffers = variables["buffers"]
    averaged = set(recipe.average.rule(params | buffers)) if recipe.average else set()
    _check_sampled(task, params, averaged)
    for name, axis, _ in task.sampled:  # Each slice that a step may choose is made contiguous in memory.
        params[name] = params[name].movedim(axis, 0).contiguous().movedim(0, axis)
    trainable = {name: params[name] for name in names}
    clipping = [optim.clip_by_global_norm(recipe.clip_norm, recipe.clipped)] if recipe.clip_norm else []
    optimizer = optim.chain(*clipping, task.optimizer)

    state: State = {
        "params": params,
        "buffers": buffers,
        "opt": optimizer.init(own_parts(trainable, layout.moments)),
        "ema": {"params": _initial_ema(trainable, averaged), "buffers": _initial_ema(buffers, averaged)},
        "loss_scale": precision.init_loss_scale(precision.resolve(recipe.precision, torch.device(device))),
        "extras": _initial_extras(task, seed),
        "seed": torch.tensor(seed),
        "step": torch.tensor(0),
        "batches": torch.tensor(0),
        "epoch": torch.tensor(0),
        "skipped": torch.tensor(0),
        "bad_steps": torch.tensor(0),
        "epoch_loss": {name: torch.tensor(0.0, dtype=torch.float64) for name in ("total", "size")},
        "best": {best.name: torch.tensor(-math.inf, dtype=torch.float64) for best in task.best},
        "patience": {"step": torch.tensor(0), "waited": torch.tensor(0)} if recipe.patience else {},
    }
    return to_device(state, device)


def inference_variables(task: Task, state: State) -> Variables:
    """The variables to evaluate and save: the EMA's if the recipe keeps one for that, else the live ones."""
    ema = task.recipe.average
    averaged = state["ema"] if ema and ema.for_inference else {"params": {}, "buffers": {}}
    return {
        "params": as_wholes(state["params"] | averaged["params"], gathered_cuts(task)),
        "buffers": state["buffers"] | averaged["buffers"],
    }


def frozen_names(task: Task) -> set[str]:
    """The parameters that `Recipe.freeze` matches. A tied one may be matched under any of its names."""
    blueprint = task.blueprint
    by_alias = {}
    for alias, name in blueprint.names.items():
        if name in blueprint.params:
            by_alias[alias] = blueprint.params[name]
    return {blueprint.names[alias] for alias in optim.matching(*task.recipe.freeze)(by_alias)}


def trainable_names(task: Task) -> list[str]:
    """The parameters that neither the recipe nor their own `requires_grad` freezes."""
    frozen = frozen_names(task)
    names = [name for name in task.blueprint.trainable if name not in frozen]
    if not names:
        raise UserError(f"train.freeze={task.recipe.freeze} leaves no parameter to train.")
    return names


def frozen_norm_layers(task: Task) -> list[str]:
    """The names of the norm layers that `Recipe.freeze_statistics` keeps in evaluation mode.

    They are those whose parameters the recipe freezes or, having none, whose statistics its patterns match.
    """
    if not task.recipe.freeze_statistics:
        return []
    blueprint = task.blueprint
    frozen = frozen_names(task)
    trainable = set(trainable_names(task))
    paths = []
    for path, layer in blueprint.module.named_modules(remove_duplicate=False):
        if "running_mean" not in own_buffers(layer):
            continue
        prefix = f"{path}." if path else ""
        layer_params = {blueprint.names[prefix + name] for name, _ in layer.named_parameters(recurse=False)}
        if layer_params & trainable:
            continue
        if layer_params & frozen or matches_any(f"{prefix}running_mean", task.recipe.freeze):
            paths.append(path)
    return paths


def own_parts(tensors: Params, cuts: Mapping[str, Cut]) -> Params:
    """The tensors, with a view of this process's shard for each that is in `cuts` and is still whole."""
    shards = {}
    for name, cut in cuts.items():
        if name in tensors and cut.is_whole(tensors[name]):
            shards[name] = cut.of(tensors[name])
    return tensors | shards


@outside_transforms()
def _initial_variables(task: Task, layout: Layout, seed: int, weights: Params) -> Variables:
    """The constructor's parameters and buffers, overwritten by `weights`."""

    def own_shard(name: str, whole: Tensor) -> Tensor:
        cut = layout.params[name]
        draws = [each.initial for each in task.sharded if each.initial and fnmatchcase(name, each.pattern)]
        return draws[-1](whole.shape, distributed.own_range(cut.size)) if draws else cut.of(whole)

    parts = {name: functools.partial(own_shard, name) for name in layout.params}
    variables = initialize(task.blueprint, rng.key(seed, "init"), parts)
    given = own_parts(under_own_names(task.blueprint, weights), layout.params)
    overwrite(task.blueprint, variables, given)
    return variables


@outside_transforms()
def _initial_extras(task: Task, seed: int) -> Tree:
    key = rng.key(seed, "extras")
    with isolated(key, None, task.blueprint.default_dtype):
        return task.extras(key) if task.extras else {}


def _check_sampled(task: Task, params: Params, averaged: Collection[str]) -> None:
    for sampled in task.sampled:
        name = sampled.name
        if name not in params:
            raise UserError(f"Task.sampled names {name}, which is no parameter.{suggest(name, params)}")
        if name in averaged:
            raise UserError(f"{name} is sampled, so it cannot be averaged. Leave it out of Average.rule.")


def _initial_ema(tensors: Params, averaged: Collection[str]) -> Params:
    """Copies of the `averaged` tensors. Integers cannot be averaged, and are left out."""
    return {
        name: x.clone()
        for name, x in tensors.items()
        if name in averaged and (x.is_floating_point() or x.is_complex())
    }
