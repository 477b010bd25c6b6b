"""A small MCN on synthetic scenes of coloured shapes. No download."""

from ml_collections import ConfigDict

from projects.simrec.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "synthetic", "synthetic_scenes": 1500, "image_size": 64},
        augment={"multi_scale": ()},
        text={"embedding_size": 32, "width": 64, "heads": 2, "max_tokens": 6, "dropout": 0.0},
        model={
            "name": "mcn",
            "backbone_base": 8,
            "backbone_depth": 0.15,
            "trained_stages": -1,
            "width": 64,
            "dropout": 0.0,
            "anchors": (22.0, 22.0),
            "dilations": (1, 2),
        },
        loss={"box_weight": 8.0, "mask_weight": 5.0, "consistency_weight": 0.1},
        train={"epochs": 3, "clip_norm": 5.0, "ema_decay": 0.99},
        eval={"batch_size": 32, "shuffled": True, "mask_threshold": 0.5},
        optim={"lr": 2e-3, "warmup_epochs": 0.2},
    )
