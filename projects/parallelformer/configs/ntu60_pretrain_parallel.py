"""Pretrains the published model with parallel attention on NTU-60 cross-subject: upstream's recipe."""

from ml_collections import ConfigDict

from core.config import extended
from projects.parallelformer.configs import ntu60_pretrain


def get_config() -> ConfigDict:
    return extended(
        ntu60_pretrain.get_config(),
        augment={"move": 0.5, "flip": 0.5, "rotate": 0.5},
        model={"mode": "parallel"},
        pretrain={"mask_ratio": 0.5},
        train={"batch_size": 80},
    )
