"""ResNet-20 on CIFAR-10, with the recipe of cifar10_resnet56."""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(model={"name": "resnet20"})
