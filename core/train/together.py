"""Several runs of one task, stepped as a single `vmap` program over their stacked states."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from core import rng, tree
from core.data import Batch
from core.model import Skeleton
from core.optim import Clock
from core.state import State, device_of
from core.task import Task
from core.train.initial import trainable_names
from core.train.step import dropout_key, make_traceable_step
from core.tree import Tree

CALLS_BEFORE_TRACING = 100


def _stack(trees: Sequence[Tree]) -> Tree:
    return tree.map_leaves(lambda *leaves: torch.stack(leaves), *trees)


def _unstack(stacked: Tree, count: int) -> Sequence[Any]:
    if not isinstance(stacked, dict):
        return stacked.unbind()
    columns = [_unstack(value, count) for value in stacked.values()]
    return [
        {name: column[run] for name, column in zip(stacked, columns, strict=True)} for run in range(count)
    ]


class StackedStep:
    """(states, each one's micro-batches) → each one's (state, metrics), as the train step would give them.

    Torch's own dropout is the exception: it is seeded once for all of them.
    """

    def __init__(self, task: Task) -> None:
        self._step = torch.func.vmap(make_traceable_step(task), randomness="different")
        self._graphs: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._calls: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self._latest: tuple[Sequence[State], Tree] = ((), None)

    def _graph(self, stacked: State, micro_batches: list[Batch]) -> Callable[..., Any]:
        """The step or, for a shape that keeps coming back, a trace of it as a plain list of operators.

        For a small model, `vmap` and `grad` costs more than the arithmetic. Tracing takes seconds.
        """
        shapes = tuple(x.shape for batch in micro_batches for x in batch.values())
        self._calls[shapes] += 1
        if self._calls[shapes] == CALLS_BEFORE_TRACING:
            from torch.fx.experimental.proxy_tensor import make_fx

            with rng.seeded(rng.key(0), device_of(stacked)):
                traced = make_fx(lambda state, batches: self._step(state, batches))(stacked, micro_batches)
            traced.graph.eliminate_dead_code()
            traced.recompile()
            self._graphs[shapes] = traced
        return self._graphs.get(shapes, self._step)

    def __call__(
        self, states: Sequence[State], batches: Sequence[Sequence[Batch]]
    ) -> list[tuple[State, dict[str, Tensor]]]:
        given, stacked = self._latest
        # Between most steps the loop hands back the very states that it got, which are stacked already.
        if [*map(id, states)] != [*map(id, given)]:
            stacked = _stack(states)
        micro_batches = [_stack(micro) for micro in zip(*batches, strict=True)]
        with rng.seeded(dropout_key(states[0]), device_of(states[0])), sdpa_kernel(SDPBackend.MATH):
            stacked, metrics = self._graph(stacked, micro_batches)(stacked, micro_batches)
        self._latest = (_unstack(stacked, len(states)), stacked)
        return list(zip(self._latest[0], _unstack(metrics, len(states)), strict=True))


def same_optimizer(first: Task, second: Task) -> bool:
    """Whether `first`'s optimiser does what `second`'s does when it is given `second`'s state.

    That holds if they differ only in hyperparameters, which are in the state, and not in a schedule's
    constants. It is tried on tiny parameters, at every epoch's start and at doubling early steps.
    """
    shapes = Skeleton(first.model, training=False).shapes()["params"]
    params = {
        name: torch.ones([1] * shapes[name].ndim, dtype=torch.float64) for name in trainable_names(first)
    }
    state, per_epoch = second.optimizer.init(params), first.recipe.batches_per_epoch
    if tree.flatten(state).keys() != tree.flatten(first.optimizer.init(params)).keys():
        return False
    total = first.recipe.epochs * per_epoch
    for step in {*range(0, total, per_epoch), *(2**power for power in range(total.bit_length()))}:
        (ours, _), (theirs, state) = (
            x.optimizer.update(params, state, params, Clock.at(step, per_epoch)) for x in (first, second)
        )
        if not all(map(torch.equal, ours.values(), theirs.values())):
            return False
    return True
