"""The gradient under `torch.compile`."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch

from core import distributed, rng
from core.data import Batch
from core.state import State, device_of
from core.task import Task
from core.train.gradients import GradientFn, Gradients, make_gradient_fn
from core.train.traceability import why_not_traceable

_log = logging.getLogger(__name__)
_MAX_GRAPHS = 64
_BatchShapes: TypeAlias = tuple[tuple[str, torch.Size], ...]


def compiled(function: Callable[..., Any], *, backend: str, fullgraph: bool) -> Any:
    """Compiles a graph for each input shape, so that a batch runs the same kernels whatever ran before it."""
    optimized = torch.compile(function, backend=backend, fullgraph=fullgraph, dynamic=False)
    return torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS)(optimized)


class CompiledGradients:
    """A `GradientFn` that is compiled as far as it can be.

    Where it gives what eager torch does, the forward and backward passes are one graph. Otherwise the
    forward pass is compiled in pieces, with graph breaks. The choice is made once for each set of shapes.
    """

    def __init__(self, task: Task, names: Sequence[str], backend: str) -> None:
        self._task = task
        self._names = names
        self._backend = backend
        self._in_pieces = self._compile(fullgraph=False)
        self._by_shapes: dict[tuple[_BatchShapes, ...], GradientFn] = {}

    def __call__(self, state: State, micro_batches: Sequence[Batch]) -> Gradients:
        if distributed.world_size() > 1:  # The passes stop to communicate.
            return self._in_pieces(state, micro_batches)
        distinct = {_shapes_of(batch): batch for batch in micro_batches}
        shapes = tuple(distinct)
        if shapes not in self._by_shapes:
            reason = self._why_not_one_graph(state, micro_batches, distinct.values())
            if reason:
                _log.info("The model is compiled in pieces, since %s.", reason.rstrip("."))
            self._by_shapes[shapes] = self._in_pieces if reason else self._as_one_graph
        return self._by_shapes[shapes](state, micro_batches)

    def _compile(self, *, fullgraph: bool) -> GradientFn:
        wrap = functools.partial(compiled, backend=self._backend, fullgraph=fullgraph)
        return make_gradient_fn(self._task, functional=fullgraph, wrap=wrap, names=self._names)

    @functools.cached_property
    def _as_one_graph(self) -> GradientFn:
        return self._compile(fullgraph=True)

    def _why_not_one_graph(
        self, state: State, micro_batches: Sequence[Batch], one_of_each_shape: Iterable[Batch]
    ) -> str:
        """The reason, or "" once the graph has compiled and run."""
        for batch in one_of_each_shape:
            reason = why_not_traceable(self._task, state, batch, self._names)
            if reason:
                return reason
        try:
            with rng.seeded(rng.key(0), device_of(state)):  # The trial must not use up the step's draws.
                self._as_one_graph(state, micro_batches)
        except torch._dynamo.exc.TorchDynamoException as error:
            return f"torch says: {str(error).strip().splitlines()[0]}"
        return ""


def _shapes_of(batch: Batch) -> _BatchShapes:
    return tuple((name, x.shape) for name, x in batch.items())
