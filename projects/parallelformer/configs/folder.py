"""Trains the classifier of utd_mhad on your own folders of .npy clips. Set data.root and skeleton."""

from ml_collections import ConfigDict

from core.config import extended
from projects.parallelformer.configs import utd_mhad


def get_config() -> ConfigDict:
    return extended(
        utd_mhad.get_config(),
        data={"dataset": "folder", "stratify": True},
        skeleton={"name": "ntu", "bodies": 0},
        train={"batch_size": 16},
        eval={"every": 5},
    )
