"""IRMv1 on MNIST. Published test accuracy: 66.9 ± 2.5."""

from ml_collections import ConfigDict

from projects.colored_mnist.configs import defaults


def get_config() -> ConfigDict:
    return defaults()
