"""The pretraining objective: which tokens to hide, and what to predict there. Shapes are those of `model`."""

import math

import torch
from torch import Tensor

from core.losses import full_precision


def visible_steps(steps: int, ratio: float) -> int:
    """K = ⌈T' · (1 − ratio)⌉, unmoved by the ratio's rounding."""
    return math.ceil(round(steps * (1 - ratio), 6))


def motion_scores(patches: Tensor, temperature: float) -> Tensor:
    """[S, T', V']: each patch's mean change since the one before, over temperature · the joint's largest.

    At temperature 0 they are all zero, which masks uniformly.
    """
    change = patches.diff(dim=1).abs().mean(3)
    change = torch.cat([change[:, :1], change], 1)
    if not temperature:
        return torch.zeros_like(change)
    return change / (temperature * change.amax(1, keepdim=True) + 1e-10)


def choose_visible(scores: Tensor, uniform: Tensor, ratio: float) -> Tensor:
    """Each joint's visible times [S, K, V'], rising: those with the lowest scores after Gumbel noise."""
    keys = scores.log_softmax(1) - torch.log(1e-10 - torch.log(uniform + 1e-10))
    return keys.topk(visible_steps(scores.shape[1], ratio), dim=1, largest=False).indices.sort(1).values


def hidden_mask(visible: Tensor, steps: int) -> Tensor:
    """[S, T', V'], true for the tokens that the student does not see."""
    everything = visible.new_ones(visible.shape[0], steps, visible.shape[2], dtype=torch.bool)
    return everything.scatter(1, visible, False)


def motion(clips: Tensor, stride: int = 1) -> Tensor:
    """x[t + stride] − x[t], and zero in the last frames."""
    return torch.cat(
        [clips[:, :, stride:] - clips[:, :, :-stride], torch.zeros_like(clips[:, :, :stride])], 2
    )


def hidden_error(predicted: Tensor, target: Tensor, hidden: Tensor, standardize: bool) -> Tensor:
    """[S]: the mean squared error over channels and hidden tokens.

    Args:
        standardize: Gives each target token zero mean and unit (unbiased) variance first.
    """
    target = full_precision(target)
    if standardize:
        variance, mean = torch.var_mean(target, 3, keepdim=True)
        target = (target - mean) * torch.rsqrt(variance + 1e-6)
    return ((predicted - target).square().mean(3) * hidden).sum((1, 2)) / hidden.sum((1, 2))
