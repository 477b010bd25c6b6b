"""No penalty and no colour. Published test accuracy: 73.0 ± 0.5."""

from ml_collections import ConfigDict

from projects.colored_mnist.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        model={"width": 83, "grey": True},
        loss={"l2": 0.000860286887, "weight": 0.0, "delay": 0},
        train={"steps": 101},
        optim={"lr": 0.00281714881},
    )
