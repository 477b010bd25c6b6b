"""The named optimisers. Each follows its namesake in `torch.optim`, where it has one."""

import torch

from core.optim.directions import scale_by_lion, scale_by_muon
from core.optim.rules import Rule, everything
from core.optim.schedules import Schedule, constant
from core.optim.transforms import (
    Transform,
    add_weight_decay,
    chain,
    scale_by_adam,
    scale_by_momentum,
    scale_by_rate,
)


def sgd(
    lr: float,
    schedule: Schedule = constant,
    *,
    momentum: float = 0.0,
    momentum_schedule: Schedule = constant,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    decayed: Rule = everything,
) -> Transform:
    """Stochastic gradient descent with momentum and L2 decay."""
    return chain(
        add_weight_decay(weight_decay, decayed),
        scale_by_momentum(momentum, nesterov, momentum_schedule),
        scale_by_rate(lr, schedule),
    )


def adam(
    lr: float,
    schedule: Schedule = constant,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decayed: Rule = everything,
) -> Transform:
    """Adam with L2 decay."""
    return chain(
        add_weight_decay(weight_decay, decayed), scale_by_adam(*betas, eps), scale_by_rate(lr, schedule)
    )


def adamw(
    lr: float,
    schedule: Schedule = constant,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    decayed: Rule = everything,
) -> Transform:
    """Adam with decoupled decay (Loshchilov and Hutter, 2019), which the rate multiplies."""
    return chain(
        scale_by_adam(*betas, eps), add_weight_decay(weight_decay, decayed), scale_by_rate(lr, schedule)
    )


def lion(
    lr: float,
    schedule: Schedule = constant,
    *,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    decayed: Rule = everything,
) -> Transform:
    """Lion (Chen et al., 2023): θ ← θ − rate · (sign(β₁·m + (1 − β₁)·g) + decay · θ)."""
    return chain(scale_by_lion(*betas), add_weight_decay(weight_decay, decayed), scale_by_rate(lr, schedule))


def muon(
    lr: float,
    schedule: Schedule = constant,
    *,
    momentum: float = 0.95,
    nesterov: bool = True,
    weight_decay: float = 0.1,
    decayed: Rule = everything,
    steps: int = 5,
    adjustment: str = "original",
    dtype: torch.dtype = torch.bfloat16,
) -> Transform:
    """Muon (Jordan et al., 2024) with decoupled decay, for matrices and kernels. See `scale_by_muon`.

    Args:
        steps: Newton-Schulz iterations.
        dtype: What they compute in. On a CPU without bfloat16 instructions, float32 is much faster.
    """
    return chain(
        scale_by_muon(momentum, nesterov, steps, adjustment, dtype),
        add_weight_decay(weight_decay, decayed),
        scale_by_rate(lr, schedule),
    )
