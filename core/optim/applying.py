"""Applies an optimiser to parameters, without holding more copies of them than purity needs."""

from collections.abc import Collection

import torch

from core import tree
from core.optim.schedules import Clock
from core.optim.transforms import Transform
from core.tree import Params, Tree

GROUP_BYTES = 2**22


def _merged(whole: Tree, part: Tree) -> Tree:
    # torch 2.9 and 2.10 cannot compile an `is` between dicts.
    if not isinstance(whole, dict) or (not torch.compiler.is_compiling() and whole is part):
        return part
    return whole | {name: _merged(whole[name], child) for name, child in part.items()}


def with_missed(state: Tree, names: Collection[str], increment: int = 0) -> Tree:
    """The optimiser's state with `increment` added to these parameters' counts of missed updates.

    A transform that needs such counts keeps a dict named "missed". A parameter gets its entry when it first
    misses an update, so that the usual step pays nothing for them.
    """
    if not names or not isinstance(state, dict):
        return state
    if not isinstance(state.get("missed"), dict):
        return {key: with_missed(child, names, increment) for key, child in state.items()}
    missed = state["missed"]
    counts = {name: missed.get(name, torch.zeros_like(state["count"])) + increment for name in names}
    return state | {"missed": missed | counts}


def _left_alone(new: Tree, old: Tree, names: Collection[str], params: Params) -> Tree:
    """`new`, with the `old` entries for these names in each of its dicts that are keyed by parameter."""
    if not isinstance(new, dict):
        return new
    if new.keys() <= params.keys() and not any(isinstance(x, dict) for x in new.values()):
        return {name: old[name] if name in names else entry for name, entry in new.items()}
    return {key: _left_alone(child, old[key], names, params) for key, child in new.items()}


def apply_gradients(
    optimizer: Transform,
    grads: Params,
    state: Tree,
    params: Params,
    clock: Clock,
    unused: Collection[str] = (),
) -> tuple[Params, Tree]:
    """The next parameters and optimiser state. `grads` is emptied on the way, to free its memory.

    On a CPU, a leafwise optimiser takes a few parameters at a time, so its temporaries stay in the cache.

    Args:
        unused: Parameters that stay as they are, with their optimiser state, as `torch.optim` leaves those
            without a gradient. `grads` has zeros for them.
    """
    grouped = optimizer.leafwise and tree.on_host(next(iter(grads.values())))
    new_params, new_state = dict(params), state
    for names in tree.in_runs(grads, GROUP_BYTES) if grouped else [list(grads)]:
        updates, part = optimizer.update({name: grads.pop(name) for name in names}, state, params, clock)
        new_params |= tree.add({name: params[name] for name in updates}, updates)
        new_state = _merged(new_state, part)
    if unused:
        new_params |= {name: params[name] for name in unused}
        new_state = with_missed(_left_alone(new_state, state, set(unused), params), unused, 1)
    return new_params, new_state
