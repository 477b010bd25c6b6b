"""The keys that every config has, with their checks. Each named config is a module of this package."""

import math
from typing import Any

from ml_collections import ConfigDict

from core import classify
from core.config import Key, base_config, check_optim, check_shared, extended, optim_section
from core.config.checks import at_least, between, multiple_of, one_of, require

MAX_CHANNELS = 12
_DEFAULT_TAPS = 3

_SECTIONS = {
    "data": {
        "dataset": Key("shapenet", "shapenet, modelnet40, scanobjectnn, shapenetpart, hdf5 or folder."),
        "probe": Key("modelnet40", "What scores pretraining: modelnet40, scanobjectnn, own or none."),
        "points": Key(2048, "Points in a training cloud."),
        "stored_points": Key(2048, "Points taken from each shape file. Clouds in HDF5 files keep theirs."),
        "normalize": Key(True, "Moves the clouds of shape files into the unit sphere."),
        "normalize_hdf5": Key(False, "Does the same to the clouds of HDF5 files."),
        "channels": Key(3, "Values of each point: x, y, z, and any after them, such as a normal."),
        "normals": Key(True, "The three channels after x, y, z are a normal, which turns with the cloud."),
        "unofficial": Key(False, "A set that is named for a benchmark may have other shapes or classes."),
        "train_on_val": Key(False, "Part segmentation trains on the val files too."),
        "split_lists": Key("", "Which <name>_train.txt and <name>_test.txt split a folder; or none."),
        "image_size": Key((144,), "A rendering's side, or its height and width, in pixels."),
        "holdout": Key(0.1, "The share of the labelled training shapes that becomes val, if none is."),
        "retrieval_holdout": Key(
            0.01, "The same for rendered shapes to retrieve, if there is no test split."
        ),
        "ignored_labels": Key((), "Classes that are only pretrained on."),
        "synthetic_shapes": Key(0, "Without a data.root, generates this many shapes."),
    },
    "augment": {
        "scale": Key((0.5, 2.0), "The lowest and highest factor of a cloud's size."),
        "rotation": Key(1.0, "The largest turn about y, as a share of a full one."),
        "shift": Key(0.5, "The largest shift, as a share of the cloud's extent."),
        "noise": Key(0.01, "The deviation of each point's noise, which is clipped at five times that."),
        "thinning": Key(0.875, "The largest share of points that are replaced by the first."),
        "color_jitter": Key(0.4, "The strength of random changes of a rendering's colour."),
        "flip": Key(0.5, "The probability of a rendering's mirror image."),
        "in_finetuning": Key(False, "Augments clouds in fine-tuning and segmentation too."),
    },
    "model": {
        "width": Key(256, "The width of a token, D."),
        "heads": Key(4, "Attention heads."),
        "layers": Key(8, "Layers of self-attention, after the one of cross-attention."),
        "cross_layers": Key(1, "Above 1, a second cross layer runs before each of the first n − 1 others."),
        "cross_heads": Key(0, "The heads of cross-attention. 0: as model.heads."),
        "mlp_ratio": Key(2, "A layer's hidden width, over the token's."),
        "groups": Key(128, "Groups of points in a cloud, a token each."),
        "group_size": Key(32, "Points in a group."),
        "patch_width": Key(128, "The width of the PointNet that embeds a group."),
        "centring": Key("all", "Which points of a group are centred: all, or first3 for upstream's weights."),
        "image_patch": Key(12, "The side of an image's patch, in pixels."),
        "attention_dropout": Key(0.1, "The dropout rate of attention weights."),
        "dropout": Key(0.5, "The dropout rate elsewhere."),
        "drop_path": Key(0.0, "The rate of stochastic depth."),
        "taps": Key((), "The layers that part segmentation reads, from 1. Empty: three, evenly spaced."),
        "part_widths": Key((1024, 512, 256), "The widths of the segmentation head's last three layers."),
        "part_dropout": Key(0.5, "That head's dropout rate."),
    },
    "loss": {
        "mode": Key("both", "both; imc-only for two views of a cloud; cmc-only for it and its image."),
        "temperature": Key(0.1, "The temperature of the contrastive losses."),
        "cross_weight": Key(1.0, "The weight of the loss between clouds and images."),
        "gather": Key(True, "False takes negatives from a process's own shard, as upstream does."),
    },
    "train": {
        "stage": Key("pretrain", "pretrain; finetune, which classifies; or segment, for parts."),
        "epochs": 300,
        "batch_size": 330,
        "drop_last": Key(True, "Leaves out an epoch's last batch if it is short."),
        "label_smoothing": Key(
            0.2, "After pretraining, the share of a label that is spread over all classes."
        ),
    },
    "eval": {
        "batch_size": 64,
        "points": Key(1024, "Points in an evaluated cloud."),
        "svm_c": Key((1.0, 0.1, 0.01), "The probe's values of C, of which the validation split picks one."),
        "untrained": Key(False, "Also probes the initial weights."),
        "episodes": Key(10, "Few-shot episodes. 0 is none."),
        "ways": Key((5, 10), "The numbers of classes in an episode."),
        "shots": Key((10, 20), "The numbers of labelled shapes for each class."),
        "queries": Key(20, "Shapes to classify for each class."),
        "few_shot_points": Key(2048, "Points in a few-shot cloud, or all if there are fewer."),
    },
}


def defaults(**changes: Any) -> ConfigDict:
    """Upstream's pretraining of E1CL8SL-H4D256-L128-MR2 on ShapeNetRender, with changes to its sections."""
    optim = optim_section(
        lr=1e-3,
        weight_decay=Key(-1.0, "Negative: 0 for sgd, 1e-6 for adam, 0.01 for adamw."),
        schedule="coswarm",
        cosine_unit="whole_epoch",
        warmup_epochs=Key(5.0, "Epochs over which each cycle of coswarm warms up."),
        min_lr=Key(0.0, "The rate that a cycle of coswarm starts and ends at."),
        step_epochs=30,
        cycle_epochs=100,
        cycle_factor=0.6,
    )
    config = extended(base_config(**_SECTIONS, optim=optim), **classify.options())
    return extended(config, **changes)


def published(**changes: Any) -> ConfigDict:
    """The defaults as upstream trains: with no hold-out, the last short batch, and C = 1 in the probe."""
    data = {"holdout": 0.0, "retrieval_holdout": 0.0}
    config = defaults(data=data, train={"drop_last": False}, eval={"svm_c": (1.0,)})
    return extended(config, **changes)


def small(**changes: Any) -> ConfigDict:
    """The defaults for a model that trains on a CPU: without dropout, and with patches for small images."""
    config = defaults(model={"image_patch": 8, "attention_dropout": 0.0, "dropout": 0.0})
    return extended(config, **changes)


def finetuning(config: ConfigDict, dataset: str, **changes: Any) -> ConfigDict:
    """Turns a pretraining config into one that classifies `dataset`, training on `eval.points` points."""
    extended(config, data={"dataset": dataset, "points": config.eval.points}, train={"stage": "finetune"})
    return extended(config, **changes)


def image_size(config: ConfigDict) -> tuple[int, int]:
    """A rendering's (height, width), from `data.image_size`, which has one number or both."""
    return config.data.image_size[0], config.data.image_size[-1]


def tapped_layers(model: ConfigDict) -> list[int]:
    """The self-attention layers that segmentation reads, from 1: `model.taps`, or three evenly spaced."""
    spaced = {math.ceil(model.layers * tap / _DEFAULT_TAPS) for tap in range(1, _DEFAULT_TAPS + 1)}
    return list(model.taps) or sorted(spaced)


def has_normals(config: ConfigDict) -> bool:
    """Whether each point has a unit normal after its x, y and z."""
    return config.data.normals and config.data.channels >= 6


def uses_images(config: ConfigDict) -> bool:
    """Whether the run uses renderings."""
    return config.train.stage == "pretrain" and config.loss.mode != "imc-only"


def is_synthetic(config: ConfigDict) -> bool:
    """Whether the run generates its shapes."""
    return config.data.synthetic_shapes > 0 and not config.data.root


def check(config: ConfigDict) -> None:
    """Refuses values that make no sense, and keys that the stage would ignore."""
    check_shared(config)
    classify.check_options(config)
    check_optim(config, has_plateau=True)

    at_least(config, 0, "model.layers", "model.cross_heads")
    at_least(config, 1, "model.heads", "model.mlp_ratio", "model.groups", "model.group_size")
    at_least(config, 2, "model.width", "model.patch_width")
    between(config, 1, config.model.layers + 1, "model.cross_layers")
    between(config, 0, 0.99, "model.dropout", "model.attention_dropout", "model.drop_path")
    between(config, 0, 0.99, "model.part_dropout")
    one_of(config, "model.centring", ("all", "first3"))
    multiple_of(config, "model.width", "model.heads")
    if config.model.cross_heads:
        multiple_of(config, "model.width", "model.cross_heads")

    one_of(config, "data.probe", ("modelnet40", "scanobjectnn", "own", "none"))
    between(config, 0, 0.99, "data.holdout", "data.retrieval_holdout")
    between(config, 3, MAX_CHANNELS, "data.channels")
    at_least(config, 0, "data.ignored_labels", "data.synthetic_shapes")
    at_least(config, config.model.group_size, "data.points", "eval.points", "eval.few_shot_points")
    at_least(config, config.eval.points, "data.stored_points")
    at_least(config, 1, "data.image_size", "model.image_patch")
    sides = config.data.image_size
    patch = config.model.image_patch
    fits = len(sides) in (1, 2) and all(side % patch == 0 for side in sides)
    require(config, "data.image_size", fits, f"one or two multiples of model.image_patch, {patch}")

    between(config, 0, 1, "augment.rotation", "augment.thinning", "augment.color_jitter", "augment.flip")
    at_least(config, 0, "augment.scale", "augment.shift", "augment.noise")
    require(config, "augment.scale", len(config.augment.scale) == 2, "a lowest and a highest factor")
    one_of(config, "loss.mode", ("both", "imc-only", "cmc-only"))
    at_least(config, 0, "loss.cross_weight")
    at_least(config, 1e-6, "loss.temperature")
    between(config, 0, 1, "train.label_smoothing")

    at_least(config, 0, "eval.episodes")
    at_least(config, 1, "eval.shots", "eval.queries")
    at_least(config, 2, "eval.ways")
    at_least(config, 1e-6, "eval.svm_c")
    require(config, "eval.svm_c", len(config.eval.svm_c) > 0, "one or more numbers")

    one_of(config, "train.stage", ("pretrain", "finetune", "segment"))
    if config.train.stage == "segment":
        _check_segmentation(config)
    else:
        one_of(config, "data.dataset", ("shapenet", "modelnet40", "scanobjectnn", "hdf5", "folder"))
    if config.train.stage == "pretrain":
        is_sampled = config.train.balance == "sampling"
        require(config, "train.balance", not is_sampled, "none or weights in pretraining, for the probe")
        if config.eval.best:
            one_of(config, "eval.best", ("top1", "balanced_top1", "macro_f1"))


def _check_segmentation(config: ConfigDict) -> None:
    model = config.model
    one_of(config, "data.dataset", ("shapenetpart", "hdf5"))
    at_least(config, 1, "model.layers", "model.part_widths")
    require(config, "model.part_widths", len(model.part_widths) == 3, "three widths")
    between(config, 1, model.layers, "model.taps")
    require(config, "model.taps", list(model.taps) == sorted(set(model.taps)), "in rising order")
    require(config, "train.balance", config.train.balance != "weights", "none or sampling in segmentation")
    require(config, "eval.best", not config.eval.best, "empty in segmentation, which goes by instance_miou")
    require(config, "data.ignored_labels", not config.data.ignored_labels, "empty in segmentation")
    require(config, "data.environment_level", not config.data.environment_level, "0 in segmentation")
    has_column = config.data.environment_column not in ("", "none")
    require(config, "data.environment_column", not has_column, "empty in segmentation")
