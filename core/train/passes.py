"""The two ways to take one micro-batch's gradient: by autograd on the module itself, and by `torch.func`."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointError

from core import distributed, rng, tree
from core.data import Batch
from core.distributed.buckets import GradientBuckets
from core.errors import UnsupportedModule, UserError, abridge
from core.model import Skeleton
from core.model.attributes import Place
from core.model.loan import REGISTER_IT, Loan
from core.model.recompute import NOT_REPEATABLE
from core.model.skeleton import Wrapper
from core.state import State, device_of
from core.task import Context, Task
from core.train import extras, objective
from core.train.initial import settled_layers
from core.train.layout import sharded_cuts
from core.train.objective import Scaled
from core.tree import Params, Tree

_TRIALS = 3


class Pass(NamedTuple):
    """What a forward and backward pass gave.

    Attributes:
        grads: The update's gradients so far. Parameters that nothing has used yet are left out.
        written: New values of the parameters that the forward pass itself wrote to.
        extras: The state's, with any new values that the loss returned.
        leftovers: The names of the Python attributes that it changed, to no effect on later passes.
    """

    scaled: Scaled
    grads: Params
    buffers: Params
    written: Params
    extras: Tree
    leftovers: list[str]


def _training_skeleton(task: Task, wrap: Wrapper) -> Skeleton:
    return Skeleton(
        task.blueprint,
        training=True,
        sync_bn=task.recipe.sync_bn and distributed.world_size() > 1,
        recompute=task.recipe.recompute,
        settled=settled_layers(task),
        wrap=wrap,
    )


def collect_gradients(leaves: Params) -> Params:
    """The gradients that a backward pass left on `leaves`, dense, and in the state's memory layout."""
    # One layout for the whole state, so that a restored one rounds as a running one does.
    return {name: tree.laid_out_as(x, x.grad.to_dense()) for name, x in leaves.items() if x.grad is not None}


def completed(grads: Params, params: Params) -> Params:
    """The gradients of all `params`, with zeros for those that have none."""
    return {name: grads[name] if name in grads else torch.zeros_like(x) for name, x in params.items()}


class EagerPass:
    """Runs the module as plain torch does, with `backward()` while it still holds the state's tensors."""

    def __init__(self, task: Task, names: Sequence[str], wrap: Wrapper = lambda function: function) -> None:
        self._skeleton, self._names = _training_skeleton(task, wrap), names
        self._trainable, self._sharded = frozenset(self._names), sharded_cuts(task)
        self._prepare, self._loss = wrap(functools.partial(objective.prepare, task)), wrap(task.loss)
        self._has_hooks = task.blueprint.has_gradient_hooks()
        self._trials: collections.Counter[str] = collections.Counter()
        self._carried: Mapping[Place, Any] = {}

    def __call__(
        self, state: State, batch: Batch, dtype: torch.dtype, earlier: Pass | None, remaining: int
    ) -> Pass:
        """Adds to the `earlier` micro-batches' gradients, and with none `remaining` sums over processes."""
        batch, context = self._prepare(state, batch)
        with torch.enable_grad(), self.lend(state, batch, context) as loan:
            leaves = {name: loan.params[name] for name in self._names}
            versions = extras.versions(context.extras)
            with objective.autocast(state, dtype):
                terms, new_extras = extras.split_result(
                    self._loss(loan.module, batch, context), context.extras
                )
            extras.check_unwritten(context.extras, versions)
            # A hook that clamps a gradient must see it at the size that it has in the whole update.
            shares = remaining + 1 if self._has_hooks else 1
            scaled = objective.scale(terms, state, earlier and earlier.scaled.divisor, shares)
            del terms
            for name, gradient in earlier.grads.items() if earlier else ():
                leaves[name].grad = gradient
            sharing = remaining == 0 and distributed.world_size() > 1
            summed = {name: x for name, x in leaves.items() if sharing and name not in self._sharded}
            with GradientBuckets(summed) if summed else contextlib.nullcontext() as buckets:
                _backward(scaled.value)
                grads = buckets.result() if buckets else {}
            grads |= collect_gradients({name: x for name, x in leaves.items() if name not in summed})
            if thawed := [n for n, x in loan.params.items() if n not in leaves and x.grad is not None]:
                raise UnsupportedModule(
                    f"The model's forward turns on requires_grad for {abridge(thawed)}, which is frozen."
                )
        if loan.leftovers:
            self._try_leftovers(state, batch, context, dtype, loan.leftovers)
        scaled = scaled._replace(value=scaled.value.detach())
        return Pass(
            scaled, grads, loan.buffers, loan.written, new_extras, [place.name for place in loan.leftovers]
        )

    def lend(self, state: State, batch: Batch, context: Context, **options: Any) -> Any:
        """The module, ready for a prepared batch."""
        keys = self._skeleton.model_keys(context.keys)
        return self._skeleton.lend(
            state, keys=keys, weight=batch["weight"], trainable=self._trainable, **options
        )

    def forward_only(
        self, state: State, batch: Batch, context: Context, dtype: torch.dtype, **options: Any
    ) -> tuple[list[Tensor], Loan]:
        """The terms and buffers of a forward pass, with the same random draws every time."""
        with _fixed_draws(state), torch.enable_grad(), self.lend(state, batch, context, **options) as loan:
            with objective.autocast(state, dtype):
                terms, _ = extras.split_result(self._loss(loan.module, batch, context), context.extras)
            totals = [term.total.detach() for term in terms.values()]
        return [*totals, *loan.buffers.values()], loan

    def _try_leftovers(
        self, state: State, batch: Batch, context: Context, dtype: torch.dtype, leftovers: Mapping[Place, Any]
    ) -> None:
        """Refuses a module that remembers something in Python attributes, which every pass starts without.

        A cache, or an output kept for the loss to read, makes no difference to the next pass; a counter or
        a running value does. So for its first few changes, an attribute is tried both ways.
        """
        names = [place.name for place in leftovers]
        if all(self._trials[name] >= _TRIALS for name in names):
            self._carried = {}
            return
        self._trials.update(names)
        carried = self._carried or leftovers
        fresh, first = self.forward_only(state, batch, context, dtype)
        again, second = self.forward_only(state, batch, context, dtype, carried=carried)
        moved = [
            place.name
            for place, value in second.leftovers.items()
            if value is not carried.get(place) and not are_close(value, first.leftovers.get(place))
        ]
        if moved or not are_close(fresh, again):
            culprits = abridge(moved or [place.name for place in carried])
            raise UnsupportedModule(f"The model's forward keeps {culprits} for the next step. {REGISTER_IT}")
        self._carried = leftovers


class FunctionalPass:
    """Takes the gradient with `torch.func`, as `vmap` and a whole compiled graph need."""

    def __init__(self, task: Task, names: Sequence[str], wrap: Wrapper = lambda function: function) -> None:
        if task.blueprint.has_gradient_hooks():
            raise UnsupportedModule("The model has gradient hooks, which torch.func would drop.")
        self._skeleton, self._names = _training_skeleton(task, lambda x: x), names
        skeleton = self._skeleton

        def value(
            trainable: Params, state: State, batch: Batch, dtype: torch.dtype, divisor: Tensor | None
        ) -> tuple[Tensor, Any]:
            batch, context = objective.prepare(task, state, batch)
            with objective.autocast(state, dtype):
                result, buffers = skeleton.apply(
                    {"params": state["params"] | trainable, "buffers": state["buffers"]},
                    task.loss,
                    batch,
                    context,
                    keys=skeleton.model_keys(context.keys),
                    weight=batch["weight"],
                )
            terms, new_extras = extras.split_result(result, context.extras)
            scaled = objective.scale(terms, state, divisor)
            # Extras that the loss left alone stay out of the graph.
            return scaled.value, (tuple(scaled), buffers, () if terms is result else (new_extras,))

        def gradient(*args: Any) -> tuple[Params, Any]:
            return torch.func.grad(value, has_aux=True)(*args)

        self._gradient = wrap(gradient)

    def __call__(
        self, state: State, batch: Batch, dtype: torch.dtype, earlier: Pass | None, remaining: int
    ) -> Pass:
        """Adds to the `earlier` micro-batches' gradients."""
        trainable = {name: state["params"][name] for name in self._names}
        divisor = earlier.scaled.divisor if earlier else None
        with self._skeleton.around_graph(state):
            grads, (scaled, buffers, returned) = self._gradient(trainable, state, batch, dtype, divisor)
        grads = {name: grad.contiguous() for name, grad in grads.items()}
        grads = tree.add(grads, earlier.grads) if earlier else grads
        return Pass(
            Scaled(*scaled),
            grads,
            tree.map_leaves(Tensor.detach, buffers),
            {},
            returned[0] if returned else state["extras"],
            [],
        )


def _backward(value: Tensor) -> None:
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


def are_close(first: Any, second: Any) -> bool:
    """Whether two nests of tensors and numbers agree up to rounding. Other objects are not compared."""
    (ours, our_shape), (theirs, their_shape) = pytree.tree_flatten(first), pytree.tree_flatten(second)
    return our_shape == their_shape and all(map(_is_close, ours, theirs))


def _is_close(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        return a.is_meta or torch.allclose(a.to_dense(), b.to_dense(), rtol=1e-5, atol=1e-8, equal_nan=True)
    if isinstance(a, float):
        return _is_close(torch.tensor(a), torch.tensor(b))
    return a == b if isinstance(a, int | str) else True
