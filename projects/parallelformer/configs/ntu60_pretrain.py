"""Pretrains the published coupling model on NTU-60 cross-subject: upstream's recipe."""

from ml_collections import ConfigDict

from projects.parallelformer.configs import defaults


def get_config() -> ConfigDict:
    return defaults(data={"workers": 4})
