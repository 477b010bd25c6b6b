"""Trains a linear probe of init.weights on Northwestern-UCLA; without them, of an untrained encoder."""

from ml_collections import ConfigDict

from projects.parallelformer.configs import nw_ucla, probing


def get_config() -> ConfigDict:
    return probing(nw_ucla.get_config(), train={"epochs": 30})
