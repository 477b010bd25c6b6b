"""Losses over class logits."""

import torch
from torch import Tensor


def full_precision(x: Tensor) -> Tensor:
    """Half-precision values as float32. float64 stays as it is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def smoothed_targets(labels: Tensor, classes: int, smoothing: float = 0.0) -> Tensor:
    """(1 − ε) · onehot + ε / classes, [B, C], from labels [B]."""
    onehot = labels[:, None] == torch.arange(classes, device=labels.device)
    return onehot * (1 - smoothing) + smoothing / classes if smoothing else onehot * 1.0


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """−Σ_c target_c · log softmax(logits)_c, [B], in nats.

    Args:
        logits: [B, C].
        targets: Integer labels [B], or probabilities [B, C].
    """
    log_probabilities = full_precision(logits).log_softmax(-1)
    if targets.is_floating_point():
        return -(targets * log_probabilities).sum(-1)
    return -log_probabilities.gather(-1, targets[..., None]).squeeze(-1)
