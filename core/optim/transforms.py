"""Gradient transforms that chain, as in optax.

A chain's state is one dict with an entry for each transform. An entry keeps its hyperparameters
under "hyper", as float64 scalars, so that runs can differ in them and share a step function.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core import tree
from core.optim.rules import Rule, everything
from core.optim.schedules import Clock, Schedule, constant
from core.tree import Params, Tree


class Transform(NamedTuple):
    """A pure optimiser, or a part of one.

    Attributes:
        init: params → state.
        update: (gradients, state, params, clock) → (updates, state). The step adds the updates of the
            whole chain to the parameters.
        leafwise: Whether `update` may be given some of the gradients at a time. Each call gets the same
            state and whole tensors, and returns the state with its per-parameter dicts cut down to those.
        elementwise: Whether it treats each value of a parameter alone, and so may be given a slice of one.
    """

    init: Callable[[Params], Tree]
    update: Callable[[Params, Tree, Params, Clock], tuple[Params, Tree]]
    leafwise: bool = False
    elementwise: bool = False


class Stage(NamedTuple):
    """What one of this module's transforms is, so that a chain of them can run as one fused kernel.

    Attributes:
        entry: The name of its entry in the state.
    """

    entry: str
    schedule: Schedule = constant
    nesterov: bool = False


def stages_of(transform: Transform) -> tuple[Stage, ...] | None:
    """The transform's stages, or None if it has any of another kind."""
    return getattr(transform.update, "stages", None)


def _staged(init: Any, update: Any, stage: Stage) -> Transform:
    # On the function, so that a transform that is given another one is not taken for this.
    update.stages = (stage,)
    return Transform(init, update, leafwise=True, elementwise=True)


def chain(*transforms: Transform) -> Transform:
    """Applies transforms in order."""

    def init(params: Params) -> Tree:
        state: Tree = {}
        for transform in transforms:
            own = transform.init(params)
            if shared := own.keys() & state.keys():
                raise ValueError(
                    f"Two transforms of a chain both keep the state {sorted(shared)}. "
                    "To give parameters optimisers of their own, use optim.partition."
                )
            state |= own
        return state

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        for transform in transforms:
            updates, state = transform.update(updates, state, params, clock)
        return updates, state

    stages = [stages_of(transform) for transform in transforms]
    if all(each is not None for each in stages):
        vars(update)["stages"] = tuple(stage for each in stages for stage in each or ())
    return Transform(
        init, update, all(x.leafwise for x in transforms), all(x.elementwise for x in transforms)
    )


def hyperparameters(**values: float) -> Params:
    """Numbers as the state keeps them."""
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


def zeros(params: Params) -> Params:
    """A first moment for each parameter."""
    return tree.map_leaves(torch.zeros_like, params)


def _mask(rule: Rule, params: Params) -> Params:
    """A rule's choice as the keys of a tree, so that a compiled step does no pattern matching."""
    names = rule(params)
    if not names:
        raise ValueError("An optimiser's rule picked no parameter.")
    return {name: torch.tensor(True) for name in names}


def updated(state: Tree, name: str, **changes: Tree) -> Tree:
    """The state with some items of its entry `name` changed."""
    return state | {name: state[name] | changes}


def clip_factor(norm: Tensor, state: Tree) -> Tensor:
    """What `clip_by_global_norm` multiplies gradients of this norm by."""
    return (state["clip"]["hyper"]["max_norm"] / (norm + 1e-6)).clamp(max=1)


def clip_by_global_norm(max_norm: float, rule: Rule = everything) -> Transform:
    """g ← g · min(1, max_norm / (‖g‖ + 1e-6)), with norm and scaling over the rule's parameters."""

    def init(params: Params) -> Tree:
        return {"clip": {"hyper": hyperparameters(max_norm=max_norm), "mask": _mask(rule, params)}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        chosen = {name: updates[name] for name in state["clip"]["mask"] if name in updates}
        if not chosen:
            return updates, state
        return updates | tree.multiply(chosen, clip_factor(tree.global_norm(chosen), state)), state

    return Transform(init, update)


def add_weight_decay(decay: float, rule: Rule = everything) -> Transform:
    """g ← g + decay · θ: L2 decay before the momentum or Adam transform, decoupled decay after it."""

    def init(params: Params) -> Tree:
        return {"weight_decay": {"hyper": hyperparameters(decay=decay), "mask": _mask(rule, params)}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        own = state["weight_decay"]
        chosen = {name: x for name, x in updates.items() if name in own["mask"]}
        return updates | tree.add_scaled(chosen, params, own["hyper"]["decay"]), state

    return _staged(init, update, Stage("weight_decay")) if decay else chain()


def scale_by_momentum(momentum: float, nesterov: bool = False, schedule: Schedule = constant) -> Transform:
    """v ← μ·v + g. The update is v, or g + μ·v with Nesterov's form."""

    def init(params: Params) -> Tree:
        return {"momentum": {"hyper": hyperparameters(momentum=momentum), "velocity": zeros(params)}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        mu = schedule(state["momentum"]["hyper"]["momentum"], clock)
        velocity = tree.add_scaled(updates, state["momentum"]["velocity"], mu)
        updates = tree.add_scaled(updates, velocity, mu) if nesterov else velocity
        return updates, updated(state, "momentum", velocity=velocity)

    return _staged(init, update, Stage("momentum", schedule, nesterov))


def _as_real(tensors: Params) -> Params:
    return {
        name: torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for name, x in tensors.items()
    }


def _as_original(tensors: Params, like: Params) -> Params:
    return {name: torch.view_as_complex(x) if like[name].is_complex() else x for name, x in tensors.items()}


def scale_by_adam(b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Transform:
    """m̂ / (√v̂ + ε), from bias-corrected averages of g and g² (Kingma and Ba, 2015).

    As in `torch.optim`, a parameter's correction counts only the updates that it took part in, and a complex
    number is a pair of real ones.
    """

    def init(params: Params) -> Tree:
        moments = {"count": torch.tensor(0), "missed": {}, "mean": zeros(params), "square": zeros(params)}
        return {"adam": {"hyper": hyperparameters(b1=b1, b2=b2, eps=eps), **moments}}

    def corrected(mean: Params, square: Params, count: Tensor, hyper: Params) -> Params:
        # Both bias corrections are folded into scalars, which saves a pass over the parameters.
        root = torch.sqrt(1 - hyper["b2"] ** count)
        ratio = tree.divide(mean, tree.add(tree.sqrt(square), hyper["eps"] * root))
        return tree.multiply(ratio, root / (1 - hyper["b1"] ** count))

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        own, hyper, grads = state["adam"], state["adam"]["hyper"], _as_real(updates)
        count = own["count"] + 1
        mean = _as_real({name: own["mean"][name] for name in grads})
        square = _as_real({name: own["square"][name] for name in grads})
        mean = tree.lerp(mean, grads, 1 - hyper["b1"])
        square = tree.lerp(square, tree.multiply(grads, grads), 1 - hyper["b2"])
        steps = corrected(mean, square, count, hyper)
        for name, missed in own.get("missed", {}).items():
            if name in grads:
                steps |= corrected({name: mean[name]}, {name: square[name]}, count - missed, hyper)
        moments = {"mean": _as_original(mean, updates), "square": _as_original(square, updates)}
        return _as_original(steps, updates), updated(state, "adam", count=count, **moments)

    return _staged(init, update, Stage("adam"))


def scale_by_name(multipliers: Callable[[Params], dict[str, float]]) -> Transform:
    """Multiplies the named parameters' updates by constants. Chain it last; see `layer_decay`."""

    def init(params: Params) -> Tree:
        return {"multipliers": {"hyper": hyperparameters(**multipliers(params))}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        factors: dict[str, Tensor] = state["multipliers"]["hyper"]
        scaled = {name: x * factors[name].to(x.dtype) for name, x in updates.items() if name in factors}
        return updates | scaled, state

    return _staged(init, update, Stage("multipliers"))


def scale_by_rate(lr: float, schedule: Schedule = constant) -> Transform:
    """Multiplies by −factor · schedule(lr, clock).

    The state's "factor" starts at 1 and is for hooks to change, as a plateau schedule does.
    "current" is the rate last used, which the step reports.
    """

    def init(params: Params) -> Tree:
        return {"rate": {"hyper": hyperparameters(lr=lr), **hyperparameters(factor=1.0, current=0.0)}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        rate = schedule(state["rate"]["hyper"]["lr"], clock) * state["rate"]["factor"]
        return tree.multiply(updates, -rate), updated(state, "rate", current=rate)

    return _staged(init, update, Stage("rate", schedule))
