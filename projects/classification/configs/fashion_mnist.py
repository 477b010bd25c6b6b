"""A compact convnet on Fashion-MNIST, in minutes on a CPU.

data.root is where Debian's and Ubuntu's package dataset-fashion-mnist puts the files.
"""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "fashion_mnist", "root": "/usr/share/datasets/fashion-mnist", "holdout": 0.05},
        augment={"crop": 0.2, "pad_ratio": 1.08},
        model={"name": "convnet"},
        train={"epochs": 6, "batch_size": 64, "label_smoothing": 0.1},
        optim={
            "lr": 0.1,
            "schedule": "smooth_cosine",
            "warmup_steps": 200,
            "weight_decay": 5e-4,
            "final_lr_ratio": 0.0,
        },
    )
