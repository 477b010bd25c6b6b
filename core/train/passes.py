"""One micro-batch's forward and backward pass."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from core import distributed, rng, tree
from core.data import Batch
from core.distributed.buckets import GradientBuckets
from core.distributed.gathered import as_wholes, scatter_gradients
from core.distributed.group import collectives_so_far
from core.errors import InvalidArgument, UnsupportedModule, UserError, abridge
from core.isolation import isolated
from core.metrics import Term, Terms, add_terms, nonzero
from core.model import Skeleton, transformed
from core.model.attributes import Place
from core.model.loan import Loan
from core.model.recompute import NOT_REPEATABLE
from core.model.skeleton import Wrapper, unwrapped
from core.state import State, device_of, replace
from core.task import Context, Loss, Task
from core.torch_internals import backward_from, version
from core.train import objective, precision
from core.train.hidden_state import HiddenStateCheck
from core.train.initial import frozen_norm_layers
from core.train.layout import gathered_cuts, sharded_cuts
from core.tree import Params, Tree


class PassResult(NamedTuple):
    """What an update's passes have given so far.

    Attributes:
        grads: Of the "loss" term's total over `divisor`, times any loss scale. Parameters that nothing has
            used are left out.
        divisor: The same for all micro-batches of an update. See `_divisor_of`.
        terms: This process's, in float64.
        buffers: As the forward passes left them.
        written: New values of the parameters that the forward passes themselves wrote to.
        extras: The state's, with any new values that the loss returned.
    """

    grads: Params
    divisor: Tensor
    terms: Terms
    buffers: Params
    written: Params
    extras: Tree


class Pass:
    """Augments a micro-batch, computes its loss, and adds the gradient to that of the `earlier` ones.

    `plain` and `transformed` compute the same. With no micro-batch `remaining`, `plain` also sums the
    gradient over processes.

    Args:
        names: The parameters to differentiate.
        wrap: Applied to the augmentation, the loss and each recomputed block, in order to compile them.
    """

    def __init__(self, task: Task, loss: Loss, names: Sequence[str], wrap: Wrapper = unwrapped) -> None:
        self._skeleton = Skeleton(
            task.blueprint,
            training=True,
            sync_bn=task.recipe.sync_bn and distributed.world_size() > 1,
            recompute=task.recipe.recompute,
            settled=frozen_norm_layers(task),
            wrap=wrap,
        )
        self._names = dict.fromkeys(names)
        self._sharded = sharded_cuts(task)
        self._gathered = gathered_cuts(task)
        self._precision = task.recipe.precision
        self._augment = wrap(task.augment) if task.augment else None
        self._loss = wrap(loss)
        self._hidden_state_check = HiddenStateCheck()

    def plain(
        self, state: State, batch: Batch, context: Context, earlier: PassResult | None, remaining: int
    ) -> PassResult:
        """As plain torch does it, with `backward()` while the module still holds the state's tensors."""
        with contextlib.nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
            return self._run(state, batch, context, earlier, remaining, self._backward)

    def transformed(
        self,
        state: State,
        batch: Batch,
        context: Context,
        earlier: PassResult | None,
        remaining: int,
        *,
        differentiated: bool,
    ) -> PassResult:
        """In a transform of its own, so that it can be vmapped, traced or, if so marked, differentiated."""
        self._skeleton.check_transformable()

        def backward(loan: Loan, total: Tensor, factor: Tensor, earlier_grads: Params, *_: Any) -> Params:
            leaves = {name: loan.params[name] for name in self._names}
            grads = transformed.gradient(total * factor, leaves, differentiated=differentiated)
            both = {name: x for name, x in grads.items() if name in earlier_grads}
            return earlier_grads | grads | tree.add(both, earlier_grads)

        def run(leaves: Params) -> PassResult:
            with_leaves = replace(state, params=state["params"] | leaves)
            return self._run(with_leaves, batch, context, earlier, remaining, backward)

        generators = rng.library_states()
        trainable = {name: state["params"][name] for name in self._names}
        result = transformed.at_own_level(run, trainable, differentiated=differentiated)
        # One draw would serve all members of a `vmap`, or all calls of a trace.
        if (tree.is_vmapped() or not differentiated) and rng.library_states() != generators:
            raise UnsupportedModule(
                "The loss draws from numpy or from Python's random. Use the context's keys."
            )
        return result

    def _run(
        self,
        state: State,
        batch: Batch,
        context: Context,
        earlier: PassResult | None,
        remaining: int,
        backward: Callable[[Loan, Tensor, Tensor, Params, bool, bool], Params],
    ) -> PassResult:
        if self._gathered:  # A teacher's weights are sharded too.
            averages = as_wholes(context.ema["params"], self._gathered)
            context = context._replace(ema={"params": averages, "buffers": context.ema["buffers"]})
        batch = objective.augmented(self._augment, state, batch, context)
        extras = tree.flatten({"extras": context.extras})
        versions = {name: version(x) for name, x in extras.items()}
        with self._lend(state, batch, context) as loan:
            collectives = collectives_so_far()
            terms, new_extras = self._forward(loan, state, batch, context)
            has_communicated = collectives_so_far() > collectives
            changed = [name for name, x in extras.items() if version(x) != versions[name]]
            if changed:  # They are the caller's state, which a skipped step could not put back.
                raise InvalidArgument(
                    f"The loss changes {abridge(changed)} in place. Return new values: (terms, extras)."
                )

            # A hook that clamps a gradient must see it at the size that it has in the whole update.
            micro_batches = remaining + 1 if self._skeleton.blueprint.has_gradient_hooks else 1
            divisor = earlier.divisor if earlier else _divisor_of(terms["loss"], micro_batches)
            total = terms["loss"].total
            factor = state["loss_scale"]["scale"] / divisor if state["loss_scale"] else divisor.reciprocal()
            # The logged terms would keep their part of the graph alive.
            terms = {name: Term(x.total.detach(), x.size.detach()) for name, x in terms.items()}
            terms = add_terms(earlier.terms if earlier else {}, terms)
            earlier_grads = earlier.grads if earlier else {}
            grads = backward(loan, total, factor, earlier_grads, remaining == 0, has_communicated)

        if loan.changed_attributes:
            repeat = functools.partial(self._repeat_forward, state, batch, context)
            self._hidden_state_check.run(repeat, loan.changed_attributes)
        written = (earlier.written if earlier else {}) | loan.written
        return PassResult(grads, divisor, terms, loan.buffers, written, new_extras)

    def _lend(
        self, state: State, batch: Batch, context: Context, carried: Mapping[Place, Any] | None = None
    ) -> contextlib.AbstractContextManager[Loan]:
        if self._gathered:
            state = replace(state, params=as_wholes(state["params"], self._gathered))
        return self._skeleton.lend(
            state, keys=context.keys, weight=batch["weight"], trainable=self._names, carried=carried
        )

    def _forward(self, loan: Loan, state: State, batch: Batch, context: Context) -> tuple[Terms, Tree]:
        """The loss's terms, and the extras with any new values."""
        with precision.autocast(self._precision, device_of(state)):
            result = self._loss(loan.module, batch, context)
        terms, new_extras = objective.split_result(result, context.extras)
        objective.check_terms(terms)
        return terms, new_extras

    def _repeat_forward(
        self,
        state: State,
        batch: Batch,
        context: Context,
        carried: Mapping[Place, Any] | None = None,
        other_values: bool = False,
    ) -> tuple[list[Tensor], Loan]:
        """The terms' totals and the buffers of a pass with the same random draws every time, and its loan.

        Args:
            other_values: Halves the inputs and the weights that train, in place of another step's.
        """
        if other_values:
            batch = {name: x / 2 if x.is_floating_point() else x for name, x in batch.items()}
            halved = {name: state["params"][name] / 2 for name in self._names}
            state = replace(state, params=state["params"] | halved)
        same_draws = isolated(rng.TRIAL_KEY, device_of(state), torch.get_default_dtype())
        with same_draws, self._lend(state, batch, context, carried) as loan:
            terms, _ = self._forward(loan, state, batch, context)
            totals = [term.total.detach() for term in terms.values()]
        return [*totals, *loan.buffers.values()], loan

    def _backward(
        self,
        loan: Loan,
        total: Tensor,
        factor: Tensor,
        earlier_grads: Params,
        is_last: bool,
        has_communicated: bool,
    ) -> Params:
        leaves = {name: loan.params[name] for name in self._names}
        scattered = {name: earlier_grads.pop(name) for name in self._gathered if name in earlier_grads}
        scatter_gradients({name: leaves.pop(name) for name in self._gathered if name in leaves}, scattered)
        for name, gradient in earlier_grads.items():
            leaves[name].grad = gradient

        if is_last and distributed.world_size() > 1:
            # A sharded parameter's gradient is this process's alone, and is never summed.
            summed = {name: x for name, x in leaves.items() if name not in self._sharded}
            # A forward pass that communicated has a backward pass that does.
            with GradientBuckets(summed, overlap=not has_communicated) as buckets:
                _run_backward(total, factor)
                grads = buckets.result()
            grads |= collect_gradients({name: x for name, x in leaves.items() if name not in summed})
        else:
            _run_backward(total, factor)
            grads = collect_gradients(leaves)

        unfrozen = [name for name, x in loan.params.items() if name not in self._names and x.grad is not None]
        if unfrozen:
            raise UnsupportedModule(
                f"The model's forward turns on requires_grad for {abridge(unfrozen)}, which is frozen."
            )
        return grads | scattered


def _divisor_of(loss: Term, micro_batches: int) -> Tensor:
    """What an update's first loss is divided by: its size over all processes, times `micro_batches`."""
    dtype = torch.promote_types(loss.total.dtype, torch.float32)
    size = distributed.all_reduce(loss.size.detach().to(dtype))
    divisor = nonzero(size)
    return divisor * micro_batches if micro_batches > 1 else divisor


def collect_gradients(leaves: Params) -> Params:
    """The gradients that a backward pass left on `leaves`, dense, and in the state's memory layout."""
    # One layout for the whole state, so that a restored one rounds as a running one does.
    grads = {name: grad for name, x in leaves.items() if (grad := x.grad) is not None}
    for name, grad in grads.items():
        if not (grad.layout == torch.strided and grad.is_contiguous() and leaves[name].is_contiguous()):
            grads[name] = tree.laid_out_as(leaves[name], grad.to_dense())
    return grads


def with_zeros_for_missing(grads: Params, params: Params, names: Sequence[str]) -> Params:
    """The gradients of all the named parameters, with zeros for those that have none."""
    return {name: grads[name] if name in grads else torch.zeros_like(params[name]) for name in names}


def _run_backward(total: Tensor, factor: Tensor) -> None:
    try:
        # With function modes off, a model's own checkpoints would recompute batch norm unsynchronised.
        backward_from(total, factor)
    except CheckpointError as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"{reason}\n{NOT_REPEATABLE}") from error
