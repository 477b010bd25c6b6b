"""Finds out whether `torch.func` would take the step that plain torch takes, before it is trusted to."""

from collections.abc import Sequence

import torch

from core import rng
from core.data import Batch
from core.errors import abridge
from core.state import State, device_of
from core.task import Task
from core.train import objective, precision
from core.train.passes import EagerPass, are_close


def obstacle(task: Task, state: State, batch: Batch, names: Sequence[str]) -> str:
    """What the model does that `vmap` or a whole compiled graph would get wrong in silence, or "".

    It takes one eager pass on `batch`, for the gradient of the parameters `names`, and changes nothing.
    """
    if task.recipe.recompute:
        return "it recomputes activations"
    if task.blueprint.has_gradient_hooks():
        return "it has gradient hooks"
    if task.blueprint.borrowed:
        return "it has layers that were built outside its function"
    dtype = getattr(torch, precision.resolve(task.recipe.precision, device_of(state)))
    eager, batch, key = EagerPass(task, names), objective.with_defaults(batch), rng.key(0, "rehearsal")
    with rng.seeded(key, device_of(state)), rng.seeded_libraries(key):
        generators = rng.library_states()
        found = eager(state, batch, dtype, None, 0)
        if generators != rng.library_states():
            return "it draws from numpy or from Python's random"
        if unused := [name for name in names if name not in found.grads]:
            return f"its loss does not use {abridge(unused)}"
        if found.written or found.leftovers:
            return f"its forward changes {abridge([*found.written, *found.leftovers])}"
        del found
        batch, context = objective.prepare(task, state, batch)
    filled, _ = eager.forward_only(state, batch, context, dtype)
    bound, _ = eager.forward_only(state, batch, context, dtype, bind=True)
    return "" if are_close(filled, bound) else "it keeps a reference to a parameter outside its attributes"
