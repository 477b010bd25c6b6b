"""VGG-16 on CIFAR-10. Published top-1: 93.68.

Upstream gives no recipe for it, so this is its default one.
"""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(data={"dataset": "cifar10"}, model={"name": "vgg16"})
