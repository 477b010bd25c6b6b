"""Optimisers as chains of pure (init, update) pairs, as in optax, with their schedules and parameter rules.

In the equations, θ is a parameter, g its gradient or the update so far, and lr the scheduled learning rate.
"""

from core.optim import schedules
from core.optim.applying import apply_gradients
from core.optim.groups import partition
from core.optim.optimizers import adam, adamw, lion, muon, sgd
from core.optim.rules import Multipliers, Rule, everything, kernels, layer_decay, matching, other_than
from core.optim.schedules import Clock, Schedule
from core.optim.torch_optimizers import from_torch
from core.optim.transforms import (
    Transform,
    add_weight_decay,
    chain,
    clip_by_global_norm,
    scale_by_adam,
    scale_by_lion,
    scale_by_momentum,
    scale_by_muon,
    scale_by_name,
    scale_by_rate,
)

__all__ = [
    "Clock",
    "Transform",
    "adam",
    "adamw",
    "add_weight_decay",
    "chain",
    "clip_by_global_norm",
    "everything",
    "from_torch",
    "kernels",
    "layer_decay",
    "lion",
    "matching",
    "muon",
    "other_than",
    "partition",
    "scale_by_adam",
    "scale_by_lion",
    "scale_by_momentum",
    "scale_by_muon",
    "scale_by_name",
    "scale_by_rate",
    "sgd",
]
