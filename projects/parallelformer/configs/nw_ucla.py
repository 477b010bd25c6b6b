"""Trains a small classifier on views 1 and 2 of Northwestern-UCLA, on a CPU."""

from ml_collections import ConfigDict

from core.config import extended
from projects.parallelformer.configs import utd_mhad


def get_config() -> ConfigDict:
    return extended(
        utd_mhad.get_config(),
        data={"dataset": "nw_ucla", "frames": 24},
        skeleton={"name": "nw_ucla"},
        augment={"turn_degrees": 60.0},
        train={"epochs": 60},
    )
