"""Pretrains the encoder of nw_ucla on views 1 and 2, without their labels."""

from ml_collections import ConfigDict

from core.config import extended
from projects.parallelformer.configs import nw_ucla


def get_config() -> ConfigDict:
    return extended(
        nw_ucla.get_config(),
        model={"drop_path": 0.0},
        pretrain={"mask_ratio": 0.7, "teacher_decay": 0.99, "latent_weight": 1.0},
        train={"stage": "pretrain", "epochs": 70, "batch_size": 16},
        optim={"min_lr": 1e-4, "beta2": 0.95},
    )
