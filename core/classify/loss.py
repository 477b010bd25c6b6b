"""A classifier's loss: softmax cross-entropy or, with multi-hot labels, binary cross-entropy."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from core import losses, metrics
from core.data import Batch
from core.metrics import Terms


def is_multi_hot(labels: Tensor) -> bool:
    """Whether the labels are rows of zeros and ones [B, C], rather than class indices [B]."""
    return labels.ndim == 2


def smoothed_targets(labels: Tensor, classes: int, smoothing: float) -> Tensor:
    """Targets [B, C] with label smoothing. A multi-hot entry is smoothed as a problem of two classes."""
    if is_multi_hot(labels):
        return labels * (1.0 - smoothing) + smoothing / 2
    return losses.smoothed_targets(labels, classes, smoothing)


def training_terms(
    logits: Tensor, targets: Tensor, batch: Batch, class_weights: Tensor | None = None
) -> Terms:
    """The terms of a training step.

    Args:
        logits: [B, C].
        targets: [B, C], the probabilities to train towards.
        batch: Has "label", and "weight" [B], which is 0 for padding.
        class_weights: [C]. Each multiplies the loss on its class's targets. With multi-hot labels it
            multiplies the loss on the positive ones, as torch's `pos_weight` does.

    Returns:
        The cross-entropy as "loss", and "top1". With multi-hot labels, only "loss": the binary
        cross-entropy, averaged over the classes.
    """
    labels = batch["label"]
    weight = batch["weight"]
    if class_weights is not None:
        class_weights = class_weights.to(logits.device, non_blocking=True)
    if is_multi_hot(labels):
        return {"loss": metrics.weighted(_binary_cross_entropy(logits, targets, class_weights), weight)}
    if class_weights is not None:
        targets = targets * class_weights
    return {
        "loss": metrics.weighted(losses.cross_entropy(logits, targets), weight),
        "top1": metrics.weighted(metrics.accuracy(logits, labels), weight),
    }


def example_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Each example's cross-entropy [B], from logits [B, C] and either kind of labels."""
    if is_multi_hot(labels):
        return _binary_cross_entropy(logits, labels)
    return losses.cross_entropy(logits, labels)


def _binary_cross_entropy(logits: Tensor, targets: Tensor, positive_weights: Tensor | None = None) -> Tensor:
    logits = losses.full_precision(logits)
    per_class = binary_cross_entropy_with_logits(
        logits, targets.to(logits.dtype), pos_weight=positive_weights, reduction="none"
    )
    return per_class.mean(1)


def inverse_frequency_weights(counts: Tensor, examples: int) -> Tensor:
    """Class weights N / (C · n_c), which scikit-learn calls "balanced".

    Args:
        counts: [C], the number n_c of examples of each class. An empty class has weight 1, and C omits it.
        examples: N.
    """
    weights = examples / (counts.count_nonzero() * counts.clamp(min=1))
    return torch.where(counts > 0, weights, 1.0)


def positive_weights(counts: Tensor, examples: int) -> Tensor:
    """For multi-hot labels, (N − n_c) / n_c [C]: a class's positives then weigh as much as its negatives."""
    negatives = examples - counts
    return negatives.clamp(min=1) / counts.clamp(min=1)
