"""A short run through every part of training, for tests."""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "digits", "holdout": 0.1, "limit": 202},
        augment={
            "flip": 0.0,
            "erase": 0.2,
            "mixup": 0.2,
            "cutmix": 1.0,
            "mix_probability": 0.3,
            "mix_mode": "elem",
        },
        model={"name": "convnet", "depth_multiplier": 0.25},
        train={
            "epochs": 3,
            "batch_size": 20,
            "nominal_batch_size": 40,
            "sync_bn": True,
            "log_every": 1,
            "checkpoint_every": 4,
        },
        optim={"lr": 0.05, "schedule": "smooth_cosine", "warmup_steps": 8},
    )
