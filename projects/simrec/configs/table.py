"""A small SimREC on DINOv2's frozen, cached features, for your own table of expressions. Set data.root."""

from ml_collections import ConfigDict

from projects.simrec.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "table", "image_size": 224, "holdout": 0.15},
        augment={"multi_scale": ()},
        text={
            "encoder": "hf:sentence-transformers/all-MiniLM-L6-v2",
            "width": 64,
            "heads": 2,
            "max_tokens": 20,
        },
        model={
            "backbone": "hf:facebook/dinov2-small",
            "trained_stages": 0,
            "frozen_statistics": True,
            "feature_dropout": 0.2,
            "width": 96,
        },
        train={"epochs": 24, "clip_norm": 5.0, "ema_decay": 0.99, "cache_features": True},
        eval={"batch_size": 32, "every": 4, "shuffled": True},
        optim={"lr": 2e-3, "warmup_epochs": 0.5, "weight_decay": 0.1},
    )
