"""A linear head on DINOv2's frozen, cached features, for your own pictures. Set data.root."""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "folder", "holdout": 0.1, "stratify": True},
        augment={"flip": 0.0, "crop": 0.0},
        model={"name": "hf:facebook/dinov2-small"},
        train={
            "epochs": 20,
            "batch_size": 32,
            "freeze": ("backbone.*",),
            "freeze_statistics": True,
            "cache_features": True,
            "ema_decay": 0.0,
            "precision": "float32",
            "log_every": 100,
            "keep_checkpoints": 2,
        },
        eval={"batch_size": 64},
        optim={
            "name": "adamw",
            "lr": 1e-3,
            "schedule": "smooth_cosine",
            "warmup_steps": 0,
            "weight_decay": 0.1,
        },
    )
