"""Several runs of one task, stepped as a single `vmap` program over their stacked states."""

import collections
import hashlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from core import rng, tree
from core.data import Batch
from core.isolation import isolated, torch_defaults
from core.state import State, device_of
from core.task import Task
from core.torch_internals import TorchDispatchMode, foreach, pytree
from core.train.recording import Recorded
from core.train.step import make_unseeded_step
from core.tree import Tree

CALLS_BEFORE_RECORDING = 10


class StackedStep:
    """(states, each one's micro-batches) → each one's (state, metrics), as the train step would give them.

    States that it is handed straight back are overwritten, as donated ones are.
    """

    def __init__(self, task: Task) -> None:
        self._step = torch.func.vmap(make_unseeded_step(task))
        # For a small model, `vmap` and `grad` cost more than the arithmetic. Recording takes a second or two.
        self._recorded = Recorded(self._step, fallback="The stacked step is not recorded.")
        self._calls: collections.Counter[tuple[torch.Size, ...]] = collections.Counter()
        self._dtype = task.blueprint.default_dtype
        # A step of the task's own may put an old tensor in another place, which copying in turn would spoil.
        self._may_move_tensors = task.make_step is not None
        self._stacked: Tree = None
        self._views: Sequence[State] = ()  # Each member's part of `_stacked`.

    def __call__(
        self, states: Sequence[State], batches: Sequence[Sequence[Batch]]
    ) -> list[tuple[State, dict[str, Tensor]]]:
        if list(map(id, states)) != list(map(id, self._views)):
            self._keep(tree.stack(states))
        micro_batches = [tree.stack(of_each_run) for of_each_run in zip(*batches, strict=True)]
        shapes = tuple(x.shape for batch in micro_batches for x in batch.values())
        self._calls[shapes] += 1
        with torch_defaults(self._dtype):
            result = None
            if self._calls[shapes] > CALLS_BEFORE_RECORDING:
                with torch.inference_mode():  # Its operators are quicker, and its results are copied below.
                    result = self._recorded(self._stacked, micro_batches)
            stacked, metrics = result or self._step(self._stacked, micro_batches)

        old, new = tree.flatten(self._stacked), tree.flatten(stacked)
        metrics = tree.clone(metrics)  # One may be a tensor of the old state.
        if old.keys() == new.keys() and not self._may_move_tensors:
            changed = {path: x for path, x in new.items() if x is not old[path]}
            for device in {x.device for x in changed.values()}:  # The counters stay on the host.
                paths = [path for path, x in changed.items() if x.device == device]
                foreach("copy_")([old[path] for path in paths], [changed[path] for path in paths])
        else:
            self._keep(tree.map_leaves(lambda x: x.clone(memory_format=torch.contiguous_format), stacked))
        return list(zip(self._views, _unstack(metrics, len(states)), strict=True))

    def _keep(self, stacked: Tree) -> None:
        self._stacked = stacked
        self._views = _unstack(stacked, len(stacked["step"]))


def program_of(task: Task, state: State, batch: Batch) -> str:
    """A digest of the task's vmapped step. Tasks with equal digests differ only in what their states hold.

    Under `vmap` no Python code can read a value of the state, so one step shows the whole program, with every
    constant of the loss, the augmentation, the model, the optimiser and its schedules.

    Raises:
        RuntimeError, ValueError, UnsupportedModule: If the step cannot be vmapped.
    """
    if task.recipe.recompute:  # Under `vmap` it would not, and could run out of memory.
        raise ValueError("it recomputes activations")
    step = torch.func.vmap(make_unseeded_step(task))
    stacked = tree.stack([state])
    micro_batches = [tree.stack([batch])]
    recorder = _OperatorDigest(pytree.tree_leaves((stacked, micro_batches)))
    with isolated(rng.TRIAL_KEY, device_of(state), task.blueprint.default_dtype), recorder:
        generators = rng.library_states()
        try:
            new_state, metrics = step(stacked, micro_batches)
        except RuntimeError as error:
            if "random" not in str(error):
                raise
            generators = {}
        if rng.library_states() != generators:  # The members would share the draws that each has alone.
            raise ValueError("it draws from a global generator, as dropout does")
    recorder.add([(path, x.shape, x.dtype) for path, x in tree.flatten(state).items()])
    recorder.add([list(metrics), new_state, metrics])
    return recorder.digest.hexdigest()


def _unstack(stacked: Tree, count: int) -> Sequence[Any]:
    """Undoes `tree.stack` of `count` trees, with views."""
    views = tree.map_leaves(Tensor.unbind, stacked)
    return [tree.map_leaves(operator.itemgetter(member), views) for member in range(count)]


class _OperatorDigest(TorchDispatchMode):
    """Hashes every operator that runs: its name, its constants, and where each of its tensors came from."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        # The inputs and each operator's outputs are numbered as they appear.
        self._numbers = WeakIdKeyDictionary()
        self._counter = itertools.count()
        for tensor in inputs:
            self._numbers[tensor] = next(self._counter)

    def add(self, nest: Any) -> None:
        """Adds values to the digest. A tensor without a number is a constant, so its values count."""
        for leaf in pytree.tree_leaves(nest):
            if not isinstance(leaf, Tensor):
                self.digest.update(f"{leaf!r},".encode())
            elif leaf in self._numbers:
                self.digest.update(f"%{self._numbers[leaf]},".encode())
            else:
                values = leaf.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
                self.digest.update(f"{leaf.dtype}{list(leaf.shape)}".encode() + values.numpy().tobytes())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.add((func, args, kwargs))
        result = func(*args, **(kwargs or {}))
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._numbers[leaf] = next(self._counter)
        return result
