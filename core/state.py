"""The training state: everything that affects training, as a nested dict of tensors."""

from typing import Any, TypedDict, cast

import torch
from torch import Tensor

from core import host_copies, tree
from core.model import Variables
from core.optim.applying import without_missed
from core.tree import Params, Tree

__all__ = ["State", "replace"]

_HOST_ENTRIES = ("seed", "step", "batches", "epoch", "best", "patience")


class State(TypedDict):
    """Treat it as immutable: the step returns a new one, which may share tensors with the old.

    Attributes:
        params: All parameters, frozen ones included.
        buffers: Batch norm statistics and the like.
        opt: The optimiser's state and hyperparameters.
        ema: The exponential moving average of the variables; both dicts are empty without one.
        loss_scale: float16's "scale" and "good_steps"; empty at other precisions.
        extras: The project's own tensors, from `Task.extras`.
        seed: The root of every key.
        step: Steps taken, skipped ones included.
        batches: Micro-batches consumed, which is the position in the data.
        epoch: Epochs that are over, with their evaluation and hook.
        skipped: Steps whose update was skipped, for a non-finite loss or gradient.
        bad_steps: How many of the latest steps in a row were skipped, apart from float16's routine overflows.
        epoch_loss: "total" and "size" of the loss so far in this epoch.
        best: The best score so far for each of the task's `Best`, signed so that higher is better.
        patience: The "step" of the last evaluation, and how many in a row had not improved by then, as
            "waited". It is empty without `Recipe.patience`.
    """

    params: Params
    buffers: Params
    opt: Tree
    ema: Variables
    loss_scale: Params
    extras: Tree
    seed: Tensor
    step: Tensor
    batches: Tensor
    epoch: Tensor
    skipped: Tensor
    bad_steps: Tensor
    epoch_loss: Params
    best: Params
    patience: Params


def replace(state: State, **changes: Any) -> State:
    """A copy of the state with some entries changed."""
    return cast(State, {**state, **changes})


def device_of(state: State) -> torch.device:
    """Where the parameters are."""
    return next(iter(state["params"].values())).device


def to_device(state: State, device: torch.device | str) -> State:
    """Moves the state. The counters stay on the host, where the loop reads them without waiting."""
    moving = {name: value for name, value in state.items() if name not in _HOST_ENTRIES}
    return replace(state, **tree.map_leaves(lambda leaf: moved(leaf, device), moving))


def moved(leaf: Tensor, device: torch.device | str) -> Tensor:
    """A tensor of the state on a device. The host remembers scalars, for the hyperparameters among them."""
    on_device = leaf.to(device)
    if leaf.ndim == 0:
        host_copies.remember(on_device, leaf)
    return on_device


def check_same_structure(old: State, new: State, culprit: str) -> None:
    """Raises a `ValueError` if the state has grown or changed a shape, which no checkpoint could restore."""

    def structure(state: State) -> set[tuple[str, torch.Size, torch.dtype]]:
        # A count of missed updates appears when it is first needed, and checkpoints allow for that.
        leaves = tree.flatten(replace(state, opt=without_missed(state["opt"])))
        return {(path, x.shape, x.dtype) for path, x in leaves.items()}

    changed = sorted({path for path, _, _ in structure(old) ^ structure(new)})
    if changed:
        raise ValueError(f"{culprit} changed the state's structure at {changed}. Preallocate in Task.extras.")
