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
from core.nn.layers import full_precision, no_autocast


def environment_means(values: Tensor, environments: Tensor) -> tuple[Tensor, Tensor]:
    """Each environment's weighted mean of per-example values, over all processes.

    Args:
        values: [B].
        environments: [..., B, E] weights: how much each example belongs to each environment.

    Returns:
        The means [..., E], 0 for an empty environment, and a boolean mask [..., E] of the others.
    """
    values = full_precision(values)[:, None]
    environments = full_precision(environments)
    sums = torch.where(environments > 0, environments * values, 0).sum(-2)
    sizes = environments.sum(-2).to(sums.dtype)
    sums, sizes = distributed.all_reduce(torch.stack([sums, sizes])).unbind()
    return sums / torch.where(sizes > 0, sizes, 1), sizes > 0


def loss_slopes(loss: Callable[..., Tensor], outputs: Tensor, *args: Any) -> Tensor:
    """Each example's derivative by IRMv1's dummy classifier: ∂ℓ_i(w · outputs_i)/∂w at w = 1.

    Args:
        loss: (outputs, *args) → one value for each example, which depends on that example alone.
        outputs: [B, ...], such as logits.

    Returns:
        [B], differentiable in `outputs`.
    """
    # A scale for each example, so that one gradient of the summed loss gives every slope.
    trailing_axes = [1] * (outputs.ndim - 1)
    ones = outputs.new_ones([len(outputs), *trailing_axes])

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
    """mean_e g_e², where g_e is environment e's mean slope: the IRMv1 penalty, given `loss_slopes`.

    Args:
        slopes: [B].
        environments: [..., B, E] weights. The result is [...].
    """
    means, present = environment_means(slopes, environments)
    return means.square().sum(-1) / present.sum(-1).clamp(min=1)


def irm_penalty(loss: Callable[..., Tensor], outputs: Tensor, *args: Any, environments: Tensor) -> Tensor:
    """The IRMv1 penalty (Arjovsky et al., 2019) of any per-example loss.

    It is mean_e (∂R_e(w · outputs)/∂w at w = 1)², where R_e is environment e's mean loss.

    Args:
        loss: (outputs, *args) → each example's loss [B].
        outputs: [B, ...], such as logits.
        environments: [..., B, E] weights. The result is [...].

    >>> outputs, targets = torch.tensor([1.0, 2.0]), torch.tensor([0.0, 1.0])
    >>> float(irm_penalty(lambda x, y: (x - y) ** 2, outputs, targets, environments=torch.eye(2)))
    10.0
    """
    return slope_penalty(loss_slopes(loss, full_precision(outputs), *args), environments)


def variance_penalty(losses: Tensor, environments: Tensor) -> Tensor:
    """The V-REx penalty (Krueger et al., 2021): the unbiased variance of the environments' mean losses.

    Args:
        losses: [B].
        environments: [..., B, E] weights. The result is [...], and 0 where fewer than two are present.
    """
    means, present = environment_means(losses, environments)
    count = present.sum(-1, keepdim=True)
    overall_mean = means.sum(-1, keepdim=True) / count.clamp(min=1)
    deviations = (means - overall_mean) * present
    return (deviations.square() / (count - 1).clamp(min=1)).sum(-1)


def fishr_penalty(
    loss: Callable[..., Tensor], outputs: Tensor, features: Tensor, *args: Any, environments: Tensor
) -> Tensor:
    """The Fishr penalty (Rame et al., 2022): Σ_e ‖v_e − mean v‖².

    v_e is the variance, over environment e's examples, of each entry of the last layer's gradient, for its
    weight and its bias. An example's gradient is δ ⊗ [h, 1], with δ = ∂ℓ/∂outputs, so none has to be formed.

    Args:
        loss: (outputs, *args) → each example's loss [B].
        outputs: [B] or [B, C], which a linear layer has made of the `features` h [B, D].
        environments: [B, E] weights.
    """
    slopes = torch.func.grad(lambda x: loss(x, *args).sum())
    deltas = slopes(full_precision(outputs)).reshape(len(outputs), -1)
    inputs = torch.nn.functional.pad(features.flatten(1).to(deltas.dtype), (0, 1), value=1)
    weights = environments.to(deltas.dtype)[:, :, None]
    sizes = distributed.all_reduce(weights.sum(0))[:, :, None]  # [E, 1, 1]
    with no_autocast(inputs):
        sums = [(weights * deltas[:, None] ** power).flatten(1).T @ inputs**power for power in (1, 2)]
    moments = distributed.all_reduce(torch.stack(sums)).unflatten(1, (len(sizes), -1))
    mean, mean_square = moments / torch.where(sizes > 0, sizes, 1)
    variances = mean_square - mean.square()  # [E, C, D + 1], and 0 for an empty environment.
    is_present = sizes > 0
    overall = variances.sum(0) / is_present.sum().clamp(min=1)
    return ((variances - overall) * is_present).square().sum()


def group_dro(losses: Tensor, groups: Tensor, logits: Tensor, step_size: float) -> tuple[Tensor, Tensor]:
    """Online GroupDRO (Sagawa et al., 2020): q_g ← q_g · exp(η · R_g), normalised; and then Σ_g q_g · R_g.

    R_g is group g's mean loss, or 0 if the batch lacks it. No gradient goes through q.

    Args:
        losses: [B].
        groups: [B, G] weights.
        logits: log q [G], up to a constant. They start as zeros.
        step_size: η.

    Returns:
        The objective, and the new logits.
    """
    risks, _ = environment_means(losses, groups)
    updated = (logits + step_size * risks.detach()).log_softmax(0)
    return (updated.exp() * risks).sum(), updated
