"""A short run through pretraining and every evaluator, on synthetic shapes, for tests."""

from ml_collections import ConfigDict

from projects.vipformer.configs import small


def get_config() -> ConfigDict:
    return small(
        data={
            "synthetic_shapes": 60,
            "unofficial": True,
            "stored_points": 64,
            "points": 48,
            "image_size": (16,),
            "holdout": 0.3,
            "retrieval_holdout": 0.2,
        },
        model={"width": 16, "heads": 2, "layers": 2, "groups": 8, "group_size": 6, "patch_width": 16},
        train={"epochs": 3, "batch_size": 10, "sync_bn": True, "log_every": 1, "checkpoint_every": 5},
        eval={"points": 48, "episodes": 2, "ways": (3,), "shots": (2,), "queries": 2},
        optim={"schedule": "plateau", "patience": 0, "factor": 0.5},
    )
