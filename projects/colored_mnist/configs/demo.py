"""IRM on synthetic digits. No download; takes a minute or two."""

from ml_collections import ConfigDict

from projects.colored_mnist.configs import defaults


def get_config() -> ConfigDict:
    return defaults(data={"synthetic_digits": 30_000}, model={"width": 128}, optim={"lr": 0.001})
