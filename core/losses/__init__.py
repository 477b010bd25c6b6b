"""Stateless losses. They return one value for each example, in at least float32."""

from core.losses.classification import cross_entropy, full_precision, smoothed_targets

__all__ = ["cross_entropy", "full_precision", "smoothed_targets"]
