"""Gradient transforms that chain, as in optax.

A chain's state is one dict with an entry for each transform. An entry keeps its hyperparameters
under "hyper", as float64 scalars, so that runs can differ in them and share a step function.
"""

import math
import types
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from core import tree
from core.errors import InvalidArgument, abridge
from core.optim.rules import Multipliers, Rule, everything
from core.optim.schedules import Clock, Schedule, check_schedule, constant
from core.tree import Params, Tree

_CLIP_EPS = 1e-6  # As in `torch.nn.utils.clip_grad_norm_`.

Update: TypeAlias = Callable[[Params, Tree, Params, Clock], tuple[Params, Tree]]

# The a, b and c of `orthogonalize`, from Jordan et al.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_SMALLEST_NORM = 1e-7
_ADAMW_MEAN_SQUARE = 0.04  # AdamW's updates have a root mean square of about 0.2.
RATE_ADJUSTMENTS = ("original", "match_rms_adamw")


class Stage(NamedTuple):
    """What one link of a chain is, so that a chain of known links can run as one fused kernel.

    Attributes:
        entry: The name of its entry in the state. It is empty for a user's transform.
        schedule: That of its learning rate or momentum.
        groups: The transform of each group, if it is a `partition`.
    """

    entry: str = ""
    schedule: Schedule = constant
    nesterov: bool = False
    groups: "Mapping[str, Transform]" = types.MappingProxyType({})


class Outline(NamedTuple):
    """The stages that an `update` function goes through. It says nothing about any other function."""

    update: Update
    stages: tuple[Stage, ...]


class Transform(NamedTuple):
    """A pure optimiser, or a part of one.

    >>> def update(grads, state, params, clock):
    ...     return {name: grad.sign() for name, grad in grads.items()}, state
    >>> sign_sgd = chain(Transform(lambda params: {}, update), scale_by_rate(0.01))

    Attributes:
        init: params → state, a nested dict of tensors, which may be empty.
        update: (gradients, state, params, clock) → (updates, state). The step adds the updates of the
            whole chain to the parameters.
        leafwise: Whether `update` may be given some of the gradients at a time. Each call gets the same
            state and whole tensors, and returns the state with its per-parameter dicts cut down to those.
        elementwise: Whether it treats each value of a parameter alone, and so may be given a slice of one.
        outline: Set by this package's own transforms.
    """

    init: Callable[[Params], Tree]
    update: Update
    leafwise: bool = False
    elementwise: bool = False
    outline: Outline | None = None


def stages_of(transform: Transform) -> tuple[Stage, ...]:
    """The transform's stages. One whose `update` is a user's is a single stage, without a name."""
    outline = transform.outline
    return outline.stages if outline and outline.update is transform.update else (Stage(),)


def link(
    init: Callable[[Params], Tree],
    update: Update,
    stage: Stage,
    *,
    leafwise: bool = True,
    elementwise: bool = True,
) -> Transform:
    """One of this package's transforms."""
    check_schedule(stage.schedule)
    return Transform(init, update, leafwise, elementwise, Outline(update, (stage,)))


def check_transform(optimizer: object) -> None:
    """Refuses what is not a `Transform`, such as one of torch's optimisers."""
    if not isinstance(optimizer, Transform):
        name = getattr(optimizer, "__name__", type(optimizer).__name__)
        raise TypeError(
            f"An optimiser is a core.optim.Transform, such as optim.adamw(1e-3), and not {name}. "
            "optim.from_torch(torch.optim.RMSprop, lr=0.01) makes one of any of torch's."
        )


def chain(*transforms: Transform) -> Transform:
    """Applies transforms in order, each to the updates of the one before. With none, it is the identity."""
    for transform in transforms:
        check_transform(transform)
    stages = tuple(stage for transform in transforms for stage in stages_of(transform))
    # A transform is not shown the entries that are known to be another's.
    known = {stage.entry for stage in stages}
    hidden = [known - {stage.entry for stage in stages_of(transform)} for transform in transforms]

    def init(params: Params) -> Tree:
        state: Tree = {}
        for transform in transforms:
            entries = _checked_state(transform.init(params), "init")
            shared = entries.keys() & state.keys()
            if shared:
                raise ValueError(
                    f"Two transforms of a chain both keep the state {sorted(shared)}. "
                    "To give parameters optimisers of their own, use optim.partition."
                )
            state |= entries
        return state

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        for transform, others in zip(transforms, hidden, strict=True):
            own_state = {name: entry for name, entry in state.items() if name not in others}
            updates, own_state = transform.update(updates, own_state, params, clock)
            state = state | _checked_state(own_state, "update")
        return updates, state

    return Transform(
        init,
        update,
        leafwise=all(transform.leafwise for transform in transforms),
        elementwise=all(transform.elementwise for transform in transforms),
        outline=Outline(update, stages),
    )


def _checked_state(state: Tree, function: str) -> Tree:
    if not isinstance(state, dict):
        raise TypeError(
            f"A Transform's {function} gives its state as a dict of tensors, which may be nested or empty, "
            f"and not as a {type(state).__name__}."
        )
    return state


def hyperparameters(**values: float | Tensor) -> Params:
    """Numbers as the state keeps them: float64 scalars. A tensor keeps its place in autograd's graph."""
    return {name: torch.as_tensor(value, dtype=torch.float64).clone() for name, value in values.items()}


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

    return link(init, update, Stage("clip"), leafwise=False, elementwise=False)


def add_weight_decay(decay: float, rule: Rule = everything) -> Transform:
    """g ← g + decay · θ, for the rule's parameters.

    Before the momentum or Adam transform in a chain it is an L2 penalty, and after it decoupled weight decay.
    """
    if not isinstance(decay, Tensor) and decay == 0:
        return chain()

    def init(params: Params) -> Tree:
        return {"weight_decay": {"hyper": hyperparameters(decay=decay), "mask": _mask(rule, params)}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        entry = state["weight_decay"]
        chosen = {name: x for name, x in updates.items() if name in entry["mask"]}
        return updates | tree.add_scaled(chosen, params, entry["hyper"]["decay"]), state

    return link(init, update, Stage("weight_decay"))


def scale_by_momentum(momentum: float, nesterov: bool = False, schedule: Schedule = constant) -> Transform:
    """Momentum: v ← μ·v + g, with μ = schedule(momentum). The update is v, or g + μ·v with `nesterov`."""

    def init(params: Params) -> Tree:
        return {"momentum": {"hyper": hyperparameters(momentum=momentum), "velocity": zeros(params)}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        mu = schedule(state["momentum"]["hyper"]["momentum"], clock)
        velocity = tree.add_scaled(updates, state["momentum"]["velocity"], mu)
        updates = tree.add_scaled(updates, velocity, mu) if nesterov else velocity
        return updates, updated(state, "momentum", velocity=velocity)

    return link(init, update, Stage("momentum", schedule, nesterov))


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

    return link(init, update, Stage("adam"))


def scale_by_name(multipliers: Multipliers) -> Transform:
    """Per-parameter factors on the learning rate, such as `layer_decay` gives. Chain it last."""

    def init(params: Params) -> Tree:
        return {"multipliers": {"hyper": hyperparameters(**multipliers(params))}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        factors: dict[str, Tensor] = state["multipliers"]["hyper"]
        scaled = {name: x * factors[name].to(x.dtype) for name, x in updates.items() if name in factors}
        return updates | scaled, state

    return link(init, update, Stage("multipliers"))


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

    return link(init, update, Stage("rate", schedule))


def scale_by_lion(b1: float = 0.9, b2: float = 0.99) -> Transform:
    """Lion: the update is sign(β₁·m + (1 − β₁)·g), and then m ← β₂·m + (1 − β₂)·g (Chen et al., 2023)."""

    def init(params: Params) -> Tree:
        return {"lion": {"hyper": hyperparameters(b1=b1, b2=b2), "mean": zeros(params)}}

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        hyper = state["lion"]["hyper"]
        mean = {name: state["lion"]["mean"][name] for name in updates}
        signs = tree.sign(tree.lerp(mean, updates, 1 - hyper["b1"]))
        new_mean = tree.lerp(mean, updates, 1 - hyper["b2"])
        return signs, updated(state, "lion", mean=new_mean)

    return link(init, update, Stage("lion"))


def orthogonalize(matrix: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Brings the singular values of `matrix` [R, C] near 1, by Newton-Schulz iterations in `dtype`.

    X starts as the matrix over its Frobenius norm. Each iteration is X ← a·X + (b·A + c·A²)·X, with A = X·Xᵀ.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.to(dtype)
    if is_tall:
        x = x.T  # A is then the smaller of the two products.
    x = x / tree.global_norm({"x": x}).clamp(min=_SMALLEST_NORM)
    for _ in range(steps):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.addmm(x, polynomial, x, beta=a)
    if is_tall:
        x = x.T
    return x.to(matrix.dtype)


def scale_by_muon(
    momentum: float = 0.95,
    nesterov: bool = True,
    steps: int = 5,
    adjustment: str = "original",
    dtype: torch.dtype = torch.bfloat16,
) -> Transform:
    """Muon (Jordan et al., 2024): m ← μ·m + (1 − μ)·g, and the update is m, orthogonalised.

    A kernel [R, ...] counts as a matrix [R, C].

    Args:
        momentum: μ.
        nesterov: Orthogonalises μ·m + (1 − μ)·g in place of m.
        steps, dtype: The number of Newton-Schulz iterations, and what they compute in.
        adjustment: The update is multiplied by √max(1, R / C) if "original", and by 0.2 · √max(R, C) if
            "match_rms_adamw", with which AdamW's rate and decay carry over (Liu et al., 2025).
    """
    if adjustment not in RATE_ADJUSTMENTS:
        raise InvalidArgument(f"Muon's adjustment is {' or '.join(RATE_ADJUSTMENTS)}, not {adjustment!r}.")

    def init(params: Params) -> Tree:
        unfit = [name for name, param in params.items() if param.ndim < 2 or param.is_complex()]
        if unfit:
            raise InvalidArgument(
                f"Muon updates real matrices, unlike {abridge(unfit)}. Give the others to another optimiser, "
                "with optim.partition."
            )
        return {"muon": {"hyper": hyperparameters(momentum=momentum), "mean": zeros(params)}}

    def direction(x: Tensor) -> Tensor:
        rows = x.shape[0]
        columns = x.shape[1:].numel()
        if adjustment == "original":
            squared_scale = max(1, rows / columns)
        else:
            squared_scale = _ADAMW_MEAN_SQUARE * max(rows, columns)
        matrix = orthogonalize(x.reshape(rows, columns), steps, dtype) * math.sqrt(squared_scale)
        return matrix.contiguous().view(x.shape)

    def update(updates: Params, state: Tree, params: Params, clock: Clock) -> tuple[Params, Tree]:
        mu = state["muon"]["hyper"]["momentum"]
        mean = {name: state["muon"]["mean"][name] for name in updates}
        mean = tree.lerp(mean, updates, 1 - mu)
        momenta = tree.lerp(updates, mean, mu) if nesterov else mean
        return tree.map_leaves(direction, momenta), updated(state, "muon", mean=mean)

    return link(init, update, Stage("muon"), elementwise=False)
