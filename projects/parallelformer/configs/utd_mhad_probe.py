"""Trains a linear probe of init.weights on UTD-MHAD; without them, of an untrained encoder."""

from ml_collections import ConfigDict

from projects.parallelformer.configs import probing, utd_mhad


def get_config() -> ConfigDict:
    return probing(utd_mhad.get_config())
