"""Pretrains the model of psb_small on your own folder of clouds or meshes. Set data.root."""

from ml_collections import ConfigDict

from core.config import extended
from projects.vipformer.configs import psb_small


def get_config() -> ConfigDict:
    return extended(
        psb_small.get_config(),
        data={"dataset": "folder", "ignored_labels": (), "retrieval_holdout": 0.1},
        train={"batch_size": 32},
    )
