"""Fishr (Rame et al., 2022) on MNIST, with IRM's settings. Published test accuracy: 69.5 ± 1.0."""

from ml_collections import ConfigDict

from projects.colored_mnist.configs import defaults


def get_config() -> ConfigDict:
    return defaults(loss={"penalty": "fishr"})
