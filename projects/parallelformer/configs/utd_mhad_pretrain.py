"""Pretrains the encoder of utd_mhad on its training clips, without their labels."""

from ml_collections import ConfigDict

from core.config import extended
from projects.parallelformer.configs import utd_mhad


def get_config() -> ConfigDict:
    return extended(
        utd_mhad.get_config(),
        model={"drop_path": 0.0},
        pretrain={"mask_ratio": 0.75, "teacher_decay": 0.99, "latent_weight": 1.0},
        train={"stage": "pretrain", "epochs": 150, "batch_size": 16},
        optim={"min_lr": 1e-4, "beta2": 0.95},
    )
