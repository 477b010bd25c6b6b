"""The gradient under `torch.compile`."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from core import distributed, rng
from core.data import Batch
from core.state import State, device_of
from core.task import Task
from core.train.gradients import Gradients, make_gradient_fn
from core.train.rehearsal import obstacle

_log = logging.getLogger(__name__)


def compiled(function: Callable[..., Any], *, backend: str, fullgraph: bool) -> Any:
    """A graph for each input shape, so that a batch runs the same kernels whatever ran before it."""
    optimized = torch.compile(function, backend=backend, fullgraph=fullgraph, dynamic=False)
    return torch._dynamo.config.patch(recompile_limit=64)(optimized)


class CompiledGradients:
    """One graph for the forward and backward passes where that is right, and else the forward in pieces."""

    def __init__(self, task: Task, names: Sequence[str], backend: str) -> None:
        self._task, self._names, self._backend = task, names, backend
        self._in_pieces = self._route(whole=False)
        self._chosen: dict[tuple[Any, ...], Callable[..., Gradients]] = {}

    def _route(self, *, whole: bool) -> Callable[..., Gradients]:
        wrap = functools.partial(compiled, backend=self._backend, fullgraph=whole)
        return make_gradient_fn(self._task, functional=whole, wrap=wrap, names=self._names)

    @functools.cached_property
    def _whole(self) -> Callable[..., Gradients]:
        return self._route(whole=True)

    def __call__(self, state: State, micro_batches: Sequence[Batch]) -> Gradients:
        if distributed.world_size() > 1:  # The passes stop to communicate.
            return self._in_pieces(state, micro_batches)
        kinds = {tuple((name, x.shape) for name, x in batch.items()): batch for batch in micro_batches}
        signature = tuple(kinds)
        if signature not in self._chosen:
            reason = next(
                filter(None, (obstacle(self._task, state, x, self._names) for x in kinds.values())), ""
            )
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
