"""A step that reads and updates only some slices of large parameters, as in Partial FC (An et al., 2022)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from core import distributed, rng, tree
from core.data import Batch
from core.distributed.shards import Cut
from core.errors import InvalidArgument
from core.state import State, device_of
from core.task import Task, TrainStep
from core.train.layout import per_parameter
from core.train.objective import SAMPLED, with_defaults
from core.tree import Tree


def with_sampling(task: Task, step: TrainStep, cuts: Mapping[str, Cut], *, donate: bool) -> TrainStep:
    """Wraps a step: gathers the chosen slices, steps on those alone, and scatters the results back.

    Args:
        cuts: How each sharded parameter is split.
        donate: Scatters into the old state's tensors. Otherwise each of those is copied whole.
    """
    axes = {sampled.name: sampled.axis for sampled in task.sampled}
    for name in axes.keys() & cuts.keys():
        if cuts[name].axis != axes[name]:
            raise InvalidArgument(f"{name} is sharded along one axis, and sampled along another.")

    def sampled_step(state: State, micro_batches: Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        key = rng.key(state["seed"], "sample", state["step"]).to(device_of(state), non_blocking=True)
        batches = [with_defaults(batch, state) for batch in micro_batches]
        # The indices [S] of this step's slices, in the whole tensor and in this process's shard.
        chosen = {each.name: each.choose(rng.fold(key, each.name), batches) for each in task.sampled}
        local = dict(chosen)
        for name in chosen.keys() & cuts.keys():
            shard = distributed.own_range(cuts[name].size)
            is_own = (chosen[name] >= shard.start) & (chosen[name] < shard.stop)
            local[name] = chosen[name][is_own] - shard.start  # Their number waits for the device.

        def gather(name: str, whole: Tensor, _: Tensor) -> Tensor:
            axis = axes[name]
            return whole.movedim(axis, 0).index_select(0, local[name]).movedim(0, axis)

        def scatter(name: str, whole: Tensor, slices: Tensor) -> Tensor:
            axis = axes[name]
            rows = whole.movedim(axis, 0)
            new_rows = slices.movedim(axis, 0)
            if tree.is_traced():
                return rows.index_put((local[name],), new_rows).movedim(0, axis)
            if not donate:
                rows = rows.clone()
            return rows.index_copy_(0, local[name], new_rows.contiguous()).movedim(0, axis)

        wholes = {
            "params": {name: state["params"][name] for name in axes},
            "opt": per_parameter(state["opt"], axes),
        }
        # The loss finds the indices in its context, which is made from the state.
        small_state = _replace_leaves(state, wholes, gather) | {SAMPLED: chosen}
        small_state, metrics = step(small_state, micro_batches)
        new_state = _replace_leaves(small_state, wholes, scatter)
        new_state.pop(SAMPLED, None)
        return new_state, metrics

    return sampled_step


def _replace_leaves(nested: Tree, wholes: Tree, function: Callable[[str, Tensor, Tensor], Tensor]) -> Any:
    """A copy of `nested`, with `function(name, whole, leaf)` for each leaf whose path `wholes` has too."""
    replaced = dict(nested)
    for key, whole in wholes.items():
        if isinstance(whole, dict):
            replaced[key] = _replace_leaves(nested[key], whole, function)
        else:
            replaced[key] = function(key, whole, nested[key])
    return replaced
