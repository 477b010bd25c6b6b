"""A task's initial state, and the parts of a state that training and inference use."""

import math
from fnmatch import fnmatchcase

import torch

from core import optim, rng
from core.errors import UserError
from core.model import Variables, initialize
from core.model.variables import overwrite
from core.state import State, to_device
from core.task import Recipe, Task
from core.train import precision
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


def init_state(
    task: Task, seed: int = 0, *, device: torch.device | str = "cpu", weights: Params | None = None
) -> State:
    """The state before the first step.

    Args:
        weights: Tensors to use in place of the initial parameters and buffers of the same names, such as a
            module's `state_dict()`. A name that the model lacks, or another shape, is refused.
    """
    made = initialize(task.blueprint, rng.key(seed, "init"))
    overwrite(task.blueprint, made, weights or {})
    params, buffers = made["params"], made["buffers"]
    average, trainable = task.recipe.average, {name: params[name] for name in trainable_names(task)}
    averaged = set(average.rule(params | buffers)) if average else set()

    def copy_averaged(group: Params) -> Params:
        inexact = {name: x for name, x in group.items() if x.is_floating_point() or x.is_complex()}
        return {name: x.clone() for name, x in inexact.items() if name in averaged}

    state: State = {
        "params": params,
        "buffers": buffers,
        "opt": optim.chain(clipping(task.recipe), task.optimizer).init(trainable),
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
