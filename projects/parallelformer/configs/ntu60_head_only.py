"""Trains only the two-layer head on init.weights, which is what upstream's fine-tuning does."""

from ml_collections import ConfigDict

from core.config import extended
from projects.parallelformer.configs import ntu60_finetune


def get_config() -> ConfigDict:
    return extended(
        ntu60_finetune.get_config(),
        augment={"move": 0.5, "flip": 0.5, "rotate": 0.5},
        model={"head_init": 2e-5},
        train={"stage": "head_only", "batch_size": 32},
        optim={"lr": 5e-3, "min_lr": 1e-6, "warmup_epochs": 20.0},
    )
