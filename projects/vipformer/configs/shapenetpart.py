"""Part segmentation of ShapeNetPart. Not run. Published: a mean IoU of 84.7.

Upstream has no launch script for this task. The model is that of its viewer, and the optimiser that of its
pretraining. The batch size is our choice.
"""

from ml_collections import ConfigDict

from projects.vipformer.configs import published


def get_config() -> ConfigDict:
    return published(
        data={"dataset": "shapenetpart", "train_on_val": True},
        model={"width": 384, "heads": 6, "layers": 12, "mlp_ratio": 4, "taps": (3, 7, 11), "drop_path": 0.2},
        train={"stage": "segment", "batch_size": 16, "clip_norm": 10.0, "precision": "float32"},
        eval={"points": 2048, "batch_size": 16},
    )
