"""Modules that are not our own kind. Each maps features [B, 8] to logits [B, 3].

Importing this package registers them all in `TRAINS` or `REFUSED`.
"""

from tests.core.model.zoo import refusals
from tests.core.model.zoo.base import REFUSED, TRAINS, Net, around, example, loss, task_of
from tests.core.model.zoo.hosted import Hosted, pixels, vit
from tests.core.model.zoo.layers import Checkpointed, SometimesUnused, Tied, lazy_layers
from tests.core.model.zoo.tensors import (
    DrawsFromPython,
    NonPersistent,
    PlainTensors,
    norm_under_two_names,
    unusual_norms,
)

__all__ = [
    "REFUSED",
    "TRAINS",
    "Checkpointed",
    "DrawsFromPython",
    "Hosted",
    "Net",
    "NonPersistent",
    "PlainTensors",
    "SometimesUnused",
    "Tied",
    "around",
    "example",
    "lazy_layers",
    "loss",
    "norm_under_two_names",
    "pixels",
    "refusals",
    "task_of",
    "unusual_norms",
    "vit",
]
