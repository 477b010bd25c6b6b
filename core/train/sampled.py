"""A step that reads and updates only some slices of large parameters, as Partial FC does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from core import distributed, rng, tree
from core.data import Batch
from core.distributed.shards import Cut
from core.errors import InvalidArgument
from core.state import State, device_of, replace
from core.task import Task
from core.train.layout import per_parameter
from core.train.objective import SAMPLED, with_defaults
from core.tree import Tree

Step = Callable[[State, Sequence[Batch]], tuple[State, dict[str, Tensor]]]


def by_slices(x: Tensor, axis: int) -> Tensor:
    """The same values, laid out so that each slice along `axis` is one run of memory."""
    return x.movedim(axis, 0).contiguous().movedim(0, axis)


def with_sampling(task: Task, step: Step, cuts: Mapping[str, Cut], *, donate: bool) -> Step:
    """Takes `step` on a state that has the chosen slices alone, and puts the results back.

    Args:
        cuts: Those of the sharded parameters.
        donate: Writes them into the old state's tensors. Otherwise each of those is copied whole.
    """
    axes = {each.name: each.axis for each in task.sampled}
    for name in axes.keys() & cuts.keys():
        if cuts[name].axis != axes[name]:
            raise InvalidArgument(f"{name} is sharded along one axis, and sampled along another.")

    def sampled_step(state: State, micro_batches: Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        key = rng.key(state["seed"], "sample", state["step"]).to(device_of(state), non_blocking=True)
        batches = [with_defaults(batch) for batch in micro_batches]
        chosen = {each.name: each.choose(rng.fold(key, each.name), batches) for each in task.sampled}
        local = {
            name: _own(indices, cuts[name]) if name in cuts else indices for name, indices in chosen.items()
        }

        def take(name: str, whole: Tensor, _: Tensor) -> Tensor:
            rows = whole.movedim(axes[name], 0).index_select(0, local[name])
            return rows.movedim(0, axes[name])

        def put(name: str, whole: Tensor, slices: Tensor) -> Tensor:
            rows, new = whole.movedim(axes[name], 0), slices.movedim(axes[name], 0)
            if tree.is_traced():
                return rows.index_put((local[name],), new).movedim(0, axes[name])
            rows = rows if donate else rows.clone()
            return rows.index_copy_(0, local[name], new.contiguous()).movedim(0, axes[name])

        wholes = {
            "params": {name: state["params"][name] for name in axes},
            "opt": per_parameter(state["opt"], axes),
        }
        new_state, metrics = step(replace(_with(state, wholes, take), **{SAMPLED: chosen}), micro_batches)
        result: Any = _with(new_state, wholes, put)
        result.pop(SAMPLED, None)
        return result, metrics

    return sampled_step


def _own(indices: Tensor, cut: Cut) -> Tensor:
    """Those that lie in this process's part, counted from its start. Their number waits for the device."""
    part = distributed.own_range(cut.size)
    return indices[(indices >= part.start) & (indices < part.stop)] - part.start


def _with(nested: Any, wholes: Tree, function: Callable[[str, Tensor, Tensor], Tensor]) -> Any:
    """`nested`, with `function(name, whole, its own leaf)` wherever `wholes` has a leaf."""
    changed = {
        key: _with(nested[key], x, function) if isinstance(x, dict) else function(key, x, nested[key])
        for key, x in wholes.items()
    }
    return nested | changed
