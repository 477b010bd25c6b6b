"""The gradient of a task's loss over micro-batches and processes."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core import distributed, metrics, tree
from core.data import Batch
from core.distributed import shards
from core.distributed.buckets import GradientBuckets
from core.distributed.shards import Cut
from core.metrics import Terms
from core.model.skeleton import Wrapper
from core.state import State, device_of, replace
from core.task import Task
from core.train import precision
from core.train.agreement import Agreement
from core.train.extras import SharedExtras
from core.train.initial import trainable_names
from core.train.layout import sharded_cuts
from core.train.objective import with_defaults
from core.train.passes import EagerPass, FunctionalPass, Pass, collect_gradients, completed
from core.tree import Params, Tree


class _Triple(NamedTuple):
    grads: Params
    terms: Terms
    buffers: Params


class Gradients(_Triple):
    """The gradient of the mean "loss" term, all terms, and the buffers after the forward passes.

    It unpacks as those three.

    Attributes:
        unused: The trainable parameters that no pass used. Their gradients are zeros, and the step leaves
            them and their optimiser state alone, as `torch.optim` does.
        written: New values of the parameters that the forward passes themselves wrote to.
        extras: The state's extras, with any new values from the loss.
        batches: How many micro-batches it is of.
        cuts: How the sharded parameters are cut. `grads` has this process's part of theirs.
    """

    unused: tuple[str, ...] = ()
    written: Params = {}  # noqa: RUF012
    extras: Tree = None
    batches: int = 1
    cuts: Mapping[str, Cut] = {}

    @functools.cached_property
    def norm(self) -> Tensor:
        """The L2 norm of the whole gradient. With sharded parameters, all processes must ask together."""
        return shards.global_norm(self.grads, self.cuts)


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
    if earlier:
        for name, leaf in leaves.items():
            leaf.grad = earlier[name].clone()
    with GradientBuckets(leaves) if sum_over_ranks else contextlib.nullcontext() as buckets:
        torch.autograd.backward(value, inputs=list(leaves.values()))
        grads = buckets.result() if buckets else collect_gradients(leaves)
    return aux, completed(grads, params)


def make_gradient_fn(
    task: Task,
    *,
    functional: bool = False,
    wrap: Wrapper = lambda function: function,
    names: Sequence[str] | None = None,
) -> Callable[[State, Sequence[Batch]], Gradients]:
    """Builds (state, micro-batches) → `Gradients`, for the whole update on all processes.

    Args:
        functional: Takes the gradient with `torch.func`, which `vmap` and whole-graph compilation need.
            That rules out recomputation, gradient hooks and more than one process, and it cannot tell an
            unused parameter from one whose gradient is zero.
        wrap: Applied to the largest functions that the route allows, in order to compile them.
        names: The parameters to differentiate. By default, all that train.
    """
    names = trainable_names(task) if names is None else names
    take_pass = FunctionalPass(task, names, wrap) if functional else EagerPass(task, names, wrap)
    shared_extras, cuts = SharedExtras(), sharded_cuts(task)
    agree = Agreement(task) if distributed.world_size() > 1 else None

    def gradients(state: State, micro_batches: Sequence[Batch]) -> Gradients:
        dtype = getattr(torch, precision.resolve(task.recipe.precision, device_of(state)))
        params, old_extras = state["params"], state["extras"]
        latest: Pass | None = None
        terms: Terms = {}
        written: Params = {}
        for remaining, batch in zip(reversed(range(len(micro_batches))), micro_batches, strict=True):
            latest = take_pass(state, with_defaults(batch), dtype, latest, remaining)
            found = {name: metrics.Term(*pair) for name, pair in latest.scaled.terms.items()}
            terms = metrics.add_terms(terms, found)
            written |= latest.written
            state = replace(
                state,
                params=params | written,
                buffers=latest.buffers,
                extras=latest.extras,
                batches=state["batches"] + 1,
            )
        if latest is None:
            raise ValueError("An update takes at least one batch.")
        terms = metrics.sum_terms_over_ranks(terms)
        unused = tuple(name for name in names if name not in latest.grads and name not in cuts)
        grads = completed(latest.grads, {name: params[name] for name in names})

        # Every micro-batch was divided by the first one's size, since the whole size is known only now.
        if len(micro_batches) > 1 or state["loss_scale"]:
            correction = metrics.Term(latest.scaled.divisor.double(), terms["loss"].size).mean()
            latest.grads.clear()
            tree.rescale(grads, correction / state["loss_scale"].get("scale", 1))
        buffers = state["buffers"]
        if agree:
            shared, buffers = agree(params, {n: x for n, x in written.items() if n not in cuts}, buffers)
            written |= shared
            shared_extras.check(old_extras, state["extras"], int(state["step"]))
        result = Gradients(grads, terms, buffers)
        result.unused, result.cuts = unused, cuts
        result.written, result.extras, result.batches = written, state["extras"], len(micro_batches)
        return result

    return gradients
