"""The gradient of a task's mean loss, accumulated over micro-batches and summed over processes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from core import distributed, metrics, tree
from core.data import Batch
from core.distributed import shards
from core.distributed.buckets import GradientBuckets
from core.distributed.shards import Cut
from core.metrics import Term, Terms
from core.model.skeleton import Wrapper, unwrapped
from core.state import State, device_of, replace
from core.task import Task
from core.train import precision
from core.train.extras import ExtrasCheck
from core.train.initial import trainable_names
from core.train.layout import sharded_cuts
from core.train.objective import with_defaults
from core.train.passes import EagerPass, FunctionalPass, PassResult, collect_gradients, with_zeros_for_missing
from core.train.replicas import ReplicaSync
from core.tree import Params, Tree


class _GradientsTuple(NamedTuple):
    grads: Params
    terms: Terms
    buffers: Params


class Gradients(_GradientsTuple):
    """What the forward and backward passes of one update gave. It unpacks as (grads, terms, buffers).

    Attributes:
        grads: The gradient of the mean "loss" term, by parameter name.
        terms: Every term of the loss, summed over micro-batches and processes.
        buffers: The buffers after the forward passes.
        unused: The trainable parameters that no pass used. Their gradients are zeros, and the step leaves
            them and their optimiser state alone, as `torch.optim` does.
        written: New values of the parameters that the forward passes themselves wrote to.
        extras: The state's extras, with any new values from the loss.
        batches: The number of micro-batches.
        cuts: How each sharded parameter is split. For those, `grads` has this process's shard.
    """

    unused: tuple[str, ...] = ()
    written: Params = {}  # noqa: RUF012
    extras: Tree = None
    batches: int = 1
    cuts: Mapping[str, Cut] = {}

    def _replace(self, /, **changes: Any) -> "Gradients":
        """A copy with some attributes changed. A named tuple's own would lose those that do not unpack."""
        values = self._asdict() | vars(self) | changes
        values.pop("norm", None)
        copy = Gradients(*(values.pop(name) for name in self._fields))
        vars(copy).update(values)
        return copy

    @functools.cached_property
    def norm(self) -> Tensor:
        """The L2 norm of the whole gradient. With sharded parameters, all processes must ask together."""
        return shards.global_norm(self.grads, self.cuts)


GradientFn: TypeAlias = Callable[[State, Sequence[Batch]], Gradients]


def make_gradient_fn(
    task: Task,
    *,
    functional: bool = False,
    wrap: Wrapper = unwrapped,
    names: Sequence[str] | None = None,
) -> GradientFn:
    """Builds (state, micro-batches) → `Gradients`, for the whole update on all processes.

    Args:
        functional: Takes the gradient with `torch.func`, which `vmap` and whole-graph compilation need.
            That rules out recomputation, gradient hooks and more than one process, and it cannot tell an
            unused parameter from one whose gradient is zero.
        wrap: Applied to the largest functions that can be compiled, in order to compile them.
        names: The parameters to differentiate. By default, all that train.
    """
    if names is None:
        names = trainable_names(task)
    run_pass = FunctionalPass(task, names, wrap) if functional else EagerPass(task, names, wrap)
    cuts = sharded_cuts(task)
    sync_replicas = ReplicaSync(task) if distributed.world_size() > 1 else None
    extras_check = ExtrasCheck()

    def gradients(state: State, micro_batches: Sequence[Batch]) -> Gradients:
        last, terms, written = _accumulate(run_pass, state, micro_batches, task.recipe.precision)
        terms = metrics.sum_terms_over_ranks(terms)
        unused = tuple(name for name in names if name not in last.grads and name not in cuts)
        grads = with_zeros_for_missing(last.grads, {name: state["params"][name] for name in names})

        # Each micro-batch's loss was divided by the first one's size, because the whole size is known only
        # here, and multiplied by any loss scale. One factor corrects both.
        if len(micro_batches) > 1 or state["loss_scale"]:
            size_ratio = Term(last.loss.divisor.double(), terms["loss"].size).mean()
            last.grads.clear()  # So that `rescale` frees each gradient as it replaces it.
            tree.rescale(grads, size_ratio / state["loss_scale"].get("scale", 1))

        buffers = last.buffers
        if sync_replicas:
            replicated = {name: x for name, x in written.items() if name not in cuts}
            merged, buffers = sync_replicas(state["params"], replicated, buffers)
            written |= merged
            extras_check.run(state["extras"], last.extras, int(state["step"]))

        result = Gradients(grads, terms, buffers)
        result.unused = unused
        result.written = written
        result.extras = last.extras
        result.batches = len(micro_batches)
        result.cuts = cuts
        return result

    return gradients


def _accumulate(
    run_pass: EagerPass | FunctionalPass, state: State, micro_batches: Sequence[Batch], precision_name: str
) -> tuple[PassResult, Terms, Params]:
    """Runs a pass on each micro-batch. Each sees the buffers and extras that the one before it left.

    Returns:
        The last pass, which holds the accumulated gradient; this process's summed terms; and the parameters
        that any forward pass wrote to.
    """
    dtype = precision.compute_dtype(precision_name, device_of(state))
    latest: PassResult | None = None
    terms: Terms = {}
    written: Params = {}
    for number, batch in enumerate(micro_batches, start=1):
        remaining = len(micro_batches) - number
        latest = run_pass(state, with_defaults(batch), dtype, latest, remaining)
        new_terms = {name: Term(total, size) for name, (total, size) in latest.loss.terms.items()}
        terms = metrics.add_terms(terms, new_terms)
        written |= latest.written
        state = replace(
            state,
            params=state["params"] | latest.written,
            buffers=latest.buffers,
            extras=latest.extras,
            batches=state["batches"] + 1,
        )
    if latest is None:
        raise ValueError("An update takes at least one batch.")
    return latest, terms, written


def value_and_grad(
    function: Callable[..., tuple[Tensor, Any]],
    params: Params,
    *args: Any,
    earlier: Params | None = None,
    sum_over_ranks: bool = False,
) -> tuple[Any, Params]:
    """Differentiates `function(params, *args) -> (scalar, aux)` with respect to `params`.

    Unlike `torch.func.grad`, this frees the graph as it goes, and allows recomputation and collectives.

    Args:
        earlier: Gradients to add to the result.
        sum_over_ranks: Adds up all processes' results, overlapping that with the backward pass.

    Returns:
        `aux`, and the gradients by name. A parameter that the function does not use gets zeros.
    """
    leaves = {name: param.detach().requires_grad_() for name, param in params.items()}
    with torch.enable_grad():
        value, aux = function(leaves, *args)
    if earlier:
        for name, leaf in leaves.items():
            leaf.grad = earlier[name].clone()
    if sum_over_ranks:
        with GradientBuckets(leaves) as buckets:
            torch.autograd.backward(value, inputs=list(leaves.values()))
            grads = buckets.result()
    else:
        torch.autograd.backward(value, inputs=list(leaves.values()))
        grads = collect_gradients(leaves)
    return aux, with_zeros_for_missing(grads, params)
