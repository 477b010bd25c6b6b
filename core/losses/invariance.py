"""Penalties on how a loss differs between environments.

Environments are weights [..., B, E]: how much each of B examples belongs to each of E environments. A row
of zeros leaves its example out, and leading axes hold several partitions of one batch. Means are over all
processes, so every process gets the same penalty [...]. Empty environments do not count.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from core import distributed
from core.errors import InvalidArgument
from core.losses.classification import full_precision


def environment_means(values: Tensor, environments: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted means [..., E] of `values` [B], and which environments have any weight."""
    values, environments = full_precision(values)[:, None], full_precision(environments)
    sums = torch.where(environments > 0, environments * values, 0).sum(-2)
    sums, sizes = distributed.all_reduce(torch.stack([sums, environments.sum(-2).to(sums.dtype)])).unbind()
    return sums / torch.where(sizes > 0, sizes, 1), sizes > 0


def loss_slopes(loss: Callable[..., Tensor], outputs: Tensor, *args: Any) -> Tensor:
    """∂ℓ_i(w · outputs_i)/∂w at w = 1, [B], differentiable in `outputs` [B, ...].

    Args:
        loss: (outputs, *args) → one value for each example, which depends on that example alone.
    """
    ones = outputs.new_ones(len(outputs), *[1] * (outputs.ndim - 1))

    def total(scales: Tensor) -> Tensor:
        values = loss(scales * outputs, *args)
        if values.shape[:1] != outputs.shape[:1]:
            raise InvalidArgument(
                f"The IRM penalty needs a loss for each of the {len(outputs)} examples, but got the shape "
                f"{list(values.shape)}. A mean would make it too small by the batch size squared.\n"
                'With one of torch\'s losses, pass reduction="none".'
            )
        return values.sum()

    return torch.func.grad(total)(ones).flatten()


def slope_penalty(slopes: Tensor, environments: Tensor) -> Tensor:
    """mean_e g_e², where g_e is environment e's mean of `slopes` [B]."""
    means, present = environment_means(slopes, environments)
    return means.square().sum(-1) / present.sum(-1).clamp(min=1)


def irm_penalty(loss: Callable[..., Tensor], outputs: Tensor, *args: Any, environments: Tensor) -> Tensor:
    """The IRMv1 penalty (Arjovsky et al., 2019) of any per-example loss: `slope_penalty` of `loss_slopes`.

    >>> outputs, targets = torch.tensor([1.0, 2.0]), torch.tensor([0.0, 1.0])
    >>> float(irm_penalty(lambda x, y: (x - y) ** 2, outputs, targets, environments=torch.eye(2)))
    10.0
    """
    return slope_penalty(loss_slopes(loss, full_precision(outputs), *args), environments)


def variance_penalty(losses: Tensor, environments: Tensor) -> Tensor:
    """The unbiased variance of the environments' mean `losses` [B] (Krueger et al., 2021); 0 for just one."""
    means, present = environment_means(losses, environments)
    count = present.sum(-1, keepdim=True)
    deviations = (means - means.sum(-1, keepdim=True) / count.clamp(min=1)) * present
    return (deviations.square() / (count - 1).clamp(min=1)).sum(-1)
