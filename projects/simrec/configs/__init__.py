"""The named configs, a module each, the keys that they all have, and the checks of their values."""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from core import datasets
from core.backbones import is_pretrained
from core.config import Key, base_config, check_optim, check_shared, extended, optim_section
from core.config.checks import at_least, between, multiple_of, one_of, require
from projects.simrec.model.backbones import BACKBONES
from projects.simrec.model.heads import STRIDE

BOX_UNITS = {"shares": 1, "percent": 100, "thousandths": 1000}
"""The units of `data.box_unit` besides pixels, each with the length of an image's side in it."""
_SHARED_DATA_KEYS = ("ignore", "encoding", "file_column", "split_column", "group_column")


def defaults(**changes: Any) -> ConfigDict:
    """Upstream's recipe for SimREC on RefCOCO, with changes to its sections."""
    config = base_config(
        data={
            **{name: datasets.options()["data"][name] for name in _SHARED_DATA_KEYS},
            "label_columns": Key((), "The table's column of expressions. Empty: a usual one, such as text."),
            "dataset": Key("refcoco", "table, or a release: refcoco, refcoco+, refcocog or refclef."),
            "scheme": Key("", "The release's refs(<scheme>).p. Empty: the usual one."),
            "splits": Key((), "The splits to evaluate. Empty: all."),
            "table": Key(
                "", "The table, such as a manifest.csv. Empty: the only one, or one for each split."
            ),
            "box_format": Key(
                "",
                "A box's four numbers: xywh, xyxy, yxyx or cxcywh. Empty: by the columns' names, else xywh.",
            ),
            "box_unit": Key("", "pixels; or shares, percent or thousandths of the sides. Empty: pixels."),
            "upright": Key(
                placeholder(bool), "Whether boxes refer to images as EXIF turns them. Unset: a table's do."
            ),
            "stretched": Key(
                False, "Images with other proportions than their stated size were only resized."
            ),
            "holdout": Key(0.0, "The fraction of the training images that becomes val, if there is none."),
            "image_size": Key(416, "The side of the square that an image is fitted into, in pixels."),
            "mean": Key((), "Each channel's mean, of pixels in 0 … 1. Empty: the backbone's own, or none."),
            "std": Key((), "Each channel's standard deviation. It goes with data.mean."),
            "synthetic_scenes": Key(0, "Without a data.root, generates this many scenes."),
        },
        augment={
            "multi_scale": Key((224, 608), "The least and greatest side in training. Empty: off."),
            "scales": Key((), "The sides to draw from instead of that range."),
            "flip": Key(0.0, "The probability of a mirror image. Only the words left and right are swapped."),
            "color_jitter": Key(0.0, "The strength of random changes of colour."),
        },
        text={
            "encoder": Key("", "A pretrained encoder in place of word vectors: hf:<repo> or a folder."),
            "encoder_trains": Key(False, "Whether that encoder's weights train."),
            "vectors": Key("", "A GloVe text file, whose vectors stay frozen. Empty: they are learned."),
            "freeze_embedding": Key(
                placeholder(bool), "Whether word vectors stay as they are. Unset: a file's do."
            ),
            "embedding_size": Key(300, "The length of a word's vector."),
            "min_count": Key(0, "Words that are rarer in the training set are unknown."),
            "max_tokens": Key(15, "Words that are read of an expression, or an encoder's tokens."),
            "any_phrases": Key(False, "Accepts phrases that the model cannot read, or cannot tell apart."),
            "width": Key(512, "The width of the text encoder."),
            "heads": Key(8, "Its attention heads."),
            "layers": Key(1, "Its layers of self-attention."),
            "dropout": Key(0.1, "Its dropout rate."),
        },
        model={
            "name": Key("simrec", "simrec, or mcn, which adds masks."),
            "backbone": Key(
                "cspdarknet", "cspdarknet, darknet53, a resnet, hf:<repo>, timm:<name> or a folder."
            ),
            "backbone_base": Key(32, "A darknet's widths are multiples of this."),
            "backbone_depth": Key(1.0, "Scales a darknet's number of blocks."),
            "trained_stages": Key(2, "How many of the backbone's last stages train. -1: all."),
            "frozen_statistics": Key(False, "The frozen stages' batch norm keeps its running statistics."),
            "feature_dropout": Key(0.0, "The dropout rate on a pretrained network's channels."),
            "width": Key(512, "The width of the fused features."),
            "garan_heads": Key(2, "The heads of GARAN's attention."),
            "transposed_garan": Key(
                False, "Transposes GARAN's map, as upstream's weights need and switch on."
            ),
            "dropout": Key(0.1, "The dropout rate of GARAN's attention."),
            "anchors": Key(
                (137.0, 256.0, 248.0, 272.0, 386.0, 271.0),
                "MCN's anchor boxes in pixels, as width, height, width, ...",
            ),
            "dilations": Key((6, 12, 18), "The dilations of MCN's ASPP."),
        },
        loss={
            "box": Key("iou", "SimREC's box loss: iou or giou."),
            "label_smoothing": Key(0.0, "The smoothing of SimREC's objectness targets."),
            "box_weight": Key(1.0, "Multiplies the loss on a box's place and size."),
            "mask_weight": Key(1.0, "Multiplies MCN's mask loss."),
            "consistency_weight": Key(
                32.0, "Multiplies MCN's consistency loss. Upstream's is its batch per device."
            ),
        },
        train={
            "epochs": 25,
            "batch_size": 32,
            "clip_norm": 0.15,
            "ema_decay": Key(0.9997, "The decay of the weights' moving average (EMA). 0: none."),
            "ema_buffers": Key(True, "Whether that average covers batch norm's statistics too."),
            "cache_features": Key(False, "Computes a frozen backbone's maps once, into the data cache."),
            "precision": "float32",
        },
        eval={
            "batch_size": Key(8, "Images in a batch, each with all of its sentences."),
            "mask_threshold": Key(0.35, "The probability above which a pixel is in the mask."),
            "asnls": Key("off", "Refines a mask by its box: off, adaptive or hard."),
            "shuffled": Key(False, "Also scores each object with another's sentence."),
        },
        optim=optim_section(
            lr=1e-4,
            beta2=0.98,
            eps=1e-9,
            decayed="kernels",
            schedule="cosine",
            cosine_unit="batch",
            min_lr=1e-6,
            warmup_epochs=3.0,
            warmup_lr=1e-7,
            milestones=(30, 35, 37),
            factor=0.2,
        ),
    )
    return extended(config, **changes)


def is_upright(config: ConfigDict) -> bool:
    """Whether images are turned as their EXIF says. Unset, a table's are, and a release's are not."""
    if config.data.upright is None:
        return config.data.dataset == "table"
    return config.data.upright


def _are_whole_cells(*sides: int) -> bool:
    return all(side >= STRIDE and side % STRIDE == 0 for side in sides)


def check(config: ConfigDict) -> None:
    """Raises a `UserError` that names the first key whose value makes no sense."""
    check_shared(config)
    check_optim(config)
    between(config, 0, 0.99, "data.holdout", "text.dropout", "model.dropout", "model.feature_dropout")
    between(config, 0, 1, "augment.flip", "augment.color_jitter", "eval.mask_threshold", "train.ema_decay")
    one_of(config, "eval.asnls", ("off", "adaptive", "hard"))

    one_of(config, "data.box_format", ("", "xywh", "xyxy", "yxyx", "cxcywh"))
    one_of(config, "data.box_unit", ("", "pixels", *BOX_UNITS))
    at_least(config, 0, "data.synthetic_scenes")
    at_least(config, STRIDE, "data.image_size")
    require(config, "data.image_size", _are_whole_cells(config.data.image_size), f"a multiple of {STRIDE}")
    at_least(config, 1e-6, "data.std")
    require(config, "data.mean", len(config.data.mean) in (0, 3), "empty, or three numbers")
    require(config, "data.std", len(config.data.std) == len(config.data.mean), "as long as data.mean")
    require(config, "augment.scales", _are_whole_cells(*config.augment.scales), f"multiples of {STRIDE}")
    ends = config.augment.multi_scale
    is_range = not ends or (len(ends) == 2 and ends[0] <= ends[1] and _are_whole_cells(*ends))
    require(config, "augment.multi_scale", is_range, f"empty, or a least and a greatest multiple of {STRIDE}")

    if config.text.encoder:
        require(config, "text.encoder", is_pretrained(config.text.encoder), "hf:<repo>, or a folder's path")
        require(config, "text.vectors", not config.text.vectors, "empty with a text.encoder")
        at_least(config, 3, "text.max_tokens")  # A word between the two special tokens.
    at_least(config, 0, "text.min_count", "text.layers")
    at_least(config, 1, "text.embedding_size", "text.max_tokens", "text.heads")
    at_least(config, 2, "text.width", "model.width")
    multiple_of(config, "text.width", "text.heads")

    one_of(config, "model.name", ("simrec", "mcn"))
    if not is_pretrained(config.model.backbone):
        one_of(config, "model.backbone", BACKBONES)
    at_least(config, 0, "model.backbone_depth")
    at_least(config, 1, "model.backbone_base", "model.garan_heads", "model.anchors", "model.dilations")
    multiple_of(config, "model.width", "model.garan_heads")
    anchors = config.model.anchors
    require(config, "model.anchors", len(anchors) > 0 and len(anchors) % 2 == 0, "pairs of width and height")

    one_of(config, "loss.box", ("iou", "giou"))
    between(config, 0, 0.5, "loss.label_smoothing")
    at_least(config, 0, "loss.box_weight", "loss.mask_weight", "loss.consistency_weight")
