"""A small MLP on scikit-learn's digits, for trying sweeps and audits."""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "digits", "holdout": 0.1},
        augment={"flip": 0.0, "crop": 0.0},
        model={"name": "mlp", "hidden_channels": 64},
        train={"epochs": 30, "batch_size": 16, "log_every": 80},
        eval={"every": 10},
        optim={"lr": 0.02, "schedule": "smooth_cosine", "warmup_steps": 30},
    )
