"""Part segmentation of synthetic furniture. No download; takes a minute or two."""

from ml_collections import ConfigDict

from core.config import extended
from projects.vipformer.configs import demo


def get_config() -> ConfigDict:
    return extended(
        demo.get_config(),
        data={"dataset": "hdf5", "holdout": 0.1, "stratify": True},
        model={"layers": 2, "part_widths": (96, 64, 64), "part_dropout": 0.0},
        train={
            "stage": "segment",
            "epochs": 30,
            "batch_size": 24,
            "label_smoothing": 0.05,
            "clip_norm": 10.0,
        },
    )
