"""Stateless losses, computed in at least float32."""

from core.losses.classification import cross_entropy, full_precision, smoothed_targets
from core.losses.contrastive import Comparison, compare, contrast, nt_xent, supervised_contrastive
from core.losses.invariance import (
    environment_means,
    fishr_penalty,
    group_dro,
    irm_penalty,
    loss_slopes,
    slope_penalty,
    variance_penalty,
)

__all__ = [
    "cross_entropy",
    "environment_means",
    "fishr_penalty",
    "group_dro",
    "irm_penalty",
    "nt_xent",
    "smoothed_targets",
    "supervised_contrastive",
    "variance_penalty",
]
