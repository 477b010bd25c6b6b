"""Checks to point at any `Task`. Each raises an AssertionError that says what is wrong.

def test_my_task():
    core.testing.check_task(build(smoke.get_config()))
"""

import dataclasses
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from core import optim, rng, tree
from core.data import Batch
from core.errors import abridge
from core.state import replace, to_device
from core.task import Task
from core.train import init_state, make_gradient_fn, make_train_step
from core.tree import Tree

__all__ = [
    "assert_identical",
    "check_determinism",
    "check_gradients",
    "check_no_host_sync",
    "check_overfits",
    "check_purity",
    "check_task",
]


def _require(condition: object, message: str) -> None:
    if not condition:  # Not `assert`, which `python -O` removes.
        raise AssertionError(message)


def assert_identical(actual: Tree, expected: Tree, what: str = "The trees differ") -> None:
    """Two nested dicts of tensors have the same paths, dtypes, shapes and bits."""

    def bits(nested: Tree) -> dict[str, Any]:
        return {
            path: (
                x.dtype,
                x.shape,
                x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes(),
            )
            for path, x in tree.flatten(nested).items()
        }

    ours, theirs = bits(actual), bits(expected)
    differing = [path for path in ours | theirs if ours.get(path) != theirs.get(path)]
    _require(not differing, f"{what} at {abridge(differing)}.")


def _generators() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state()
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": (numpy_state[1].tolist(), numpy_state[2]),
        "random": random.getstate(),
    }


def check_purity(task: Task, batch: Batch | None = None) -> None:
    """A step changes neither its state, nor its batch, nor any global generator."""
    arguments = {"state": init_state(task), "batch": batch or task.example_batch()}
    copies, generators = tree.map_leaves(torch.clone, arguments), _generators()
    make_train_step(task)(arguments["state"], arguments["batch"])  # type: ignore[arg-type]
    assert_identical(arguments, copies, "The step changed its arguments")
    for name, now in _generators().items():
        _require(
            now == generators[name], f"The step drew from {name}'s global generator. Use the context's keys."
        )


def check_determinism(task: Task, batch: Batch | None = None, steps: int = 2) -> None:
    """Equal seeds and batches give equal states and metrics, whatever has run before."""
    batch, step = batch or task.example_batch(), make_train_step(task)
    runs = []
    for attempt in range(2):
        with rng.seeded(rng.key(attempt)):
            state, history = init_state(task), {}
            for number in range(steps):
                state, history[f"step {number}"] = step(state, batch)
        runs.append({"state": state, "metrics": history})
    assert_identical(runs[0], runs[1], "Two runs with one seed differ")


def check_gradients(task: Task, batch: Batch | None = None, may_be_zero: Sequence[str] = ()) -> None:
    """Every trainable parameter gets a finite gradient that is not all zero.

    Args:
        may_be_zero: Patterns of parameters whose true gradient is zero, such as a bias before batch norm.
    """
    state = replace(init_state(task), loss_scale={})
    with rng.seeded(rng.key(0)):
        grads = make_gradient_fn(task)(state, [batch or task.example_batch()]).grads
    broken = [name for name, grad in grads.items() if not grad.isfinite().all()]
    _require(not broken, f"The gradient is not finite for {abridge(broken)}.")
    excused = optim.matching(*may_be_zero)(grads)
    unused = [name for name, grad in grads.items() if not grad.any() and name not in excused]
    _require(not unused, f"No gradient reaches {abridge(unused)}. Use, freeze or remove them.")


def check_overfits(
    task: Task, batch: Batch | None = None, *, steps: int = 200, lr: float = 3e-3, ratio: float = 0.2
) -> None:
    """Adam brings the loss on one batch below `ratio` times its first value.

    The clock stands still, so that augmentation and masks repeat. The task's own optimiser is not
    used, because its warm-up may outlast the check.
    """
    task = dataclasses.replace(task, optimizer=optim.adam(lr))
    batch, step = batch or task.example_batch(size=min(8, task.recipe.batch_size)), make_train_step(task)
    state, losses = init_state(task), []
    for _ in range(steps):
        new_state, metrics = step(state, batch)
        state = replace(new_state, step=state["step"], batches=state["batches"])
        losses.append(float(metrics["loss"]))
        if losses[-1] < ratio * losses[0]:
            return
    raise AssertionError(
        f"{steps} steps on one batch took the loss from {losses[0]:.4g} to {losses[-1]:.4g}."
    )


def check_no_host_sync(task: Task, batch: Batch | None = None) -> None:
    """A step reads no tensor's value on the host, which would stall a GPU.

    It runs on the meta device, where tensors have no values, so it needs no GPU.
    """
    task = dataclasses.replace(
        task, recipe=dataclasses.replace(task.recipe, precision="float32", compile=False)
    )
    on_meta = {name: value.to("meta") for name, value in (batch or task.example_batch()).items()}
    try:
        make_train_step(task)(to_device(init_state(task), "meta"), on_meta)
    except RuntimeError as error:
        raise AssertionError(
            f"The step needs a tensor's value, or a tensor on the wrong device: {error}"
        ) from error


def check_task(task: Task, batch: Batch | None = None) -> None:
    """All of the checks, with their defaults."""
    for check in (check_purity, check_determinism, check_gradients, check_no_host_sync, check_overfits):
        check(task, batch)
