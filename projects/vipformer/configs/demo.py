"""Pretrains a small model on synthetic shapes and their renderings. No download."""

from ml_collections import ConfigDict

from projects.vipformer.configs import small


def get_config() -> ConfigDict:
    return small(
        data={
            "synthetic_shapes": 480,
            "stored_points": 512,
            "points": 192,
            "image_size": (32,),
            "holdout": 0.2,
            "retrieval_holdout": 0.2,
        },
        augment={"scale": (0.8, 1.25), "shift": 0.1, "thinning": 0.3},
        model={"width": 48, "heads": 2, "layers": 1, "groups": 24, "group_size": 12, "patch_width": 32},
        train={"epochs": 30, "batch_size": 48},
        eval={
            "every": 10,
            "points": 192,
            "few_shot_points": 192,
            "untrained": True,
            "ways": (5,),
            "shots": (10,),
        },
        optim={"lr": 3e-3, "cycle_epochs": 0, "warmup_epochs": 0.5},
    )
