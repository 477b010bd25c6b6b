"""ResNet-110 on CIFAR-100. Published top-1: 73.12.

Upstream gives no recipe for it, so this is its default one.
"""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(data={"dataset": "cifar100"}, model={"name": "resnet110"})
