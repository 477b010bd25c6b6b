"""ResNet-20 on MNIST. Published top-1: 99.19, with digits mirrored (augment.flip=0.5).

Upstream gives no recipe for it, so this is that of its MLP.
"""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "mnist"},
        augment={"flip": 0.0},
        model={"name": "resnet20"},
        train={"epochs": 30, "batch_size": 256},
    )
