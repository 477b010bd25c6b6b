"""The named optimisers. Each follows its namesake in `torch.optim`."""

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
