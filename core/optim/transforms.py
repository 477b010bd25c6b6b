"""Gradient transforms that chain, as in optax.

A chain's state is one dict with an entry for each transform. An entry keeps its hyperparameters
under "hyper", as float64 scalars, so that runs can differ in them and share a step function.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core import tree
from core.optim.rules import Multipliers, Rule, everything
from core.optim.schedules import Clock, Schedule, constant
from core.tree import Params, Tree

_CLIP_EPS = 1e-6  # As in `torch.nn.utils.clip_grad_norm_`.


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
        schedule: That of its learning rate or momentum.
    """

    entry: str
    schedule: Schedule = constant
    nesterov: bool = False


def stages_of(transform: Transform) -> tuple[Stage, ...] | None:
    """The transform's stages, or None if it has any of another kind."""
    return getattr(transform.update, "stages", None)


def _fusable(init: Any, update: Any, stage: Stage) -> Transform:
    # The mark is on the function, so that `transform._replace(update=...)` loses it.
    update.stages = (stage,)
    return Transform(init, update, leafwise=True, elementwise=True)


def chain(*transforms: Transform) -> Transform:
    """Applies transforms in order, each to the updates of the one before. With none, it is the identity."""

    def init(params: Params) -> Tree:
        state: Tree = {}
        for transform in transforms:
            entries = transform.init(params)
            shared = entries.keys() & state.keys()
            if shared:
                raise ValueError(
                    f"Two transforms of a chain both keep the state {sorted(shared)}. "
                    "To give parameters optimisers of their own, use optim.partition."
                )
            state |= entries
        return state

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        for transform in transforms:
            updates, state = transform.update(updates, state, params, clock)
        return updates, state

    vars(update)["stages"] = _joined_stages(transforms)
    return Transform(
        init,
        update,
        leafwise=all(transform.leafwise for transform in transforms),
        elementwise=all(transform.elementwise for transform in transforms),
    )


def _joined_stages(transforms: Sequence[Transform]) -> tuple[Stage, ...] | None:
    joined: tuple[Stage, ...] = ()
    for transform in transforms:
        stages = stages_of(transform)
        if stages is None:
            return None
        joined += stages
    return joined


def hyperparameters(**values: float) -> Params:
    """Numbers as the state keeps them: float64 scalars."""
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


def zeros(params: Params) -> Params:
    """Zeros like each parameter, as a moment starts."""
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
    return (state["clip"]["hyper"]["max_norm"] / (norm + _CLIP_EPS)).clamp(max=1)


def clip_by_global_norm(max_norm: float, rule: Rule = everything) -> Transform:
    """g ← g · min(1, max_norm / (‖g‖ + 1e-6)), with norm and scaling over the rule's parameters."""

    def init(params: Params) -> Tree:
        return {"clip": {"hyper": hyperparameters(max_norm=max_norm), "mask": _mask(rule, params)}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        chosen = {name: updates[name] for name in state["clip"]["mask"] if name in updates}
        if not chosen:
            return updates, state
        factor = clip_factor(tree.global_norm(chosen), state)
        return updates | tree.multiply(chosen, factor), state

    return Transform(init, update)


def add_weight_decay(decay: float, rule: Rule = everything) -> Transform:
    """g ← g + decay · θ, for the rule's parameters.

    Before the momentum or Adam transform in a chain it is an L2 penalty, and after it decoupled weight decay.
    """
    if not decay:
        return chain()

    def init(params: Params) -> Tree:
        return {"weight_decay": {"hyper": hyperparameters(decay=decay), "mask": _mask(rule, params)}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        entry = state["weight_decay"]
        chosen = {name: x for name, x in updates.items() if name in entry["mask"]}
        return updates | tree.add_scaled(chosen, params, entry["hyper"]["decay"]), state

    return _fusable(init, update, Stage("weight_decay"))


def scale_by_momentum(momentum: float, nesterov: bool = False, schedule: Schedule = constant) -> Transform:
    """Momentum: v ← μ·v + g, with μ = schedule(momentum). The update is v, or g + μ·v with `nesterov`."""

    def init(params: Params) -> Tree:
        return {"momentum": {"hyper": hyperparameters(momentum=momentum), "velocity": zeros(params)}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        mu = schedule(state["momentum"]["hyper"]["momentum"], clock)
        velocity = tree.add_scaled(updates, state["momentum"]["velocity"], mu)
        updates = tree.add_scaled(updates, velocity, mu) if nesterov else velocity
        return updates, updated(state, "momentum", velocity=velocity)

    return _fusable(init, update, Stage("momentum", schedule, nesterov))


def _as_real(tensors: Params) -> Params:
    """Views each complex tensor as a real one, with a last axis of 2."""
    return {
        name: torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for name, x in tensors.items()
    }


def _as_original(tensors: Params, like: Params) -> Params:
    """Undoes `_as_real`."""
    return {name: torch.view_as_complex(x) if like[name].is_complex() else x for name, x in tensors.items()}


def scale_by_adam(b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Transform:
    """Adam's update m̂ / (√v̂ + ε), from bias-corrected EMAs of g and g² (Kingma and Ba, 2015).

    As in `torch.optim`, a parameter's correction counts only the updates that it took part in, and a complex
    number is a pair of real ones.
    """

    def init(params: Params) -> Tree:
        entry = {
            "hyper": hyperparameters(b1=b1, b2=b2, eps=eps),
            "count": torch.tensor(0),
            "missed": {},
            "mean": zeros(params),
            "square": zeros(params),
        }
        return {"adam": entry}

    def bias_corrected_step(mean: Params, square: Params, count: Tensor, hyper: Params) -> Params:
        # With r = √(1 − β₂ᵗ), the step is m / (√v + ε·r) · r / (1 − β₁ᵗ). Folding both corrections into
        # scalars saves a pass over the parameters.
        root = torch.sqrt(1 - hyper["b2"] ** count)
        ratio = tree.divide(mean, tree.add(tree.sqrt(square), hyper["eps"] * root))
        return tree.multiply(ratio, root / (1 - hyper["b1"] ** count))

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        entry = state["adam"]
        hyper = entry["hyper"]
        grads = _as_real(updates)
        count = entry["count"] + 1
        mean = _as_real({name: entry["mean"][name] for name in grads})
        square = _as_real({name: entry["square"][name] for name in grads})
        mean = tree.lerp(mean, grads, 1 - hyper["b1"])
        square = tree.lerp(square, tree.multiply(grads, grads), 1 - hyper["b2"])
        steps = bias_corrected_step(mean, square, count, hyper)
        for name, missed in entry.get("missed", {}).items():
            if name in grads:
                steps |= bias_corrected_step({name: mean[name]}, {name: square[name]}, count - missed, hyper)
        mean = _as_original(mean, updates)
        square = _as_original(square, updates)
        return _as_original(steps, updates), updated(state, "adam", count=count, mean=mean, square=square)

    return _fusable(init, update, Stage("adam"))


def scale_by_name(multipliers: Multipliers) -> Transform:
    """Per-parameter factors on the learning rate, such as `layer_decay` gives. Chain it last."""

    def init(params: Params) -> Tree:
        return {"multipliers": {"hyper": hyperparameters(**multipliers(params))}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        factors: dict[str, Tensor] = state["multipliers"]["hyper"]
        scaled = {name: x * factors[name].to(x.dtype) for name, x in updates.items() if name in factors}
        return updates | scaled, state

    return _fusable(init, update, Stage("multipliers"))


def scale_by_rate(lr: float, schedule: Schedule = constant) -> Transform:
    """Applies the learning rate: multiplies the updates by −factor · schedule(lr, clock).

    The state's "factor" starts at 1 and is for hooks to change, as a plateau schedule does.
    "current" is the rate last used, which the step reports.
    """

    def init(params: Params) -> Tree:
        return {"rate": {"hyper": hyperparameters(lr=lr)} | hyperparameters(factor=1.0, current=0.0)}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        rate = schedule(state["rate"]["hyper"]["lr"], clock) * state["rate"]["factor"]
        return tree.multiply(updates, -rate), updated(state, "rate", current=rate)

    return _fusable(init, update, Stage("rate", schedule))
