"""Pretrains SimREC, backbone included, on upstream's prepared anns/merge.json."""

from ml_collections import ConfigDict

from projects.simrec.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "merge", "workers": 8}, model={"trained_stages": -1}, train={"epochs": 15}
    )
