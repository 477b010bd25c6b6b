"""Trains a small classifier on synthetic stick figures. No download."""

from ml_collections import ConfigDict

from projects.parallelformer.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"synthetic_clips": 288, "frames": 16, "unit_variance": True, "holdout": 0.1},
        skeleton={"bodies": 1},
        augment={"least_share": 0.8, "least_frames": 8, "turn_degrees": 20.0},
        model={
            "width": 32,
            "heads": 2,
            "depth": 2,
            "head_width": 128,
            "predictor_depth": 1,
            "decoder_depth": 1,
        },
        pretrain={"mask_ratio": 0.5, "teacher_decay": 0.99},
        train={"stage": "finetune", "epochs": 12, "batch_size": 16, "label_smoothing": 0.1},
        eval={"every": 1},
        optim={"min_lr": 1e-5, "warmup_epochs": 1.0},
    )
