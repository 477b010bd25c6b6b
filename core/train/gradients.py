"""The gradient of a task's mean loss, accumulated over micro-batches and summed over processes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from core import distributed, metrics, tree
from core.data import Batch
from core.distributed import shards
from core.distributed.shards import Cut
from core.errors import InvalidArgument
from core.metrics import Term, Terms
from core.model import transformed
from core.state import State, replace
from core.task import Loss, Task
from core.torch_internals import pytree
from core.train import objective
from core.train.compiling import CompiledPass
from core.train.initial import trainable_names
from core.train.layout import gathered_cuts, sharded_cuts
from core.train.passes import Pass, PassResult, with_zeros_for_missing
from core.train.replicas import ReplicaSync, running_statistics
from core.tree import Params, Tree

FIXED_SIZE = "loss_size"
"""An entry that a state may have during a step: what the loss is divided by, whatever the weights sum to."""


@dataclasses.dataclass(frozen=True)
class Gradients:
    """What the forward and backward passes of one update gave.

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

    grads: Params
    terms: Terms
    buffers: Params
    unused: tuple[str, ...] = ()
    written: Params = dataclasses.field(default_factory=dict)
    extras: Tree = None
    batches: int = 1
    cuts: Mapping[str, Cut] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def norm(self) -> Tensor:
        """The L2 norm of the whole gradient. With sharded parameters, all processes must ask together."""
        return shards.global_norm(self.grads, self.cuts)

    @property
    def is_forward_finite(self) -> Tensor:
        """Whether the loss and the norm layers' running statistics are finite, as a boolean scalar."""
        return _are_finite(self._forward_values())

    @functools.cached_property
    def is_finite(self) -> Tensor:
        """Whether the gradient is finite too."""
        return _are_finite([*self._forward_values(), self.norm])

    def _forward_values(self) -> list[Tensor]:
        return [self.terms["loss"].total, *running_statistics(self.buffers).values()]


def _are_finite(tensors: list[Tensor]) -> Tensor:
    if tree.on_host(tensors[0]) and not any(x.ndim or x.requires_grad for x in tensors):
        return torch.scalar_tensor(all(math.isfinite(x.item()) for x in tensors), dtype=torch.bool)
    values = torch.cat([x.flatten() for x in tensors])
    return torch.linalg.vector_norm(values, math.inf) < math.inf  # Fewer kernels than `isfinite` takes.


GradientFn: TypeAlias = Callable[[State, Sequence[Batch]], Gradients]


def make_gradient_fn(
    task: Task,
    *,
    loss: Loss | None = None,
    names: Sequence[str] | None = None,
    backend: str | None = None,
    is_plain: bool = False,
) -> GradientFn:
    """Builds (state, micro-batches) → `Gradients`, for the whole update on all processes.

    Args:
        loss: In place of the task's.
        names: The parameters to differentiate. By default, all that train.
        backend: Compiles the passes with this backend of `torch.compile`.
        is_plain: The caller has made sure that nothing is differentiated or vmapped.
    """
    names = trainable_names(task) if names is None else names
    one_pass = Pass(task, loss or task.loss, names)
    plain_pass = CompiledPass(task, loss or task.loss, names, backend) if backend else one_pass.plain
    cuts = sharded_cuts(task)
    # Another process may have used its own shard of these.
    always_used = cuts.keys() - gathered_cuts(task).keys()
    sync_replicas = ReplicaSync(task, cuts) if distributed.world_size() > 1 else None

    def gradients(state: State, batches: Sequence[Batch]) -> Gradients:
        if task.whole_batches and len(batches) > 1:
            raise InvalidArgument(
                "This loss is not a sum over micro-batches. Give the step one larger batch."
            )
        run_pass: Callable[..., PassResult] = plain_pass
        differentiated = not is_plain and tree.is_differentiated(state, batches)
        if differentiated or tree.is_traced():
            if sync_replicas:
                raise InvalidArgument("A step can be differentiated or vmapped in one process only.")
            run_pass = functools.partial(one_pass.transformed, differentiated=differentiated)

        # Each pass adds to the gradient, and sees the tensors that the one before it left.
        latest = state
        result = None
        for number, batch in enumerate(batches):
            if result:
                params = state["params"] | result.written
                latest = replace(state, params=params, buffers=result.buffers, extras=result.extras)
                latest["batches"] = state["batches"] + number
            batch = objective.with_defaults(batch, latest)
            context = objective.context_of(task, latest, batch)
            result = run_pass(latest, batch, context, result, len(batches) - number - 1)
        if result is None:
            raise InvalidArgument("An update takes at least one batch.")

        terms = with_fixed_size(state, metrics.sum_terms_over_ranks(result.terms))
        unused = tuple(name for name in names if name not in result.grads and name not in always_used)
        grads = with_zeros_for_missing(result.grads, state["params"], names)
        # Each micro-batch's loss was divided by the first one's size, because the whole size is known only
        # here, and multiplied by any loss scale. One factor corrects both.
        if len(batches) > 1 or state["loss_scale"] or FIXED_SIZE in state:
            size_ratio = Term(result.divisor.double(), terms["loss"].size).mean()
            result.grads.clear()  # So that `rescale` frees each gradient as it replaces it.
            tree.rescale(grads, size_ratio / state["loss_scale"].get("scale", 1))
        if sync_replicas:
            result = sync_replicas(state, result)
        return Gradients(
            grads, terms, result.buffers, unused, result.written, result.extras, len(batches), cuts
        )

    return gradients


def with_fixed_size(state: Mapping[str, Any], terms: Terms) -> Terms:
    """An update's terms, with any `FIXED_SIZE` as that of the loss."""
    return terms | {"loss": Term(terms["loss"].total, state[FIXED_SIZE])} if FIXED_SIZE in state else terms


def value_and_grad(
    function: Callable[..., tuple[Tensor, Any]], params: Params, *args: Any
) -> tuple[Any, Params]:
    """Differentiates `function(params, *args) -> (scalar, aux)` with respect to `params`.

    The result can be differentiated in turn, in any tensor that it uses, as MAML needs. If nothing calls for
    that, this frees the graph as it goes, and allows recomputation and collectives, unlike `torch.func.grad`.

    Returns:
        `aux`, and the gradients by name. A parameter that the function does not use gets zeros.
    """
    tensors = [x for x in pytree.tree_leaves((params, args)) if isinstance(x, Tensor)]
    differentiated = tree.is_differentiated(tensors)

    def with_gradient(leaves: Params, value: Tensor, aux: Any) -> tuple[Any, Params]:
        grads = transformed.gradient(value, leaves, differentiated=differentiated)
        return aux, with_zeros_for_missing(grads, leaves, list(leaves))

    if not differentiated and not tree.is_traced():
        leaves = {name: param.detach().requires_grad_() for name, param in params.items()}
        with torch.enable_grad():
            value, aux = function(leaves, *args)
        # The function may have captured a tensor that its caller differentiates in.
        differentiated = torch.is_grad_enabled() and transformed.depends_on_others(value, leaves)
        if not differentiated:
            return with_gradient(leaves, value, aux)
    return transformed.at_own_level(
        lambda leaves: with_gradient(leaves, *function(leaves, *args)), params, differentiated=differentiated
    )
