"""V-REx (Krueger et al., 2021) on MNIST, with IRM's settings."""

from ml_collections import ConfigDict

from projects.colored_mnist.configs import defaults


def get_config() -> ConfigDict:
    return defaults(loss={"penalty": "vrex"})
