"""The named configs, a module each, and the keys that they all have."""

from typing import Any

from ml_collections import ConfigDict

from core.config import at_least, base_config, between, check_shared, extended, one_of, require
from projects.invreg.head import MARGINS
from projects.invreg.iresnet import IRESNETS
from projects.invreg.partition_objective import CONSTRAINTS


def defaults(**changes: Any) -> ConfigDict:
    """Upstream's recipe for IResNet-50 on MS1MV2, with changes to its sections."""
    config = base_config(
        seed=2048,
        data={
            "image_size": 112,
            "val_pairs": (),  # Names or paths of pair files, one for each group. These choose the best epoch.
            "test_pairs": ("rfw_african", "rfw_asian", "rfw_caucasian", "rfw_indian"),
            "val_folds": (),  # The folds of those text files to use, from 1. Empty: all.
            "test_folds": (),
            "train_folds": (),  # Trains only on the people in these folds of test_pairs. Empty: everyone.
            "min_images": 1,  # Identity folders with fewer images are left out.
            "synthetic_identities": 0,  # Without a data.root, generates cartoon faces of this many people.
        },
        augment={
            "flip": 0.5,  # A probability, as is erase.
            "warp": 0.0,  # Shifts, zooms and turns by up to this share.
            "color_jitter": 0.0,
            "erase": 0.0,
        },
        model={"name": "r50", "embedding_size": 512, "dropout": 0.4, "shrink": 1},
        head={"margin_type": "arcface", "scale": 64.0, "margin": 0.4, "cifp": True},
        penalty={
            "type": "grad",  # Or "var".
            "weight": 0.05,  # λ in epoch 5, counted from 0. 0 is the baseline, without partitions.
            "growth": 1.09,  # λ's factor for each epoch; 1 keeps it constant.
            "gradient_scale": 0.2,  # Multiplies the "grad" penalty.
        },
        projection={"size": 128, "epochs": 5, "lr": 0.2, "milestones": (2, 4), "lr_factor": 0.1},
        partition={
            "at_epochs": (1, 11, 17),  # A partition is learned before each of these epochs, counted from 0.
            "environments": 2,
            "batch_size": 0,  # Images, over all processes. 0: 2048, or a tenth of a smaller data set.
            "epochs": 15,
            "lr": 0.5,
            "milestones": (3, 6, 9, 12),
            "lr_factor": 0.2,
            # The fields of PartitionObjective.
            "loss_mode": "v2",
            "penalty_mode": "v2",
            "constraint": "balance",
            "normalize": True,
            "temperature": 0.3,
            "penalty_temperature": 0.5,
            "penalty_weight": 0.2,
        },
        train={
            "epochs": 21,
            "batch_size": 512,
            "clip_norm": 5.0,  # Over the backbone only.
            "scale_growth_interval": 100,
            "log_every": 10,
            "timeout_minutes": 240.0,  # Other processes wait while one reads a large set's labels.
        },
        eval={"far": 1e-3},  # The false accept rate of TAR and of the shared threshold.
        optim={
            "schedule": "step",  # Or "cosine".
            "milestones": (110_000, 190_000, 220_000),
            "milestone_unit": "step",  # Or "epoch".
            "warmup_steps": 0,
            "momentum": 0.9,
            "weight_decay": 5e-4,
        },
    )
    return extended(config, **changes)


def check(config: ConfigDict) -> None:
    """Refuses values that make no sense."""
    check_shared(config)
    one_of(config, "model.name", IRESNETS)
    one_of(config, "head.margin_type", MARGINS)
    one_of(config, "penalty.type", ("grad", "var"))
    one_of(config, "partition.loss_mode", ("v1", "v2"))
    one_of(config, "partition.penalty_mode", ("v1", "v2"))
    one_of(config, "partition.constraint", CONSTRAINTS)
    one_of(config, "optim.schedule", ("step", "cosine"))
    one_of(config, "optim.milestone_unit", ("step", "epoch"))
    between(config, 0, 1, "augment.flip", "augment.color_jitter", "augment.erase", "eval.far")
    between(config, 0, 1.5, "head.margin")
    between(config, 0, 0.99, "augment.warp", "model.dropout", "optim.momentum")
    between(config, 1, config.data.image_size, "model.shrink")
    at_least(config, 0, "penalty.weight", "penalty.gradient_scale", "partition.penalty_weight")
    at_least(config, 0, "optim.milestones", "optim.warmup_steps", "optim.weight_decay")
    at_least(
        config, 0.03, "penalty.growth", "partition.temperature", "partition.penalty_temperature", "head.scale"
    )
    at_least(config, 1, "data.train_folds", "data.val_folds", "data.test_folds", "partition.at_epochs")
    at_least(
        config, 1, "data.min_images", "model.embedding_size", "projection.size", "train.scale_growth_interval"
    )
    at_least(config, 2, "partition.environments")
    for stage in ("projection", "partition"):
        at_least(config, 0, f"{stage}.lr", f"{stage}.milestones", f"{stage}.lr_factor")
        at_least(config, 1, f"{stage}.epochs")
    for key in ("partition.batch_size", "data.synthetic_identities"):
        require(config, key, config[key] == 0 or config[key] >= 4, "0, or at least 4")
    epochs = config.partition.at_epochs
    require(config, "partition.at_epochs", list(epochs) == sorted(set(epochs)), "in rising order")
