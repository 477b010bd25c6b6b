"""Trains a linear probe of init.weights on NTU-60 cross-subject: upstream's recipe."""

from ml_collections import ConfigDict

from projects.parallelformer.configs import defaults, probing


def get_config() -> ConfigDict:
    return probing(
        defaults(),
        data={"workers": 4},
        augment={"move": 0.5, "flip": 0.5, "rotate": 0.5},
        train={"batch_size": 128},
        eval={"every": 5},
    )
