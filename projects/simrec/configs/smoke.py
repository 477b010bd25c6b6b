"""A short run of SimREC with multi-scale and EMA, on synthetic scenes, for tests."""

from ml_collections import ConfigDict

from projects.simrec.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "synthetic", "synthetic_scenes": 8, "image_size": 96},
        augment={"multi_scale": (64, 128)},
        text={"embedding_size": 8, "width": 16, "heads": 2, "max_tokens": 6, "dropout": 0.0},
        model={"backbone_base": 2, "backbone_depth": 0.15, "trained_stages": 8, "width": 48, "dropout": 0.0},
        train={"epochs": 3, "batch_size": 7, "sync_bn": True, "log_every": 1, "checkpoint_every": 3},
        optim={"warmup_epochs": 1.0},
    )
