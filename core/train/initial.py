"""A task's initial state, and the parts of a state that training and inference use."""

import functools
import math
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from core import distributed, optim, rng
from core.distributed.shards import Cut
from core.errors import UserError, suggest
from core.model import Variables, initialize
from core.model.variables import overwrite, under_own_names
from core.state import State, to_device
from core.task import Recipe, Task
from core.train import precision
from core.train.layout import Layout, layout_of
from core.train.sampled import by_slices
from core.tree import Params


def frozen_names(task: Task) -> set[str]:
    """The parameters that `Recipe.freeze` matches, under any of their names."""
    blueprint = task.blueprint
    aliases = {alias: blueprint.params[n] for alias, n in blueprint.names.items() if n in blueprint.params}
    return {blueprint.names[alias] for alias in optim.matching(*task.recipe.freeze)(aliases)}


def trainable_names(task: Task) -> list[str]:
    """The parameters that neither the recipe nor their own `requires_grad` freezes."""
    frozen = frozen_names(task)
    names = [name for name in task.blueprint.trainable if name not in frozen]
    if not names:
        raise UserError(f"train.freeze={task.recipe.freeze} leaves no parameter to train.")
    return names


def settled_layers(task: Task) -> list[str]:
    """The norm layers that `Recipe.freeze_statistics` keeps in evaluation mode.

    They are those whose parameters the recipe freezes or, having none, whose statistics its patterns match.
    """
    if not task.recipe.freeze_statistics:
        return []
    blueprint, frozen, trainable = task.blueprint, frozen_names(task), set(trainable_names(task))
    settled = []
    for path, layer in blueprint.module.named_modules(remove_duplicate=False):
        if "running_mean" not in layer._buffers:
            continue
        prefix = f"{path}." if path else ""
        own = {blueprint.names[prefix + name] for name, _ in layer.named_parameters(recurse=False)}
        matched = any(fnmatchcase(f"{prefix}running_mean", pattern) for pattern in task.recipe.freeze)
        if (matched or own & frozen) and not own & trainable:
            settled.append(path)
    return settled


def clipping(recipe: Recipe) -> optim.Transform:
    """What the gradients pass through before the task's optimiser."""
    return optim.clip_by_global_norm(recipe.clip_norm, recipe.clipped) if recipe.clip_norm else optim.chain()


def own_parts(tensors: Params, cuts: Mapping[str, Cut]) -> Params:
    """The tensors, with a view of this process's part for each that is in `cuts` and is whole."""
    whole = {
        n: cut for n, cut in cuts.items() if n in tensors and tensors[n].shape[cut.axis :][:1] == (cut.size,)
    }
    return tensors | {name: cut.of(tensors[name]) for name, cut in whole.items()}


def _first_parts(task: Task, layout: Layout) -> dict[str, Callable[[Tensor], Tensor]]:
    """For each sharded parameter: the constructor's tensor → this process's first values."""
    parts: dict[str, Callable[[Tensor], Tensor]] = {name: cut.of for name, cut in layout.params.items()}
    for pattern, _, initial in task.sharded:
        for name, cut in layout.params.items():
            if initial and fnmatchcase(name, pattern):
                parts[name] = functools.partial(_drawn, initial, distributed.own_range(cut.size))
    return parts


def _drawn(initial: Callable[[torch.Size, range], Tensor], part: range, whole: Tensor) -> Tensor:
    return initial(whole.shape, part)


def init_state(
    task: Task, seed: int = 0, *, device: torch.device | str = "cpu", weights: Params | None = None
) -> State:
    """The state before the first step.

    Args:
        weights: Tensors to use in place of the initial parameters and buffers of the same names, such as a
            module's `state_dict()`. A name that the model lacks, or another shape, is refused. A sharded
            one is given whole.
    """
    layout = layout_of(task, trainable_names(task))
    made = initialize(task.blueprint, rng.key(seed, "init"), _first_parts(task, layout))
    given = own_parts(under_own_names(task.blueprint, weights or {}), layout.params)
    overwrite(task.blueprint, made, given)
    params, buffers, average = made["params"], made["buffers"], task.recipe.average
    averaged = set(average.rule(params | buffers)) if average else set()
    for each in task.sampled:
        if each.name not in params:
            raise UserError(
                f"Task.sampled names {each.name}, which is no parameter.{suggest(each.name, params)}"
            )
        if each.name in averaged:
            raise UserError(
                f"{each.name} is sampled, so it cannot be averaged. Leave it out of Average.rule."
            )
        params[each.name] = by_slices(params[each.name], each.axis)
    trainable = {name: params[name] for name in trainable_names(task)}
    optimizer = optim.chain(clipping(task.recipe), task.optimizer)

    def copy_averaged(group: Params) -> Params:
        inexact = {name: x for name, x in group.items() if x.is_floating_point() or x.is_complex()}
        return {name: x.clone() for name, x in inexact.items() if name in averaged}

    state: State = {
        "params": params,
        "buffers": buffers,
        "opt": optimizer.init(own_parts(trainable, layout.moments)),
        "ema": {"params": copy_averaged(trainable), "buffers": copy_averaged(buffers)},
        "loss_scale": precision.init_loss_scale(
            precision.resolve(task.recipe.precision, torch.device(device))
        ),
        "extras": task.extras(rng.key(seed, "extras")) if task.extras else {},
        "seed": torch.tensor(seed),
        "step": torch.tensor(0),
        "batches": torch.tensor(0),
        "epoch": torch.tensor(0),
        "skipped": torch.tensor(0),
        "bad_steps": torch.tensor(0),
        "epoch_loss": {name: torch.tensor(0.0, dtype=torch.float64) for name in ("total", "size")},
        "best": {best.name: torch.tensor(-math.inf, dtype=torch.float64) for best in task.best},
        "patience": {"step": torch.tensor(0), "waited": torch.tensor(0)} if task.recipe.patience else {},
    }
    return to_device(state, device)


def inference_variables(task: Task, state: State) -> Variables:
    """The variables to evaluate and save: the averaged ones, where the recipe keeps them for that."""
    average = task.recipe.average
    if average is None or not average.for_inference:
        return {"params": state["params"], "buffers": state["buffers"]}
    return {
        "params": state["params"] | state["ema"]["params"],
        "buffers": state["buffers"] | state["ema"]["buffers"],
    }
