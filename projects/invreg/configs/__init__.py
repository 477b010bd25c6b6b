"""The named configs, a module each, and the keys that they all have."""

from typing import Any

from ml_collections import ConfigDict

from core import datasets
from core.config import Key, base_config, check_optim, check_shared, extended, optim_section
from core.config.checks import at_least, between, one_of, require
from projects.invreg.losses.partition_objective import CONSTRAINTS
from projects.invreg.model.head import MARGINS
from projects.invreg.model.iresnet import IRESNETS

FIXED_TABLE_OPTIONS = {
    "class_order": (),
    "multi_label": False,
    "label_separator": "none",
    "uncertain_labels": "",
    "group_column": "none",
}
"""Those of `core.datasets.options` that are no keys here: a face has one label, which is also its group."""
_RFW_GROUPS = ("rfw_african", "rfw_asian", "rfw_caucasian", "rfw_indian")

_SECTIONS = {
    "seed": 2048,
    "data": {
        "image_size": Key(112, "The side of an aligned face, in pixels."),
        "detector": Key(
            "", "YuNet's weights, as a path or hf:<repo>, for photographs. none: all images are aligned."
        ),
        "val_pairs": Key((), "Pair files, one for each group, that choose the best epoch."),
        "test_pairs": Key(_RFW_GROUPS, "Names or paths of the pair files to test on, one for each group."),
        "val_folds": Key((), "The folds of data.val_pairs' text files to use, from 1. Empty: all."),
        "test_folds": Key((), "The same for data.test_pairs."),
        "train_folds": Key((), "Trains only on the people in these folds of test_pairs. Empty: everyone."),
        "holdout": Key(0.0, "Without pair files: the share of the identity folders that makes test pairs."),
        "groups": Key("", "Known groups: a table of identity and group, or folders for <group>/<identity>/."),
        "min_images": Key(1, "Identity folders with fewer images are left out."),
        "namesakes": Key("", "Identity folders of one name are the same person, or different people."),
        "record_label": Key(0, "Which label of a record is its identity, from 1. 0: the first of up to two."),
        "synthetic_identities": Key(0, "Without a data.root, generates cartoon faces of this many people."),
    },
    "augment": {
        "flip": Key(0.5, "The probability of a mirror image."),
        "warp": Key(0.0, "Shifts, zooms and turns by up to this share."),
        "color_jitter": Key(0.0, "The strength of random changes of colour."),
        "erase": Key(0.0, "The probability of erasing a random box."),
    },
    "model": {
        "name": Key("r50", "The IResNet, such as r18, r50 or r100."),
        "embedding_size": Key(512, "The length of a face's embedding."),
        "dropout": Key(0.4, "The dropout rate before the embedding layer."),
        "shrink": Key(1, "Shrinks the image's side by this factor first."),
    },
    "head": {
        "margin_type": Key(
            "arcface", "arcface adds the margin to the angle; cosface takes it from the cosine."
        ),
        "scale": Key(64.0, "Multiplies the cosines into logits."),
        "margin": Key(0.4, "The margin of an example's own class."),
        "cifp": Key(True, "Adds CIFP's penalty on false positives."),
        "sharded": Key(False, "Divides the identities among the processes."),
        "sample_rate": Key(1.0, "The share of the identities that a step reads and updates (Partial FC)."),
    },
    "penalty": {
        "type": Key("grad", "grad is IRM's gradient penalty; var is the variance of the losses."),
        "weight": Key(0.05, "λ in epoch 5, counted from 0. 0 is the baseline, without partitions."),
        "growth": Key(1.09, "λ's factor for each epoch. 1 keeps it constant."),
        "gradient_scale": Key(0.2, "Multiplies the grad penalty."),
    },
    "projection": {
        "size": Key(128, "The width of the features that partitions are learned on."),
        "epochs": Key(5, "Epochs that train the projection to them."),
        "lr": Key(0.2, "The projection's learning rate."),
        "milestones": Key((2, 4), "The epochs at which that rate drops."),
        "lr_factor": Key(0.1, "The factor of each drop."),
    },
    "partition": {
        "method": Key("upstream", "upstream learns it as the paper does; spread is by scattered embeddings."),
        "at_epochs": Key((1, 11, 17), "A partition is learned before each of these epochs, counted from 0."),
        "environments": Key(2, "How many environments a partition has."),
        "environments_each": Key((), "That number for each of partition.at_epochs, if they differ."),
        "initial": Key((), "Partitions to start with: .npy files, or runs' folders, ours or upstream's."),
        "use_groups": Key(False, "Starts with data.groups as a partition."),
        "batch_size": Key(0, "Images, over all processes. 0: 2048, or a tenth of a smaller data set."),
        "epochs": Key(15, "Epochs that learn one partition."),
        "lr": Key(0.5, "The partition's learning rate."),
        "milestones": Key((3, 6, 9, 12), "The epochs at which that rate drops."),
        "lr_factor": Key(0.2, "The factor of each drop."),
        "loss_mode": Key("v2", "v2 weighs negatives and anchors by membership; v1 scales the logits."),
        "penalty_mode": Key("v2", "v2 is the variance of the environments' losses; v1 is IRM's penalty."),
        "constraint": Key("balance", "On the environments' sizes: balance, relaxed, confident or none."),
        "normalize": Key(True, "Under v2, divides an environment's loss by its total membership."),
        "temperature": Key(0.3, "The temperature of the contrastive loss."),
        "penalty_temperature": Key(0.5, "The temperature of the v1 penalty."),
        "penalty_weight": Key(0.2, "The penalty's weight in the partition's objective."),
    },
    "train": {
        "epochs": 21,
        "batch_size": 512,
        "clip_norm": Key(5.0, "The largest L2 norm of the backbone's gradient. 0: no clipping."),
        "scale_growth_interval": Key(100, "Steps without overflow after which float16's loss scale doubles."),
        "log_every": 10,
        "timeout_minutes": 240.0,  # Other processes wait while one reads a large set's labels.
    },
    "eval": {
        "far": Key(1e-3, "The false accept rate of TAR and of the shared threshold."),
        "fpir": Key(0.01, "The share of strangers that open-set identification may take for someone."),
    },
}


def defaults(**changes: Any) -> ConfigDict:
    """Upstream's recipe for IResNet-50 on MS1MV2, with changes to its sections."""
    optim = optim_section(
        name="sgd",
        weight_decay=5e-4,
        schedule="step",
        milestones=(110_000, 190_000, 220_000),
        milestone_unit="step",
    )
    table_keys = datasets.options()["data"]
    shared = {name: key for name, key in table_keys.items() if name not in FIXED_TABLE_OPTIONS}
    config = extended(base_config(**_SECTIONS, optim=optim), data=shared)
    return extended(config, **changes)


def table_options(config: ConfigDict) -> ConfigDict:
    """The `data` section as `core.datasets` takes it."""
    return ConfigDict(config.data.to_dict() | FIXED_TABLE_OPTIONS)


def check(config: ConfigDict) -> None:
    """Refuses values that make no sense."""
    check_shared(config)
    datasets.check_options(ConfigDict({"data": table_options(config)}))
    if config.data.namesakes:
        one_of(config, "data.namesakes", ("same", "different"))
    one_of(config, "model.name", IRESNETS)
    one_of(config, "head.margin_type", MARGINS)
    one_of(config, "penalty.type", ("grad", "var"))
    one_of(config, "partition.method", ("upstream", "spread"))
    if config.partition.method == "spread":
        has_two = set(config.partition.environments_each or [config.partition.environments]) == {2}
        require(config, "partition.method", has_two, "upstream for more than two environments")
    one_of(config, "partition.loss_mode", ("v1", "v2"))
    one_of(config, "partition.penalty_mode", ("v1", "v2"))
    one_of(config, "partition.constraint", CONSTRAINTS)
    check_optim(config)
    between(config, 0, 1, "augment.flip", "augment.color_jitter", "augment.erase", "eval.far", "eval.fpir")
    between(config, 0, 1.5, "head.margin")
    require(config, "head.sample_rate", 0 < config.head.sample_rate <= 1, "above 0, and at most 1")
    between(config, 0, 0.99, "data.holdout", "augment.warp", "model.dropout")
    between(config, 1, config.data.image_size, "model.shrink")
    at_least(config, 0, "penalty.weight", "penalty.gradient_scale", "partition.penalty_weight")
    at_least(config, 0, "data.record_label")
    at_least(config, 0.03, "penalty.growth", "head.scale")
    at_least(config, 0.03, "partition.temperature", "partition.penalty_temperature")
    at_least(config, 1, "data.train_folds", "data.val_folds", "data.test_folds", "data.min_images")
    at_least(config, 1, "partition.at_epochs", "model.embedding_size", "projection.size")
    at_least(config, 1, "train.scale_growth_interval")
    at_least(config, 2, "partition.environments", "partition.environments_each")
    has_one_each = len(config.partition.environments_each) in (0, len(config.partition.at_epochs))
    require(config, "partition.environments_each", has_one_each, "empty, or as long as partition.at_epochs")
    for stage in ("projection", "partition"):
        at_least(config, 0, f"{stage}.lr", f"{stage}.milestones", f"{stage}.lr_factor")
        at_least(config, 1, f"{stage}.epochs")
    for key in ("partition.batch_size", "data.synthetic_identities"):
        require(config, key, config[key] == 0 or config[key] >= 4, "0, or at least 4")
    epochs = config.partition.at_epochs
    require(config, "partition.at_epochs", list(epochs) == sorted(set(epochs)), "in rising order")
