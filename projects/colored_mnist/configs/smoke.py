"""A short run in small batches, which ends in the middle of an epoch, for tests."""

from ml_collections import ConfigDict

from projects.colored_mnist.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"synthetic_digits": 240},
        model={"width": 16},
        loss={"weight": 10.0, "delay": 6},
        train={"steps": 17, "batch_size": 30, "log_every": 1, "checkpoint_every": 4},
    )
