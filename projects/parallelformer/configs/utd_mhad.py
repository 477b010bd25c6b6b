"""Trains a small classifier on UTD-MHAD's odd subjects, on a CPU."""

from ml_collections import ConfigDict

from projects.parallelformer.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "utd_mhad", "frames": 32, "unit_variance": True},
        skeleton={"name": "utd_mhad", "bodies": 1},
        augment={"least_share": 0.7, "least_frames": 16, "rotate": 0.5, "turn_degrees": 15.0},
        model={
            "width": 64,
            "heads": 4,
            "depth": 3,
            "mlp_ratio": 2,
            "drop_path": 0.1,
            "head_width": 512,
            "predictor_depth": 1,
            "decoder_depth": 1,
        },
        train={"stage": "finetune", "epochs": 120, "batch_size": 32, "label_smoothing": 0.1},
        eval={"every": 0},
        optim={"lr": 2e-3, "min_lr": 1e-5, "warmup_epochs": 5.0, "beta2": 0.99},
    )
