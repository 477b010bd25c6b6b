"""A short run through pretraining in parallel mode, on synthetic motions, for tests."""

from ml_collections import ConfigDict

from projects.parallelformer.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"synthetic_clips": 54, "frames": 12},
        augment={"least_frames": 8, "move": 0.5, "flip": 0.5, "rotate": 0.5},
        model={
            "mode": "parallel",
            "width": 16,
            "heads": 2,
            "depth": 2,
            "predictor_depth": 1,
            "decoder_depth": 1,
            "head_width": 32,
            "head_dropout": 0.0,
        },
        pretrain={"mask_ratio": 0.4, "teacher_decay": 0.9},
        train={"epochs": 3, "batch_size": 7, "sync_bn": True, "log_every": 1, "checkpoint_every": 4},
        eval={"every": 1},
        optim={"warmup_epochs": 1.0},
    )
