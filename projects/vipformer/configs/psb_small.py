"""Pretrains a small model on the Princeton Shape Benchmark's clouds and thumbnails, on a CPU."""

from ml_collections import ConfigDict

from projects.vipformer.configs import small


def get_config() -> ConfigDict:
    return small(
        data={
            "dataset": "hdf5",
            "probe": "own",
            "ignored_labels": (11,),
            "holdout": 0.2,
            "points": 256,
            "image_size": (48,),
        },
        augment={"scale": (0.8, 1.25), "shift": 0.1, "thinning": 0.0, "color_jitter": 0.2},
        model={"width": 96, "heads": 4, "layers": 2, "groups": 32, "group_size": 16, "patch_width": 32},
        train={"epochs": 50, "batch_size": 64},
        eval={"every": 25, "points": 256, "few_shot_points": 256, "untrained": True, "ways": (5,)},
        optim={"lr": 2e-3, "weight_decay": 0.05, "cycle_epochs": 0, "warmup_epochs": 0.9},
    )
