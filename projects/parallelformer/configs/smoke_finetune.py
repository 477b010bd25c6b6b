"""A short run through fine-tuning in coupling mode, on synthetic motions, for tests."""

from ml_collections import ConfigDict

from core.config import extended
from projects.parallelformer.configs import smoke


def get_config() -> ConfigDict:
    return extended(
        smoke.get_config(),
        data={"holdout": 0.2, "stream": "bone", "unit_variance": True},
        augment={"mixup": 0.2, "cutmix": 1.0, "mix_probability": 0.3, "mix_mode": "pair"},
        model={"mode": "coupling"},
        train={"stage": "finetune", "epochs": 4, "clip_norm": 5.0},
        optim={"layer_decay": 0.8},
    )
