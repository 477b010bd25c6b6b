"""Motion-aware masking (MAMP: Mao et al., 2023), and the error at the masked tokens.

The axes are those of `model`.
"""

import math

import torch
from torch import Tensor

from core.losses import full_precision

_TINY = 1e-10
_VARIANCE_EPS = 1e-6


def visible_steps(steps: int, ratio: float) -> int:
    """K = ⌈T' · (1 − ratio)⌉, the time steps of each joint that the student sees."""
    # Without the rounding, 30 · (1 − 0.7) is a little over 9.
    return math.ceil(round(steps * (1 - ratio), 6))


def motion_scores(patches: Tensor, temperature: float) -> Tensor:
    """How much each token moves: I / (τ · max_t I), with I[t] the mean of |patch[t] − patch[t − 1]|.

    Args:
        patches: [S, T', V', values], from `to_patches`.
        temperature: τ. At 0 all scores are zero, which masks uniformly.

    Returns:
        [S, T', V']. The first time step has the second one's score.
    """
    change = patches.diff(dim=1).abs().mean(3)
    change = torch.cat([change[:, :1], change], 1)
    if not temperature:
        return torch.zeros_like(change)
    return change / (temperature * change.amax(1, keepdim=True) + _TINY)


def choose_visible(scores: Tensor, uniform: Tensor, ratio: float) -> Tensor:
    """Samples the time steps that the student sees: each joint's K lowest scores, after Gumbel noise.

    Args:
        scores: [S, T', V'], from `motion_scores`.
        uniform: [S, T', V'], random numbers in [0, 1).
        ratio: The fraction of the tokens to mask.

    Returns:
        [S, K, V'], in increasing order for each joint.
    """
    gumbel = -torch.log(_TINY - torch.log(uniform + _TINY))
    noisy_scores = scores.log_softmax(1) + gumbel
    lowest = noisy_scores.topk(visible_steps(scores.shape[1], ratio), dim=1, largest=False)
    return lowest.indices.sort(1).values


def hidden_mask(visible: Tensor, steps: int) -> Tensor:
    """The `visible` time steps [S, K, V'] → booleans [S, steps, V'], true for the masked tokens."""
    sequences, _, joints = visible.shape
    return visible.new_ones(sequences, steps, joints, dtype=torch.bool).scatter(1, visible, False)


def motion(clips: Tensor, stride: int = 1) -> Tensor:
    """x[t + stride] − x[t] for clips [N, M, T, V, C], and zero in the last `stride` frames."""
    differences = clips[:, :, stride:] - clips[:, :, :-stride]
    return torch.cat([differences, torch.zeros_like(clips[:, :, :stride])], 2)


def hidden_error(predicted: Tensor, target: Tensor, hidden: Tensor, standardize: bool) -> Tensor:
    """Each sequence's mean squared error [S], over the channels of its masked tokens.

    Args:
        predicted, target: [S, T', V', channels].
        hidden: [S, T', V'], true for the masked tokens.
        standardize: Gives each target token zero mean and unit (unbiased) variance first.
    """
    target = full_precision(target)
    if standardize:
        variance, mean = torch.var_mean(target, 3, keepdim=True)
        target = (target - mean) * torch.rsqrt(variance + _VARIANCE_EPS)
    token_errors = (predicted - target).square().mean(3)
    return (token_errors * hidden).sum((1, 2)) / hidden.sum((1, 2))
