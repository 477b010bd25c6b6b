"""A short run through fine-tuning, on synthetic shapes, for tests."""

from ml_collections import ConfigDict

from projects.vipformer.configs import finetuning, smoke


def get_config() -> ConfigDict:
    return finetuning(
        smoke.get_config(),
        "modelnet40",
        train={"epochs": 4, "batch_size": 7, "label_smoothing": 0.05},
        optim={"schedule": "cos"},
    )
