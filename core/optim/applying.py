"""Applies an optimiser to parameters, without holding more copies of them than purity needs."""

from collections.abc import Collection

import torch

from core import tree
from core.errors import InvalidArgument
from core.optim.schedules import Clock
from core.optim.transforms import Transform
from core.tree import Params, Tree

GROUP_BYTES = 2**22


def apply_gradients(
    optimizer: Transform,
    grads: Params,
    state: Tree,
    params: Params,
    clock: Clock,
    unused: Collection[str] = (),
) -> tuple[Params, Tree]:
    """One optimiser step: `optimizer.update`, and the updates added to the parameters.

    On a CPU, a leafwise optimiser takes a few parameters at a time, so its temporaries stay in the cache.

    Args:
        grads: By parameter name. The dict is emptied on the way, to free its memory.
        state: The optimiser's, from `optimizer.init`.
        unused: Parameters that stay as they are, with their optimiser state, as `torch.optim` leaves those
            without a gradient. `grads` has zeros for them.

    Returns:
        The new parameters and the new optimiser state.
    """
    in_chunks = optimizer.leafwise and tree.on_host(next(iter(grads.values())))
    chunks = tree.chunks_by_size(grads, GROUP_BYTES) if in_chunks else [list(grads)]
    new_params = dict(params)
    new_state = state
    for names in chunks:
        updates, chunk_state = optimizer.update({x: grads.pop(x) for x in names}, state, params, clock)
        new_params |= tree.add({name: params[name] for name in updates}, updates)
        new_state = _merged(new_state, chunk_state)
    if unused:
        new_params |= {name: params[name] for name in unused}
        new_state = _with_old_entries(new_state, state, set(unused), params)
        new_state = with_missed(new_state, unused, increment=1)
    return new_params, new_state


def with_missed(state: Tree, names: Collection[str], increment: int = 0) -> Tree:
    """The optimiser's state with `increment` added to these parameters' counts of missed updates.

    A transform that needs such counts, as Adam's bias correction does, keeps a dict named "missed". A
    parameter gets its entry when it first misses an update, so that the usual step pays nothing for them.
    """
    if not names or not isinstance(state, dict):
        return state
    if not _counts_missed(state):
        return {key: with_missed(child, names, increment) for key, child in state.items()}
    missed = state["missed"]
    counts = {name: missed.get(name, torch.zeros_like(state["count"])) + increment for name in names}
    return state | {"missed": missed | counts}


def _counts_missed(entry: Tree) -> bool:
    """A dict of groups may have one named "missed" too, but has no tensor beside it."""
    return isinstance(entry.get("missed"), dict) and isinstance(entry.get("count"), torch.Tensor)


def without_missed(state: Tree) -> Tree:
    """The optimiser's state as a new one is laid out, without any count of missed updates."""
    if not isinstance(state, dict):
        return state
    if _counts_missed(state):
        return state | {"missed": {}}
    return {key: without_missed(child) for key, child in state.items()}


def hyperparameter_paths(state: Tree, prefix: str = "") -> list[str]:
    """The paths of the tensors that lie directly in a dict named "hyper". A group of that name has none."""
    paths = []
    for key, child in state.items():
        if isinstance(child, dict):
            paths += hyperparameter_paths(child, f"{prefix}{key}/")
            if key == "hyper":
                paths += [f"{prefix}hyper/{name}" for name, x in child.items() if not isinstance(x, dict)]
    return paths


def _merged(whole: Tree, part: Tree) -> Tree:
    """`whole`, with the leaves that `part` has."""
    if not isinstance(whole, dict):
        return part
    # A shortcut for what has not changed. torch 2.9 and 2.10 cannot compile an `is` between dicts.
    if not torch.compiler.is_compiling() and whole is part:
        return part
    for name in part:
        if name not in whole:
            raise InvalidArgument(
                f"A Transform's update gives {name!r} in its state, which its init did not."
            )
    return whole | {name: _merged(whole[name], child) for name, child in part.items()}


def _with_old_entries(new: Tree, old: Tree, names: Collection[str], params: Params) -> Tree:
    """`new`, with the `old` entries for these names in each of its dicts that are keyed by parameter."""
    if not isinstance(new, dict):
        return new
    is_flat = not any(isinstance(child, dict) for child in new.values())
    if is_flat and new.keys() <= params.keys():
        return {name: old[name] if name in names else entry for name, entry in new.items()}
    return {key: _with_old_entries(child, old[key], names, params) for key, child in new.items()}
