"""The named configs, a module each, and the keys that they all have."""

from typing import Any

from ml_collections import ConfigDict

from core.config import at_least, base_config, between, check_shared, extended, multiple_of, one_of, require
from projects.vipformer.geometry import CENTRINGS


def defaults(**changes: Any) -> ConfigDict:
    """Upstream's pretraining of E1CL8SL-H4D256-L128-MR2 on ShapeNetRender, with changes to its sections."""
    config = base_config(
        data={
            "dataset": "shapenet",  # Or "modelnet40", "scanobjectnn", "hdf5", "folder".
            "probe": "modelnet40",  # What scores pretraining; or "scanobjectnn", "own", "none".
            "points": 2048,  # In a training cloud.
            "stored_points": 2048,  # Taken from each shape file. HDF5 files are used as they are.
            "normalize": True,  # Moves the clouds of shape files into the unit sphere.
            "image_size": (144,),  # A side, or height and width.
            "holdout": 0.1,  # The share of the labelled training shapes that becomes "val", if there is none.
            "retrieval_holdout": 0.01,  # The same for rendered shapes to retrieve, if there is no test split.
            "ignored_labels": (),  # Classes that are only pretrained on.
            "synthetic_shapes": 0,  # Without a data.root, generates this many.
        },
        augment={
            "scale": (0.5, 2.0),
            "rotation": 1.0,  # The share of a full turn about y.
            "shift": 0.5,  # Of the cloud's extent.
            "noise": 0.01,  # Its standard deviation; clipped at five times that.
            "thinning": 0.875,  # The largest share of points that are replaced by the first.
            "color_jitter": 0.4,
            "flip": 0.5,
            "in_finetuning": False,
        },
        model={
            "width": 256,
            "heads": 4,
            "layers": 8,  # Of self-attention, after the one of cross-attention.
            "mlp_ratio": 2,
            "groups": 128,
            "group_size": 32,
            "patch_width": 128,  # Of the PointNet that embeds a group.
            "centring": "all",  # Upstream's weights switch this to "first3".
            "image_patch": 12,
            "attention_dropout": 0.1,
            "dropout": 0.5,
            "drop_path": 0.0,
        },
        loss={
            "mode": "both",  # "imc-only" compares two views of a cloud; "cmc-only" a cloud and its image.
            "temperature": 0.1,
            "cross_weight": 1.0,
            "gather": True,  # False takes negatives from each process's own shard, as upstream does.
        },
        train={"stage": "pretrain", "epochs": 300, "batch_size": 330, "label_smoothing": 0.2},
        eval={
            "batch_size": 64,
            "points": 1024,
            "svm_c": (1.0, 0.1, 0.01),  # The validation split picks one.
            "untrained": False,  # Also probes the initial weights.
            "episodes": 10,  # Few-shot; 0 is none.
            "ways": (5, 10),
            "shots": (10, 20),
            "queries": 20,
            "few_shot_points": 2048,  # Or all, if there are fewer.
        },
        optim={
            "name": "adamw",
            "lr": 1e-3,
            "weight_decay": -1.0,  # Negative: 0 for sgd, 1e-6 for adam, 0.01 for adamw.
            "schedule": "coswarm",  # Or "cos", "step", "plateau".
            "cycle_epochs": 100,  # coswarm; 0: one cycle.
            "warmup_epochs": 5.0,
            "cycle_factor": 0.6,
            "min_lr": 0.0,
            "factor": 0.1,  # step and plateau.
            "step_epochs": 30,
            "patience": 10,
        },
    )
    return extended(config, **changes)


def finetuning(config: ConfigDict, dataset: str, **changes: Any) -> ConfigDict:
    """A pretraining config turned to classifying a data set, on clouds of the size that is evaluated."""
    extended(config, data={"dataset": dataset, "points": config.eval.points}, train={"stage": "finetune"})
    return extended(config, **changes)


def image_size(config: ConfigDict) -> tuple[int, int]:
    """(height, width)."""
    return config.data.image_size[0], config.data.image_size[-1]


def check(config: ConfigDict) -> None:
    """Refuses values that make no sense."""
    check_shared(config)
    model, options = config.model, config.optim
    one_of(config, "train.stage", ("pretrain", "finetune"))
    one_of(config, "data.dataset", ("shapenet", "modelnet40", "scanobjectnn", "hdf5", "folder"))
    one_of(config, "data.probe", ("modelnet40", "scanobjectnn", "own", "none"))
    one_of(config, "model.centring", CENTRINGS)
    one_of(config, "loss.mode", ("both", "imc-only", "cmc-only"))
    one_of(config, "optim.name", ("sgd", "adam", "adamw"))
    one_of(config, "optim.schedule", ("coswarm", "cos", "step", "plateau"))
    between(config, 0, 1, "augment.rotation", "augment.thinning", "augment.color_jitter", "augment.flip")
    between(config, 0, 1, "train.label_smoothing", "optim.factor")
    between(config, 0, 0.99, "model.dropout", "model.attention_dropout", "model.drop_path")
    between(config, 0, 0.99, "data.holdout", "data.retrieval_holdout")
    at_least(
        config, 0, "augment.scale", "augment.shift", "augment.noise", "loss.cross_weight", "eval.episodes"
    )
    at_least(config, 0, "optim.cycle_epochs", "optim.warmup_epochs", "optim.cycle_factor", "optim.min_lr")
    at_least(config, 0, "optim.patience", "model.layers", "data.ignored_labels", "data.synthetic_shapes")
    at_least(config, 1e-6, "loss.temperature", "eval.svm_c")
    at_least(
        config, 1, "model.heads", "model.mlp_ratio", "model.groups", "model.group_size", "model.image_patch"
    )
    at_least(config, 1, "data.image_size", "eval.shots", "eval.queries", "optim.step_epochs")
    at_least(config, 2, "model.width", "model.patch_width", "eval.ways")
    at_least(config, model.group_size, "data.points", "eval.points", "eval.few_shot_points")
    at_least(config, config.eval.points, "data.stored_points")
    multiple_of(config, "model.width", "model.heads")
    require(config, "augment.scale", len(config.augment.scale) == 2, "a lowest and a highest factor")
    require(config, "eval.svm_c", len(config.eval.svm_c) > 0, "one or more numbers")
    sides = config.data.image_size
    fits = len(sides) in (1, 2) and not any(side % model.image_patch for side in sides)
    require(
        config, "data.image_size", fits, f"one or two multiples of model.image_patch, {model.image_patch}"
    )
    cycle = options.cycle_epochs or config.train.epochs
    short = options.schedule != "coswarm" or options.warmup_epochs < cycle
    require(config, "optim.warmup_epochs", short, f"less than a cycle, of {cycle} epochs")
