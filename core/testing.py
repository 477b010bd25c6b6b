"""Checks to point at any `Task`. Each raises an AssertionError that says what is wrong.

A test is one line: `core.testing.check_task(build(smoke.get_config()))`. Every check uses the task's
`example_batch` unless it is given a `batch`.
"""

import dataclasses
import logging
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from core import optim, rng, tree
from core.data import Batch
from core.errors import abridge
from core.model import materialize
from core.model.building import tensors_of
from core.optim import torch_optimizers
from core.state import State, replace, to_device
from core.task import Task
from core.train import init_state, make_gradient_fn, make_train_step
from core.train.initial import frozen_norm_layers, trainable_names
from core.train.objective import prepare, split_result
from core.train.step import dropout_key
from core.tree import Tree

__all__ = ["check_matches_torch", "check_task"]

_log = logging.getLogger(__name__)
_TORCH = Path(torch.__file__).parent
_CORE = Path(__file__).parent
# The SGD of `check_matches_torch`.
_LR = 0.01
_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.1


class _LibraryWaits(AssertionError):
    """The code that reads a value on the host is an installed library's."""


def _require(condition: object, message: str) -> None:
    if not condition:  # Not `assert`, which `python -O` removes.
        raise AssertionError(message)


def assert_identical(actual: Tree, expected: Tree, what: str = "The trees differ") -> None:
    """Two nested dicts of tensors have the same paths, dtypes, shapes and bits."""
    ours = {path: _exact_form(x) for path, x in tree.flatten(actual).items()}
    theirs = {path: _exact_form(x) for path, x in tree.flatten(expected).items()}
    differing = [path for path in ours | theirs if ours.get(path) != theirs.get(path)]
    _require(not differing, f"{what} at {abridge(differing)}.")


def _exact_form(x: Tensor) -> tuple[torch.dtype, torch.Size, bytes]:
    raw = x.detach().cpu().reshape(-1).contiguous().view(torch.uint8)
    return x.dtype, x.shape, raw.numpy().tobytes()


def _generator_states() -> dict[str, object]:
    return {"torch": torch.get_rng_state().tolist()} | rng.library_states()


def check_purity(task: Task, batch: Batch | None = None) -> None:
    """A step changes neither its state nor its batch, and leaves the global generators as it found them."""
    state = init_state(task)
    batch = batch or task.example_batch()
    arguments = {"state": state, "batch": batch}
    copies = tree.map_leaves(torch.clone, arguments)
    generators = _generator_states()
    make_train_step(task)(state, batch)
    assert_identical(arguments, copies, "The step changed its arguments")
    for name, now in _generator_states().items():
        if now != generators[name]:
            raise AssertionError(f"The step drew from {name}'s global generator. Use the context's keys.")


def check_determinism(task: Task, batch: Batch | None = None, steps: int = 2) -> None:
    """Equal seeds and batches give equal states and metrics, whatever has run before."""
    batch = batch or task.example_batch()
    step = make_train_step(task)
    runs = []
    for attempt in range(2):
        with rng.seeded(rng.key(attempt)):  # Torch's generator differs, and must not matter.
            state = init_state(task)
            history = {}
            for number in range(steps):
                state, history[f"step {number}"] = step(state, batch)
        runs.append({"state": state, "metrics": history})
    assert_identical(runs[0], runs[1], "Two runs with one seed differ")


def check_matches_torch(
    task: Task, batch: Batch | None = None, steps: int = 3, tolerance: float = 1e-3
) -> None:
    """The step gives the parameters and buffers that the module reaches in plain torch.

    Both sides take clipped steps of SGD with momentum and decay, in full precision, on the task's loss. A
    step of the task's own has no counterpart in torch, and is left out.

    Args:
        tolerance: How far a tensor may be from torch's, relative to how far torch has moved it.
    """
    recipe = dataclasses.replace(
        task.recipe, precision="float32", compile=False, clip_norm=1.0, clipped=optim.everything
    )
    plain_sgd = optim.sgd(_LR, momentum=_MOMENTUM, weight_decay=_WEIGHT_DECAY)
    task = dataclasses.replace(task, recipe=recipe, optimizer=plain_sgd, make_step=None, sampled=())
    start = init_state(task)
    step = make_train_step(task)
    module = _plain_module(task, start)
    trainable = [param for param in module.parameters() if param.requires_grad]
    optimizer = torch.optim.SGD(trainable, _LR, momentum=_MOMENTUM, weight_decay=_WEIGHT_DECAY)

    state = start
    for number in range(steps):
        given = batch or task.example_batch(number)
        key = dropout_key(state)
        with rng.seeded(key), rng.seeded_libraries(key):
            _plain_step(task, module, optimizer, state, given)
        state, _ = step(state, given)

    first = start["params"] | start["buffers"]
    ours = state["params"] | state["buffers"]
    theirs = {name: x.detach() for name, x in tensors_of(module).items()}
    # A cache that the module has regrown has another shape, and shows in the parameters if it matters.
    shared = [name for name in ours if name in theirs and theirs[name].shape == ours[name].shape]
    differing = [name for name in shared if not _is_near(ours[name], theirs[name], first[name], tolerance)]
    _require(not differing, f"After {steps} steps, {abridge(differing)} differ from plain torch's.")


def _plain_module(task: Task, state: State) -> nn.Module:
    """An ordinary module in training mode with the state's weights, frozen as the recipe has it."""
    module = materialize(task.blueprint, state).train()
    for name in frozen_norm_layers(task):
        module.get_submodule(name).eval()
    trainable = set(trainable_names(task))
    for name, param in module.named_parameters():
        param.requires_grad_(name in trainable)
    return module


def _plain_step(
    task: Task, module: nn.Module, optimizer: torch.optim.SGD, state: State, batch: Batch
) -> None:
    """An update in place. The state supplies the loss's context alone."""
    batch, context = prepare(task, state, batch)
    for name, slot in task.blueprint.slots(context.keys).items():
        module.get_buffer(name).data = slot
    optimizer.zero_grad()
    terms, _ = split_result(task.loss(module, batch, context), context.extras)
    terms["loss"].mean().backward()
    for param in module.parameters():
        if param.grad is not None:
            param.grad = param.grad.to_dense()  # torch neither clips nor decays a sparse gradient.
    nn.utils.clip_grad_norm_(module.parameters(), task.recipe.clip_norm)
    optimizer.step()


def _is_near(ours: Tensor, theirs: Tensor, first: Tensor, tolerance: float) -> bool:
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return torch.equal(ours, theirs)
    finite = theirs.isfinite()  # A mask may hold −∞.
    ours = ours[finite]
    theirs = theirs[finite]
    first = first[finite].nan_to_num(0, 0, 0)
    # A value that is truly zero, such as the mean of a centred input, is rounding noise in each element.
    rounding = 1e-6 * theirs.norm() + 1e-7 * theirs.numel() ** 0.5
    distance_moved = (theirs - first).norm()
    return bool((ours - theirs).norm() <= tolerance * distance_moved + rounding)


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
    task = dataclasses.replace(task, optimizer=optim.adam(lr), make_step=None)
    batch = batch or task.example_batch(size=min(8, task.recipe.batch_size))
    step = make_train_step(task)
    state = init_state(task)
    losses: list[float] = []
    for _ in range(steps):
        new_state, metrics = step(state, batch)
        state = replace(new_state, step=state["step"], batches=state["batches"])
        losses.append(float(metrics["loss"]))
        if losses[-1] < ratio * losses[0]:
            return
    first, last = losses[0], losses[-1]
    raise AssertionError(f"{steps} steps on one batch took the loss from {first:.4g} to {last:.4g}.")


def check_no_host_sync(task: Task, batch: Batch | None = None) -> None:
    """A step reads no tensor's value on the host, which would stall a GPU.

    It runs on the meta device, where tensors have no values, so it needs no GPU.
    """
    recipe = dataclasses.replace(task.recipe, precision="float32", compile=False)
    task = dataclasses.replace(task, recipe=recipe)
    batch = batch or task.example_batch()
    on_meta = {name: value.to("meta") for name, value in batch.items()}
    try:
        make_train_step(task)(to_device(init_state(task), "meta"), on_meta)
    except RuntimeError as error:
        # The last frame that is neither torch's own nor a function mode's.
        frames = [x for x in traceback.extract_tb(error.__traceback__) if x.name != "__torch_function__"]
        culprit = [x for x in frames if _TORCH not in Path(x.filename).parents][-1]
        folders = Path(culprit.filename).parents
        is_of_torch = Path(culprit.filename) == Path(torch_optimizers.__file__)
        is_library = is_of_torch or (_TORCH.parent in folders and _CORE not in folders)
        failure = _LibraryWaits if is_library else AssertionError
        raise failure(
            f"At {culprit.filename}:{culprit.lineno}, the step needs a tensor's value, or has a tensor on "
            f"the wrong device: {error}"
        ) from error


def check_task(task: Task, batch: Batch | None = None) -> None:
    """All of the checks, with their defaults.

    An installed library that reads a value on the host, as transformers' GPT-2 does, is slower but not wrong,
    and is not the task's to mend. That is only logged.
    """
    check_purity(task, batch)
    check_determinism(task, batch)
    check_matches_torch(task, batch)
    check_gradients(task, batch)
    try:
        check_no_host_sync(task, batch)
    except _LibraryWaits as error:
        _log.warning("%s", error)
    check_overfits(task, batch)
