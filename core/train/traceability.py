"""Finds out whether `torch.func` would take the step that plain torch takes, before it is trusted to."""

from collections.abc import Sequence

from core import rng
from core.data import Batch
from core.errors import abridge
from core.state import State, device_of
from core.task import Task
from core.train import objective, precision
from core.train.hidden_state import are_close
from core.train.passes import EagerPass


def why_not_traceable(task: Task, state: State, batch: Batch, names: Sequence[str]) -> str:
    """What the model does that `vmap` or a whole compiled graph would silently get wrong, or "".

    It takes one eager pass on `batch`, for the gradient of the parameters `names`, and changes nothing.
    """
    if task.recipe.recompute:
        return "it recomputes activations"
    if task.blueprint.has_gradient_hooks():
        return "it has gradient hooks"
    if task.blueprint.borrowed:
        return "it has layers that were built outside its function"

    dtype = precision.compute_dtype(task.recipe.precision, device_of(state))
    eager = EagerPass(task, names)
    batch = objective.with_defaults(batch)
    key = rng.key(0, "rehearsal")
    with rng.seeded(key, device_of(state)), rng.seeded_libraries(key):
        generators_before = rng.library_states()
        result = eager(state, batch, dtype, earlier=None, remaining=0)
        if rng.library_states() != generators_before:
            return "it draws from numpy or from Python's random"
        unused = [name for name in names if name not in result.grads]
        if unused:
            return f"its loss does not use {abridge(unused)}"
        changed = [*result.written, *result.changed_attributes]
        if changed:
            return f"its forward changes {abridge(changed)}"
        del result  # Frees the gradients.
        batch, context = objective.prepare(task, state, batch)

    # `torch.func` binds tensors to the module's attributes, which a closure over a parameter would miss.
    filled_outputs, _ = eager.forward_only(state, batch, context, dtype)
    bound_outputs, _ = eager.forward_only(state, batch, context, dtype, bind=True)
    if not are_close(filled_outputs, bound_outputs):
        return "it keeps a reference to a parameter outside its attributes"
    return ""
