"""Applies an optimiser to parameters, without holding more copies of them than purity needs."""

from collections.abc import Iterator

from core import tree
from core.optim.schedules import Clock
from core.optim.transforms import Transform
from core.tree import Params, Tree

_GROUP_BYTES = 2**22


def _groups(grads: Params) -> Iterator[list[str]]:
    names, size = [], 0
    for name in list(grads):
        names.append(name)
        if (size := size + grads[name].nbytes) >= _GROUP_BYTES:
            yield names
            names, size = [], 0
    if names:
        yield names


def _merged(whole: Tree, part: Tree) -> Tree:
    if whole is part or not isinstance(whole, dict):
        return part
    return whole | {name: _merged(whole[name], child) for name, child in part.items()}


def apply_gradients(
    optimizer: Transform, grads: Params, state: Tree, params: Params, clock: Clock
) -> tuple[Params, Tree]:
    """The next parameters and optimiser state. `grads` is emptied on the way, to free its memory.

    On a CPU, a leafwise optimiser takes a few parameters at a time, so its temporaries stay in the cache.
    """
    grouped = optimizer.leafwise and tree.on_host(next(iter(grads.values())))
    new_params, new_state = dict(params), state
    for names in _groups(grads) if grouped else [list(grads)]:
        updates, part = optimizer.update({name: grads.pop(name) for name in names}, state, params, clock)
        new_params |= tree.add({name: params[name] for name in updates}, updates)
        new_state = _merged(new_state, part)
    return new_params, new_state
