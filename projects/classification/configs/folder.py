"""ResNet-18 on your own image folders. Set data.root, and init.weights to fine-tune."""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "folder", "workers": 2, "eval_zoom": 1.0},
        augment={"crop_style": "area", "min_area": 0.5},
        model={"name": "resnet18"},
        train={"epochs": 5, "batch_size": 32, "label_smoothing": 0.1, "ema_decay": 0.0},
        eval={"batch_size": 64},
        optim={
            "name": "adamw",
            "lr": 1e-3,
            "schedule": "smooth_cosine",
            "warmup_steps": 10,
            "weight_decay": 0.05,
        },
    )
