"""From gradients to new weights: clipping, the optimiser, and the weights' moving average."""

import torch
from torch import Tensor

from core import tree
from core.distributed import shards
from core.optim import Clock, apply_gradients, chain, fused
from core.optim.transforms import clip_factor
from core.state import State, device_of, replace
from core.task import Average, Task
from core.train.initial import own_parts
from core.train.layout import Layout
from core.tree import Params, Tree


def clip(grads: Params, opt_state: Tree, layout: Layout, whole_norm: Tensor | None = None) -> None:
    """Replaces the dict's gradients by clipped ones. `whole_norm` is that of them all, if it is known."""
    names = [name for name in opt_state["clip"]["mask"] if name in grads]
    if not names:
        return
    norm = whole_norm
    if norm is None or len(names) < len(grads):
        norm = shards.global_norm({name: grads[name] for name in names}, layout.params)
    tree.rescale(grads, clip_factor(norm, opt_state), names)


def optimize(
    task: Task,
    state: State,
    grads: Params,
    unused: tuple[str, ...],
    clock: Clock,
    layout: Layout,
    in_place_if: Tensor | None,
) -> State:
    """The state after the task's optimiser, by torch's fused kernels where they compute the same.

    Args:
        grads: Emptied on the way, to free their memory.
        unused: Parameters that had no gradient, and stay as they are.
        in_place_if: A boolean scalar. A fused kernel then overwrites the state's own tensors if it is true,
            and leaves them if it is false.
    """
    # With `Recipe.shard_optimizer`, each process updates only its own shard of these parameters.
    cuts = {name: cut for name, cut in layout.moments.items() if name in grads}
    grads.update(own_parts(grads, cuts))
    params = own_parts(state["params"], cuts)
    opt_state = dict(state["opt"])
    clipping = {"clip": opt_state.pop("clip")} if task.recipe.clip_norm else {}

    is_plain = in_place_if is not None or not tree.is_differentiated(grads, params, opt_state)
    if is_plain and not unused and fused.can_fuse(task.optimizer, opt_state, grads):
        params, opt_state = fused.apply(task.optimizer, grads, opt_state, params, clock, finite=in_place_if)
    else:
        in_place_if = None
        clock = clock.to(device_of(state))
        params, opt_state = apply_gradients(chain(task.optimizer), grads, opt_state, params, clock, unused)

    if cuts:  # Every process needs the whole parameters again.
        gathered = {name: state["params"][name] for name in cuts}
        if in_place_if is None:
            gathered = tree.map_leaves(torch.empty_like, gathered)
        shards.all_gather_into({name: params[name] for name in cuts}, gathered, cuts)
        params |= gathered
    return replace(state, params=params, opt=clipping | opt_state)


def average(ema: Average, state: State, clock: Clock, only_if: Tensor | None, *, in_place: bool) -> State:
    """The state with its EMA moved towards its parameters and buffers: e ← e + (1 − decay) · (θ − e).

    Args:
        only_if: A boolean scalar. If it is false, the average stays as it is.
    """
    device = device_of(state)
    if tree.is_traced():  # Eager operators accept a host scalar beside a device tensor; traced ones do not.
        clock = clock.to(device)
    # The decay's schedule counts only the steps that were not skipped.
    applied_clock = clock._replace(step=clock.step - state["skipped"])
    decay = ema.schedule(torch.zeros_like(clock.step) + ema.decay, applied_clock)
    weight = 1 - decay.to(device, non_blocking=True)
    if only_if is not None:
        weight = weight * only_if
    averages = state["ema"]
    if in_place:
        tree.lerp_in_place(
            averages["params"] | averages["buffers"], state["params"] | state["buffers"], weight
        )
        return state
    params = tree.lerp(averages["params"], state["params"], weight)
    buffers = tree.lerp(averages["buffers"], state["buffers"], weight)
    return replace(state, ema={"params": params, "buffers": buffers})
