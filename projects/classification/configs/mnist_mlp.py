"""Upstream's MLP on MNIST. Published top-1: 97.16, with digits mirrored (augment.flip=0.5)."""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "mnist"},
        augment={"flip": 0.0},
        model={"name": "mlp"},
        train={"epochs": 30, "batch_size": 256},
    )
