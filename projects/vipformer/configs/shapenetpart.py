"""Part segmentation of ShapeNetPart. Not run; upstream publishes a mean IoU of 84.7, but no training script.

The model is that of upstream's viewer. The batch size is our choice, and the optimiser is that of
pretraining.
"""

from ml_collections import ConfigDict

from projects.vipformer.configs import published


def get_config() -> ConfigDict:
    return published(
        data={"dataset": "shapenetpart", "train_on_val": True},
        model={"width": 384, "heads": 6, "layers": 12, "mlp_ratio": 4, "taps": (3, 7, 11), "drop_path": 0.2},
        train={"stage": "segment", "batch_size": 16, "clip_norm": 10.0},
        eval={"points": 2048, "batch_size": 16},
    )
