"""The named optimisers. Each follows its namesake in `torch.optim`, where it has one."""

import torch

from core.optim.rules import Rule, everything
from core.optim.schedules import Schedule, constant
from core.optim.transforms import (
    Transform,
    add_weight_decay,
    chain,
    scale_by_adam,
    scale_by_lion,
    scale_by_momentum,
    scale_by_muon,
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
    """Stochastic gradient descent with momentum (Sutskever et al., 2013) and an L2 penalty, as torch has it.

        g ← g + λ·θ
        v ← μ·v + g
        θ ← θ − lr · v, or θ − lr · (g + μ·v) with `nesterov`

    Args:
        lr, schedule: The base learning rate, and its schedule.
        momentum, momentum_schedule: μ, and its schedule.
        weight_decay, decayed: λ, and the parameters that it applies to.
    """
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
    """Adam (Kingma and Ba, 2015) with an L2 penalty. At update t, counted from 1:

        g ← g + λ·θ
        m ← β₁·m + (1 − β₁)·g,   m̂ = m / (1 − β₁ᵗ)
        v ← β₂·v + (1 − β₂)·g²,  v̂ = v / (1 − β₂ᵗ)
        θ ← θ − lr · m̂ / (√v̂ + ε)

    Args:
        lr, schedule: The base learning rate, and its schedule.
        betas, eps: (β₁, β₂) and ε.
        weight_decay, decayed: λ, and the parameters that it applies to.
    """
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
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

        θ ← θ − lr · (m̂ / (√v̂ + ε) + λ·θ)

    m̂ and v̂ are `adam`'s, of the plain gradient. As in torch, the learning rate multiplies the decay.

    Args:
        lr, schedule: The base learning rate, and its schedule.
        betas, eps: (β₁, β₂) and ε.
        weight_decay, decayed: λ, and the parameters that it applies to.
    """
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
    """Lion (Chen et al., 2023), with decoupled weight decay.

        θ ← θ − lr · (sign(β₁·m + (1 − β₁)·g) + λ·θ)
        m ← β₂·m + (1 − β₂)·g

    Args:
        lr, schedule: The base learning rate, and its schedule.
        betas: (β₁, β₂).
        weight_decay, decayed: λ, and the parameters that it applies to.
    """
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
    """Muon (Jordan et al., 2024) with decoupled weight decay, for matrices and convolution kernels.

        m ← μ·m + (1 − μ)·g
        θ ← θ − lr · (scale · orthogonalize(m) + λ·θ)

    Args:
        lr, schedule: The base learning rate, and its schedule.
        momentum, nesterov, adjustment: See `scale_by_muon`. The adjustment gives the scale.
        weight_decay, decayed: λ, and the parameters that it applies to.
        steps: Newton-Schulz iterations.
        dtype: What they compute in. On a CPU without bfloat16 instructions, float32 is much faster.
    """
    return chain(
        scale_by_muon(momentum, nesterov, steps, adjustment, dtype),
        add_weight_decay(weight_decay, decayed),
        scale_by_rate(lr, schedule),
    )
