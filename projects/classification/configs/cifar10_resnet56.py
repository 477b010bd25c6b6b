"""ResNet-56 on CIFAR-10: upstream's default recipe. Published top-1: 93.25."""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults()
