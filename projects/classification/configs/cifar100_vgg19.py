"""VGG-19 on CIFAR-100. Published top-1: 73.05.

Upstream gives no recipe for it, so this is its default one.
"""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(data={"dataset": "cifar100"}, model={"name": "vgg19"})
