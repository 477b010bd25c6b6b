"""Losses over class logits."""

import torch
from torch import Tensor

from core.nn.layers import full_precision


def smoothed_targets(labels: Tensor, classes: int, smoothing: float = 0.0) -> Tensor:
    """Label smoothing (Szegedy et al., 2016): target probabilities [B, C] from integer `labels` [B].

    They are (1 − ε) · onehot + ε / C, where ε is `smoothing` and C is `classes`.
    """
    onehot = labels[:, None] == torch.arange(classes, device=labels.device)
    if not smoothing:
        return onehot.to(torch.get_default_dtype())
    return onehot * (1 - smoothing) + smoothing / classes


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Softmax cross-entropy: −Σ_c target_c · log softmax(logits)_c.

    Args:
        logits: [B, C].
        targets: Integer labels [B], or probabilities [B, C].

    Returns:
        Each example's loss [B], in nats.
    """
    log_probabilities = full_precision(logits).log_softmax(-1)
    if targets.is_floating_point():
        return -(targets * log_probabilities).sum(-1)
    return -log_probabilities.gather(-1, targets[..., None]).squeeze(-1)
