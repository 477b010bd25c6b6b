"""Transforms that keep the direction of a momentum and discard its size: Lion's sign, and Muon's matrices."""

import math

import torch
from torch import Tensor

from core import tree
from core.errors import InvalidArgument, abridge
from core.optim.schedules import Clock
from core.optim.transforms import Stage, Transform, hyperparameters, link, updated, zeros
from core.tree import Params, Tree

# The a, b and c of `orthogonalize`, from Jordan et al.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_SMALLEST_NORM = 1e-7
_ADAMW_MEAN_SQUARE = 0.04  # AdamW's updates have a root mean square of about 0.2.
RATE_ADJUSTMENTS = ("original", "match_rms_adamw")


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
