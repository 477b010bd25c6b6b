"""No penalty, so it learns the colour. Published test accuracy: 17.1 ± 0.7."""

from ml_collections import ConfigDict

from projects.colored_mnist.configs import defaults


def get_config() -> ConfigDict:
    return defaults(model={"width": 256}, loss={"l2": 0.001, "weight": 0.0, "delay": 0}, optim={"lr": 0.001})
