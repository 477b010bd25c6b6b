"""A compact convnet on scikit-learn's 8×8 digits. No download; takes seconds."""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "digits", "holdout": 0.1},
        augment={"flip": 0.0, "crop": 0.3},
        model={"name": "convnet"},
        train={"epochs": 15, "batch_size": 64, "label_smoothing": 0.1},
        optim={"schedule": "smooth_cosine", "warmup_steps": 30, "weight_decay": 5e-4},
    )
