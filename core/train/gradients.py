"""The gradient of a task's loss over micro-batches and processes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core import distributed, metrics, rng, tree
from core.data import Batch, batch_key, example_keys
from core.distributed.buckets import GradientBuckets
from core.metrics import Terms
from core.model import Skeleton
from core.optim import Clock
from core.state import State, device_of, replace
from core.task import Context, Task
from core.train import precision
from core.train.initial import trainable_names
from core.tree import Params

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


class Gradients(NamedTuple):
    """The gradient of the mean "loss" term, all terms, and the buffers after the forward passes."""

    grads: Params
    terms: Terms
    buffers: Params


def value_and_grad(
    function: Callable[..., tuple[Tensor, Any]],
    params: Params,
    *args: Any,
    earlier: Params | None = None,
    sum_over_ranks: bool = False,
) -> tuple[Any, Params]:
    """Differentiates `function(params, *args) -> (scalar, aux)`, and returns (aux, gradients).

    Unlike `torch.func.grad`, this frees the graph as it goes, and allows recomputation and collectives.

    Args:
        earlier: Gradients to add to the result.
        sum_over_ranks: Adds up all processes' results, overlapping that with the backward pass.
    """
    leaves = {name: param.detach().requires_grad_() for name, param in params.items()}
    with torch.enable_grad():
        value, aux = function(leaves, *args)
    buckets = GradientBuckets(leaves, earlier) if sum_over_ranks else None
    found = torch.autograd.grad(value, list(leaves.values()), materialize_grads=True)
    if buckets:
        return aux, buckets.result()
    return aux, _accumulate(dict(zip(leaves, found, strict=True)), earlier)


def _accumulate(grads: Params, earlier: Params | None) -> Params:
    # One memory layout for the whole state, so that a restored one rounds as a running one does.
    grads = {name: grad.contiguous() for name, grad in grads.items()}
    return grads if earlier is None else tree.add(grads, earlier)


def _context(task: Task, state: State, batch: Batch) -> Context:
    device = device_of(state)
    seed, step, count = (
        x.to(device, non_blocking=True) for x in (state["seed"], state["step"], state["batches"])
    )
    per_epoch = task.recipe.batches_per_epoch
    return Context(
        key=batch_key(seed, count),
        keys=example_keys(seed, count // per_epoch, batch["index"]),
        clock=Clock.at(step, per_epoch, count),
        extras=state["extras"],
        ema=state["ema"],
    )


def _with_defaults(batch: Batch) -> Batch:
    """A batch made by hand needs neither indices nor weights."""
    first = next(iter(batch.values()))
    if "index" not in batch:
        batch = batch | {"index": distributed.own_rows(len(first), first.device)}
    if "weight" not in batch:
        batch = batch | {"weight": torch.ones(len(first), device=first.device)}
    return batch


def _make_objective(task: Task) -> Callable[..., tuple[Tensor, Any]]:
    """(trainable, state, batch, dtype, divisor) → (scaled loss, (terms, buffers, divisor))."""
    recipe = task.recipe
    synchronized = recipe.sync_bn and distributed.world_size() > 1
    skeleton = Skeleton(task.model, training=True, sync_bn=synchronized, recompute=recipe.recompute)

    def objective(
        trainable: Params, state: State, batch: Batch, dtype: torch.dtype, divisor: Tensor | None
    ) -> tuple[Tensor, Any]:
        context = _context(task, state, batch)
        if task.augment:
            batch = task.augment(batch, context)
        like = next(iter(trainable.values()))
        batch = {name: x.to(like.dtype) if x.is_floating_point() else x for name, x in batch.items()}
        mixed = dtype != torch.float32
        with torch.autocast(like.device.type, dtype) if mixed else contextlib.nullcontext():
            terms, buffers = skeleton.apply(
                {"params": state["params"] | trainable, "buffers": state["buffers"]},
                task.loss,
                batch,
                context,
                keys=rng.fold(context.keys, "model"),
                weight=batch["weight"],
            )
        if not (
            isinstance(terms, dict) and "loss" in terms and all(isinstance(x, tuple) for x in terms.values())
        ):
            raise TypeError(
                'A loss returns terms by name: {"loss": metrics.weighted(values, batch["weight"])}.'
            )
        loss = terms["loss"]
        if divisor is None:
            divisor = distributed.all_reduce(loss.size.detach().to(like.dtype))
            divisor = torch.where(divisor > 0, divisor, 1)
        value = loss.total / divisor
        if state["loss_scale"]:
            value = value * state["loss_scale"]["scale"]
        pairs = {name: (term.total.detach(), term.size.detach()) for name, term in terms.items()}
        return value, (pairs, buffers, divisor)

    return objective


def make_gradient_fn(
    task: Task, *, functional: bool = False, wrap: Wrapper = lambda function: function
) -> Callable[[State, Sequence[Batch]], Gradients]:
    """Builds (state, micro-batches) → `Gradients`, for the whole update on all processes.

    Args:
        functional: Takes the gradient with `torch.func`, which `vmap` and whole-graph compilation need.
            That rules out recomputation and more than one process.
        wrap: Applied to the largest function that the route allows, in order to compile it.
    """
    names = trainable_names(task)
    shared = distributed.world_size() > 1
    objective = _make_objective(task)

    def functional_grad(*args: Any) -> tuple[Params, Any]:
        return torch.func.grad(objective, has_aux=True)(*args)

    wrapped = wrap(functional_grad if functional else objective)

    def gradients(state: State, micro_batches: Sequence[Batch]) -> Gradients:
        trainable = {name: state["params"][name] for name in names}
        dtype = getattr(torch, precision.resolve(task.recipe.precision, device_of(state)))
        grads: Any = None
        divisor: Any = None
        terms: Terms = {}
        for remaining, batch in zip(reversed(range(len(micro_batches))), micro_batches, strict=True):
            args = (state, _with_defaults(batch), dtype, divisor)
            if functional:
                found, aux = wrapped(trainable, *args)
                grads = _accumulate(found, grads)
            else:
                last = shared and remaining == 0
                aux, grads = value_and_grad(wrapped, trainable, *args, earlier=grads, sum_over_ranks=last)
            pairs, buffers, divisor = aux
            terms = metrics.add_terms(terms, {name: metrics.Term(*pair) for name, pair in pairs.items()})
            state = replace(
                state, buffers=tree.map_leaves(Tensor.detach, buffers), batches=state["batches"] + 1
            )
        terms = metrics.sum_terms_over_ranks(terms)

        # Every micro-batch was divided by the first one's size, since the whole size is known only now.
        if len(micro_batches) > 1 or state["loss_scale"]:
            correction = metrics.Term(divisor.double(), terms["loss"].size).mean()
            grads = tree.multiply(grads, correction / state["loss_scale"].get("scale", 1))
        buffers = state["buffers"]
        return Gradients(grads, terms, _averaged(buffers) if shared and not task.recipe.sync_bn else buffers)

    return gradients


def _averaged(buffers: Params) -> Params:
    """Running statistics averaged over processes, so that all of them hold one state."""
    running = running_statistics(buffers)
    if not running:
        return buffers
    flat = distributed.all_reduce(torch.cat([x.reshape(-1) for x in running.values()]))
    parts = (flat / distributed.world_size()).split([x.numel() for x in running.values()])
    return buffers | {name: part.view_as(buffers[name]) for name, part in zip(running, parts, strict=True)}


def running_statistics(buffers: Params) -> Params:
    """The buffers that normalisation layers estimate from the data."""
    return {name: x for name, x in buffers.items() if name.endswith(("running_mean", "running_var"))}
