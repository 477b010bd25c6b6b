"""ResNet-18 on your own image folders. Set data.root, and init.weights to fine-tune.

A few hundred images want more epochs. The layer decay suits a ResNet's four stages; for a MobileNet or a ViT,
which count every block, try optim.layer_decay=0.9 and optim.lr=1e-3.
"""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "folder", "workers": 2, "eval_zoom": 1.0, "stratify": True},
        augment={"crop_style": "area", "min_area": 0.8},
        model={"name": "resnet18"},
        train={"epochs": 3, "batch_size": 32, "label_smoothing": 0.1, "ema_decay": 0.0},
        eval={"batch_size": 64},
        optim={
            "name": "adamw",
            "lr": 1e-2,
            "layer_decay": 0.5,
            "schedule": "smooth_cosine",
            "warmup_steps": 10,
            "weight_decay": 0.05,
        },
    )
