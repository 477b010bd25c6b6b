"""A short run of part segmentation on synthetic shapes, for tests."""

from ml_collections import ConfigDict

from core.config import extended
from projects.vipformer.configs import smoke


def get_config() -> ConfigDict:
    return extended(
        smoke.get_config(),
        data={"dataset": "hdf5", "synthetic_shapes": 36, "stratify": True},
        model={"part_widths": (16, 16, 16), "part_dropout": 0.0},
        train={"stage": "segment", "epochs": 4, "batch_size": 7, "label_smoothing": 0.02, "clip_norm": 10.0},
        optim={"schedule": "cos"},
    )
