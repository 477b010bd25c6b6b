"""The pure train step: one optimiser update."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from core import distributed, rng, tree
from core.data import Batch
from core.metrics import Terms
from core.model import Variables
from core.optim import Clock, Transform, apply_gradients
from core.optim.applying import with_missed
from core.state import State, device_of, replace
from core.task import Average, Task
from core.train import precision
from core.train.agreement import running_statistics
from core.train.gradients import Gradients, make_gradient_fn
from core.train.initial import clipping
from core.train.rehearsal import obstacle
from core.tree import Params

_log = logging.getLogger(__name__)
TrainStep: TypeAlias = Callable[[State, Batch | Sequence[Batch]], tuple[State, dict[str, Tensor]]]


def make_train_step(task: Task, *, backend: str = "inductor") -> TrainStep:
    """Builds `step(state, batch) -> (state, metrics)`.

    The step changes neither argument nor torch's generators, and never waits for the device. Given a
    list of batches, it makes one update from all of them. If the loss or gradient is not finite,
    only counters and the loss scale change.

    The metrics are scalar tensors: the mean of each of the loss's terms, "grad_norm" (before
    clipping), "lr", and under float16 "loss_scale".

    Args:
        backend: The `torch.compile` backend, if the recipe compiles.
    """
    recipe = task.recipe
    apply_update = _apply_update
    if recipe.compile:
        gradients: Callable[..., Gradients] = _CompiledGradients(task, backend)
        apply_update = _compiled(apply_update, backend=backend, fullgraph=True)
    else:
        gradients = make_gradient_fn(task)

    unseeded = functools.partial(_step, task, clipping(recipe), gradients, apply_update)

    def step(state: State, batch: Batch | Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        with rng.seeded(dropout_key(state), device_of(state)):
            return unseeded(state, [batch] if isinstance(batch, dict) else batch)

    return step


def make_traceable_step(task: Task) -> Callable[[State, Sequence[Batch]], tuple[State, dict[str, Tensor]]]:
    """The step on micro-batches, for `vmap`. The caller seeds torch's generators with `dropout_key`."""
    return functools.partial(
        _step, task, clipping(task.recipe), make_gradient_fn(task, functional=True), _apply_update
    )


def dropout_key(state: State) -> Tensor:
    """The key of torch's own generators in this process's next step."""
    return rng.key(state["seed"], "dropout", state["step"], distributed.rank())


def _step(
    task: Task,
    clip: Transform,
    gradients: Callable[..., Gradients],
    apply_update: Callable[..., Any],
    state: State,
    micro_batches: Sequence[Batch],
) -> tuple[State, dict[str, Tensor]]:
    found, batches = gradients(state, micro_batches), state["batches"] + len(micro_batches)
    clock = Clock.at(state["step"], task.recipe.batches_per_epoch, batches - 1)
    clock = Clock(*(x.to(device_of(state), non_blocking=True) for x in clock))
    if found.unused:
        state = replace(state, opt=with_missed(state["opt"], found.unused))
        apply_update = _apply_update  # Each set of unused parameters would be compiled anew.
    changes, metrics = apply_update(task, clip, state, *found, found.unused, found.written, clock)
    return replace(state, **changes, step=state["step"] + 1, batches=batches), metrics


def _compiled(function: Callable[..., Any], *, backend: str, fullgraph: bool) -> Any:
    # A graph for each input shape, so that a batch runs the same kernels whatever ran before it.
    compiled = torch.compile(function, backend=backend, fullgraph=fullgraph, dynamic=False)
    return torch._dynamo.config.patch(recompile_limit=64)(compiled)


class _CompiledGradients:
    """One graph for the forward and backward passes where that is right, and else the forward in pieces."""

    def __init__(self, task: Task, backend: str) -> None:
        self._task, self._backend = task, backend
        self._in_pieces = self._route(whole=False)
        self._chosen: dict[tuple[Any, ...], Callable[..., Gradients]] = {}

    def _route(self, *, whole: bool) -> Callable[..., Gradients]:
        wrap = functools.partial(_compiled, backend=self._backend, fullgraph=whole)
        return make_gradient_fn(self._task, functional=whole, wrap=wrap)

    @functools.cached_property
    def _whole(self) -> Callable[..., Gradients]:
        return self._route(whole=True)

    def __call__(self, state: State, micro_batches: Sequence[Batch]) -> Gradients:
        if distributed.world_size() > 1:  # The passes stop to communicate.
            return self._in_pieces(state, micro_batches)
        kinds = {tuple((name, x.shape) for name, x in batch.items()): batch for batch in micro_batches}
        signature = tuple(kinds)
        if signature not in self._chosen:
            reason = next(filter(None, (obstacle(self._task, state, x) for x in kinds.values())), "")
            if not reason:
                try:
                    with rng.seeded(rng.key(0), device_of(state)):
                        self._whole(state, micro_batches)
                except torch._dynamo.exc.TorchDynamoException as error:
                    reason = f"torch says: {str(error).strip().splitlines()[0]}"
            if reason:
                _log.info("The model is compiled in pieces, since %s.", reason.rstrip("."))
            self._chosen[signature] = self._in_pieces if reason else self._whole
        return self._chosen[signature](state, micro_batches)


def _apply_update(
    task: Task,
    clip: Transform,
    state: State,
    grads: Params,
    terms: Terms,
    buffers: Params,
    unused: tuple[str, ...],
    written: Params,
    clock: Clock,
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The state's entries that an update changes, and the step's metrics. It uses up `grads`."""
    params, grad_norm = state["params"] | written, tree.global_norm(grads)
    grads.update(clip.update(grads, state["opt"], params, clock)[0])
    params, opt = apply_gradients(task.optimizer, grads, state["opt"], params, clock, unused)
    loss = terms["loss"]
    proposed = {
        "params": params,
        "buffers": buffers,
        "opt": opt,
        "ema": state["ema"],
        "epoch_loss": tree.add(state["epoch_loss"], {"total": loss.total, "size": loss.size}),
    }
    if task.recipe.average:
        applied = Clock(clock.step - state["skipped"], clock.batch, clock.epoch)
        proposed["ema"] = _averaged(task.recipe.average, state["ema"], params, buffers, applied)

    forward_finite = loss.total.isfinite()
    if statistics := running_statistics(buffers):
        forward_finite = (
            forward_finite & torch.cat([x.flatten() for x in statistics.values()]).isfinite().all()
        )
    finite = forward_finite & grad_norm.isfinite()
    bad = ~finite
    metrics = {name: term.mean().float() for name, term in terms.items()} | {"grad_norm": grad_norm}
    if "rate" in opt:
        metrics["lr"] = opt["rate"]["current"]
    if state["loss_scale"]:
        metrics["loss_scale"] = state["loss_scale"]["scale"]
        # An overflow is routine for as long as a smaller scale might cure it.
        bad = bad & (~forward_finite | (state["loss_scale"]["scale"] <= precision.MIN_SCALE))

    changes = tree.select(finite, proposed, state) | {
        "loss_scale": precision.update_loss_scale(
            state["loss_scale"], finite, task.recipe.scale_growth_interval
        ),
        "skipped": state["skipped"] + ~finite,
        "bad_steps": torch.where(finite, 0, state["bad_steps"] + bad),
    }
    return changes, metrics


def _averaged(average: Average, ema: Variables, params: Params, buffers: Params, clock: Clock) -> Variables:
    weight = 1 - average.schedule(torch.full_like(clock.step, average.decay), clock)
    return {
        "params": tree.lerp(ema["params"], params, weight),
        "buffers": tree.lerp(ema["buffers"], buffers, weight),
    }
