"""A task's initial state, and the parts of a state that training and inference use."""

import math

import torch

from core import optim, rng
from core.errors import UserError
from core.model import Skeleton, Variables, initialize
from core.state import State, to_device
from core.task import Recipe, Task
from core.train import precision
from core.tree import Params


def trainable_names(task: Task) -> list[str]:
    """The parameters that neither the recipe nor their own `requires_grad` freezes."""
    params: Params = dict(Skeleton(task.model, training=False).module.named_parameters())
    frozen = set(optim.matching(*task.recipe.freeze)(params))
    names = [name for name, param in params.items() if param.requires_grad and name not in frozen]
    if not names:
        raise UserError(f"train.freeze={task.recipe.freeze} leaves no parameter to train.")
    return names


def clipping(recipe: Recipe) -> optim.Transform:
    """What the gradients pass through before the task's optimiser."""
    return optim.clip_by_global_norm(recipe.clip_norm, recipe.clipped) if recipe.clip_norm else optim.chain()


def init_state(
    task: Task, seed: int = 0, *, device: torch.device | str = "cpu", weights: Params | None = None
) -> State:
    """The state before the first step.

    Args:
        weights: Tensors to use in place of the initial parameters and buffers of the same names.
    """
    made = initialize(task.model, rng.key(seed, "init"))
    given = weights or {}
    params, buffers = (
        {name: tensor.copy_(given[name]) if name in given else tensor for name, tensor in group.items()}
        for group in (made["params"], made["buffers"])
    )
    average, trainable = task.recipe.average, {name: params[name] for name in trainable_names(task)}
    averaged = set(average.rule(params | buffers)) if average else set()

    def copy_averaged(group: Params) -> Params:
        return {name: x.clone() for name, x in group.items() if name in averaged and x.is_floating_point()}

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
