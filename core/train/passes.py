"""One micro-batch's forward and backward pass, in two ways: by autograd on the module, and by `torch.func`.

Both are called as `run_pass(state, batch, dtype, earlier, remaining)`, where `dtype` is autocast's, `earlier`
is the result for the update's previous micro-batch or None, and `remaining` counts those still to come.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import CheckpointError

from core import distributed, rng, tree
from core.data import Batch
from core.distributed.buckets import GradientBuckets
from core.errors import UnsupportedModule, UserError, abridge
from core.metrics import Terms
from core.model import Skeleton
from core.model.attributes import Place
from core.model.loan import Loan
from core.model.recompute import NOT_REPEATABLE
from core.model.skeleton import Wrapper, unwrapped
from core.state import State, device_of
from core.task import Context, Task
from core.train import extras, objective, precision
from core.train.hidden_state import HiddenStateCheck
from core.train.initial import frozen_norm_layers
from core.train.layout import sharded_cuts
from core.train.objective import ScaledLoss
from core.tree import Params, Tree


class PassResult(NamedTuple):
    """What a forward and backward pass gave.

    Attributes:
        grads: The update's gradients so far. Parameters that nothing has used yet are left out.
        buffers: As the forward pass left them.
        written: New values of the parameters that the forward pass itself wrote to.
        extras: The state's, with any new values that the loss returned.
        changed_attributes: The Python attributes that the forward pass set, to no effect on later passes.
    """

    loss: ScaledLoss
    grads: Params
    buffers: Params
    written: Params
    extras: Tree
    changed_attributes: list[str]


class EagerPass:
    """Runs the module as plain torch does, with `backward()` while it still holds the state's tensors.

    Args:
        names: The parameters to differentiate.
        wrap: Applied to the augmentation, the loss and each recomputed block, in order to compile them.
    """

    def __init__(self, task: Task, names: Sequence[str], wrap: Wrapper = unwrapped) -> None:
        self._skeleton = _training_skeleton(task, wrap)
        self._names = names
        self._trainable = frozenset(names)
        self._sharded = sharded_cuts(task)
        self._prepare = wrap(functools.partial(objective.prepare, task))
        self._loss = wrap(task.loss)
        self._has_gradient_hooks = task.blueprint.has_gradient_hooks()
        self._hidden_state_check = HiddenStateCheck()

    def __call__(
        self, state: State, batch: Batch, dtype: torch.dtype, earlier: PassResult | None, remaining: int
    ) -> PassResult:
        """Adds to the `earlier` gradients. With no micro-batch `remaining`, it sums them over processes."""
        batch, context = self._prepare(state, batch)
        with torch.enable_grad(), self._lend(state, batch, context) as loan:
            versions = extras.versions(context.extras)
            terms, new_extras = self._forward(loan, state, batch, context, dtype)
            extras.check_unwritten(context.extras, versions)

            divisor = earlier.loss.divisor if earlier else None
            # A hook that clamps a gradient must see it at the size that it has in the whole update.
            micro_batches = remaining + 1 if self._has_gradient_hooks else 1
            loss = objective.scale_loss(terms, state, divisor, micro_batches)
            del terms  # The logged terms would keep their part of the graph alive.

            earlier_grads = earlier.grads if earlier else {}
            all_reduce = remaining == 0 and distributed.world_size() > 1
            grads = self._backward(loan, loss.value, earlier_grads, all_reduce)

        if loan.changed_attributes:
            forward = functools.partial(self.forward_only, state, batch, context, dtype)
            self._hidden_state_check.run(forward, loan.changed_attributes)
        return PassResult(
            loss=loss._replace(value=loss.value.detach()),
            grads=grads,
            buffers=loan.buffers,
            written=loan.written,
            extras=new_extras,
            changed_attributes=[place.name for place in loan.changed_attributes],
        )

    def forward_only(
        self,
        state: State,
        batch: Batch,
        context: Context,
        dtype: torch.dtype,
        *,
        bind: bool = False,
        carried: Mapping[Place, Any] | None = None,
    ) -> tuple[list[Tensor], Loan]:
        """A forward pass on a prepared batch, with the same random draws every time, for comparing two.

        Args:
            bind, carried: See `Skeleton.lend`.

        Returns:
            The terms' totals followed by the buffers, and the finished loan.
        """
        lent = self._lend(state, batch, context, bind=bind, carried=carried)
        with _fixed_draws(state), torch.enable_grad(), lent as loan:
            terms, _ = self._forward(loan, state, batch, context, dtype)
            totals = [term.total.detach() for term in terms.values()]
        return [*totals, *loan.buffers.values()], loan

    def _lend(
        self,
        state: State,
        batch: Batch,
        context: Context,
        *,
        bind: bool = False,
        carried: Mapping[Place, Any] | None = None,
    ) -> contextlib.AbstractContextManager[Loan]:
        """The context in which the module holds the state's tensors."""
        keys = self._skeleton.model_keys(context.keys)
        return self._skeleton.lend(
            state, keys=keys, weight=batch["weight"], trainable=self._trainable, bind=bind, carried=carried
        )

    def _forward(
        self, loan: Loan, state: State, batch: Batch, context: Context, dtype: torch.dtype
    ) -> tuple[Terms, Tree]:
        """The loss's terms, and the extras with any new values."""
        with precision.autocast(device_of(state), dtype):
            return extras.split_result(self._loss(loan.module, batch, context), context.extras)

    def _backward(self, loan: Loan, value: Tensor, earlier_grads: Params, all_reduce: bool) -> Params:
        """The gradients of `value` plus the earlier ones, summed over processes if `all_reduce`."""
        leaves = {name: loan.params[name] for name in self._names}
        for name, gradient in earlier_grads.items():
            leaves[name].grad = gradient

        # A sharded parameter's gradient is this process's alone, and is never summed.
        summed = {name: x for name, x in leaves.items() if all_reduce and name not in self._sharded}
        if summed:
            with GradientBuckets(summed) as buckets:
                _run_backward(value)
                grads = buckets.result()
        else:
            _run_backward(value)
            grads = {}
        grads |= collect_gradients({name: x for name, x in leaves.items() if name not in summed})

        unfrozen = [name for name, x in loan.params.items() if name not in leaves and x.grad is not None]
        if unfrozen:
            raise UnsupportedModule(
                f"The model's forward turns on requires_grad for {abridge(unfrozen)}, which is frozen."
            )
        return grads


class FunctionalPass:
    """Takes the gradient with `torch.func`, as `vmap` and a whole compiled graph need.

    Args:
        names: The parameters to differentiate.
        wrap: Applied to the augmentation, forward and backward pass as one function, in order to compile it.
    """

    def __init__(self, task: Task, names: Sequence[str], wrap: Wrapper = unwrapped) -> None:
        if task.blueprint.has_gradient_hooks():
            raise UnsupportedModule("The model has gradient hooks, which torch.func would drop.")
        skeleton = _training_skeleton(task, unwrapped)

        def loss_and_aux(
            trainable: Params, state: State, batch: Batch, dtype: torch.dtype, divisor: Tensor | None
        ) -> tuple[Tensor, Any]:
            batch, context = objective.prepare(task, state, batch)
            with precision.autocast(device_of(state), dtype):
                result, buffers = skeleton.apply(
                    {"params": state["params"] | trainable, "buffers": state["buffers"]},
                    task.loss,
                    batch,
                    context,
                    keys=skeleton.model_keys(context.keys),
                    weight=batch["weight"],
                )
            terms, new_extras = extras.split_result(result, context.extras)
            loss = objective.scale_loss(terms, state, divisor)
            # `torch.func` returns nests of tensors and no None, so "no new extras" is an empty tuple.
            returned_extras = () if terms is result else (new_extras,)
            return loss.value, (tuple(loss), buffers, returned_extras)

        def gradient(*args: Any) -> tuple[Params, Any]:
            return torch.func.grad(loss_and_aux, has_aux=True)(*args)

        self._skeleton = skeleton
        self._names = names
        self._gradient = wrap(gradient)

    def __call__(
        self, state: State, batch: Batch, dtype: torch.dtype, earlier: PassResult | None, remaining: int
    ) -> PassResult:
        """Adds to the `earlier` gradients."""
        trainable = {name: state["params"][name] for name in self._names}
        divisor = earlier.loss.divisor if earlier else None
        with self._skeleton.around_graph(state):
            grads, (loss, buffers, returned_extras) = self._gradient(trainable, state, batch, dtype, divisor)
        grads = {name: grad.contiguous() for name, grad in grads.items()}
        if earlier:
            grads = tree.add(grads, earlier.grads)
        return PassResult(
            loss=ScaledLoss(*loss),
            grads=grads,
            buffers=tree.map_leaves(Tensor.detach, buffers),
            written={},
            extras=returned_extras[0] if returned_extras else state["extras"],
            changed_attributes=[],
        )


def collect_gradients(leaves: Params) -> Params:
    """The gradients that a backward pass left on `leaves`, dense, and in the state's memory layout."""
    # One layout for the whole state, so that a restored one rounds as a running one does.
    return {name: tree.laid_out_as(x, x.grad.to_dense()) for name, x in leaves.items() if x.grad is not None}


def with_zeros_for_missing(grads: Params, params: Params) -> Params:
    """The gradients of all `params`, with zeros for those that have none."""
    return {name: grads[name] if name in grads else torch.zeros_like(x) for name, x in params.items()}


def _training_skeleton(task: Task, wrap: Wrapper) -> Skeleton:
    return Skeleton(
        task.blueprint,
        training=True,
        sync_bn=task.recipe.sync_bn and distributed.world_size() > 1,
        recompute=task.recipe.recompute,
        settled=frozen_norm_layers(task),
        wrap=wrap,
    )


def _run_backward(value: Tensor) -> None:
    try:
        # Given a tensor, torch would turn function modes off, and the model's own checkpoints would recompute
        # their batch norm unsynchronised.
        torch.autograd.backward(get_gradient_edge(value), torch.ones_like(value))
    except CheckpointError as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"{reason}\n{NOT_REPEATABLE}") from error


@contextlib.contextmanager
def _fixed_draws(state: State) -> Iterator[None]:
    key = rng.key(0, "trial", int(state["step"]))
    with rng.seeded(key, device_of(state)), rng.seeded_libraries(key):
        yield
