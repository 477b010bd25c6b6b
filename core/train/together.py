"""Several runs of one task, stepped as a single `vmap` program over their stacked states."""

import collections
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from core import rng, tree
from core.data import Batch
from core.state import State, device_of
from core.task import Task
from core.train.parts import StepParts
from core.train.rehearsal import obstacle
from core.train.step import dropout_key, step_from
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
        self._step = torch.func.vmap(step_from(StepParts(task, functional=True)), randomness="different")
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


class _Transcript(TorchDispatchMode):
    """A digest of every operator that runs: its constants, and where each of its tensors came from."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._origins, self._count = WeakIdKeyDictionary(), itertools.count()
        for tensor in inputs:
            self._origins[tensor] = next(self._count)

    def note(self, nest: Any) -> None:
        """Adds values to the digest. A tensor that no operator here has made is a constant."""
        for leaf in pytree.tree_leaves(nest):
            if not isinstance(leaf, Tensor):
                self.digest.update(f"{leaf!r},".encode())
            elif leaf in self._origins:
                self.digest.update(f"%{self._origins[leaf]},".encode())
            else:
                values = leaf.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
                self.digest.update(f"{leaf.dtype}{list(leaf.shape)}".encode() + values.numpy().tobytes())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((func, args, kwargs))
        result = func(*args, **(kwargs or {}))
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._origins[leaf] = next(self._count)
        return result


def obstacle_to_all(task: Task, state: State, batch: Batch) -> str:
    """The first `obstacle` to any of the gradients that the task's step takes, or ""."""
    parts = StepParts(task)
    step_from(parts)
    return next(filter(None, (obstacle(each, state, batch, names) for each, names in parts.objectives)), "")


def program_of(task: Task, state: State, batch: Batch) -> str:
    """A digest of the task's vmapped step. Tasks with equal digests differ only in what their states hold.

    Under `vmap` no Python code can read a value of the state, so one step shows the whole program, with every
    constant of the loss, the augmentation, the model, the optimiser and its schedules.

    Raises:
        RuntimeError, ValueError: If the step cannot be vmapped, or would not be the eager one.
    """
    if reason := obstacle_to_all(task, state, batch):
        raise ValueError(reason)
    step = torch.func.vmap(step_from(StepParts(task, functional=True)), randomness="different")
    inputs = (_stack([state]), [_stack([batch])])
    transcript = _Transcript(pytree.tree_leaves(inputs))
    with rng.seeded(rng.key(0), device_of(state)), sdpa_kernel(SDPBackend.MATH), transcript:
        outputs = step(*inputs)
    transcript.note([(path, x.shape, x.dtype) for path, x in tree.flatten(state).items()])
    transcript.note([list(outputs[1]), outputs])
    return transcript.digest.hexdigest()
