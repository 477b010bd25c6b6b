"""Optimisers as chains of pure (init, update) pairs, with their schedules and parameter rules."""

from core.optim import schedules
from core.optim.applying import apply_gradients
from core.optim.optimizers import adam, adamw, sgd
from core.optim.rules import Rule, everything, kernels, layer_decay, matching
from core.optim.schedules import Clock, Schedule
from core.optim.transforms import (
    Transform,
    add_weight_decay,
    chain,
    clip_by_global_norm,
    scale_by_adam,
    scale_by_momentum,
    scale_by_name,
    scale_by_rate,
)

__all__ = [
    "Clock",
    "Rule",
    "Schedule",
    "Transform",
    "adam",
    "adamw",
    "add_weight_decay",
    "apply_gradients",
    "chain",
    "clip_by_global_norm",
    "everything",
    "kernels",
    "layer_decay",
    "matching",
    "scale_by_adam",
    "scale_by_momentum",
    "scale_by_name",
    "scale_by_rate",
    "schedules",
    "sgd",
]
