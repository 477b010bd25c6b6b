"""The named configs, a module each, and the keys that they all have."""

from typing import Any

from ml_collections import ConfigDict

from core.config import at_least, base_config, between, check_shared, extended, multiple_of, one_of, require
from projects.simrec.models.backbones import BACKBONES
from projects.simrec.models.heads import STRIDE


def defaults(**changes: Any) -> ConfigDict:
    """Upstream's recipe for SimREC on RefCOCO, with changes to its sections."""
    config = base_config(
        data={
            "dataset": "refcoco",  # "table", or a release: also "refcoco+", "refcocog", "refclef".
            "scheme": "",  # The release's refs(<scheme>).p. Empty: the usual one.
            "splits": (),  # Those to evaluate. Empty: all.
            "table": "",  # Its file under data.root, if there are several.
            "holdout": 0.0,  # The share of the training images that becomes "val", if there is none.
            "image_size": 416,
            "synthetic_scenes": 0,  # Without a data.root, generates this many.
        },
        augment={
            "multi_scale": (224, 608),  # The range of sides; empty: off.
            "flip": 0.0,
            "color_jitter": 0.0,
        },
        text={
            "vectors": "",  # A GloVe text file, whose vectors stay frozen. Empty: they are learned.
            "embedding_size": 300,
            "min_count": 0,  # Words that are rarer in the training set are unknown.
            "max_tokens": 15,
            "width": 512,
            "heads": 8,
            "layers": 1,
            "dropout": 0.1,
        },
        model={
            "name": "simrec",  # Or "mcn", which adds masks.
            "backbone": "cspdarknet",
            "backbone_base": 32,  # A darknet's widths are multiples of this.
            "backbone_depth": 1.0,
            "trained_stages": 2,  # The backbone's last ones; -1 for all.
            "frozen_statistics": False,  # The frozen stages' batch norm stops following the data.
            "width": 512,
            "garan_heads": 2,
            "transposed_garan": False,  # Upstream's weights switch this on.
            "dropout": 0.1,
            "anchors": (137.0, 256.0, 248.0, 272.0, 386.0, 271.0),  # MCN's, as width, height, width, ...
            "dilations": (6, 12, 18),  # Of MCN's ASPP.
        },
        loss={
            "box": "iou",  # SimREC's; or "giou".
            "label_smoothing": 0.0,  # Of SimREC's objectness.
            "box_weight": 1.0,  # Multiplies the loss on a box's place and size.
            "mask_weight": 1.0,  # MCN's.
            "consistency_weight": 32.0,  # MCN's. Upstream's is in effect its batch size on one device.
        },
        train={
            "epochs": 25,
            "batch_size": 32,
            "clip_norm": 0.15,
            "ema_decay": 0.9997,
            "precision": "float32",
        },
        eval={
            "batch_size": 8,  # Images, each with all of its sentences.
            "mask_threshold": 0.35,
            "asnls": "off",  # Or "adaptive", "hard".
            "shuffled": False,  # Also scores each object with another's sentence.
        },
        optim={
            "lr": 1e-4,
            "schedule": "cosine",  # Or "step".
            "warmup_epochs": 3.0,
            "warmup_lr": 1e-7,
            "min_lr": 1e-6,
            "milestones": (30, 35, 37),  # Epochs.
            "factor": 0.2,
            "weight_decay": 0.0,  # Decoupled.
        },
    )
    return extended(config, **changes)


def check(config: ConfigDict) -> None:
    """Refuses values that make no sense."""
    check_shared(config)
    one_of(config, "model.name", ("simrec", "mcn"))
    one_of(config, "model.backbone", BACKBONES)
    one_of(config, "loss.box", ("iou", "giou"))
    one_of(config, "eval.asnls", ("off", "adaptive", "hard"))
    one_of(config, "optim.schedule", ("cosine", "step"))
    between(config, 0, 1, "augment.flip", "augment.color_jitter", "train.ema_decay", "eval.mask_threshold")
    between(config, 0, 0.99, "data.holdout", "text.dropout", "model.dropout")
    between(config, 0, 0.5, "loss.label_smoothing")
    at_least(config, 0, "text.min_count", "text.layers", "model.backbone_depth", "data.synthetic_scenes")
    at_least(config, 0, "loss.box_weight", "loss.mask_weight", "loss.consistency_weight")
    at_least(config, 0, "optim.weight_decay", "optim.factor")
    at_least(config, 0, "optim.warmup_epochs", "optim.warmup_lr", "optim.min_lr", "optim.milestones")
    at_least(config, 1, "text.embedding_size", "text.max_tokens", "text.heads", "model.backbone_base")
    at_least(config, 1, "model.garan_heads", "model.anchors", "model.dilations")
    at_least(config, 2, "text.width", "model.width")
    at_least(config, STRIDE, "data.image_size", "augment.multi_scale")
    sides, anchors = config.augment.multi_scale, config.model.anchors
    require(config, "data.image_size", config.data.image_size % STRIDE == 0, f"a multiple of {STRIDE}")
    ranged = not sides or (
        len(sides) == 2 and sides[0] <= sides[1] and all(side % STRIDE == 0 for side in sides)
    )
    require(config, "augment.multi_scale", ranged, f"empty, or a least and a greatest multiple of {STRIDE}")
    require(config, "model.anchors", len(anchors) > 0 and len(anchors) % 2 == 0, "pairs of width and height")
    multiple_of(config, "text.width", "text.heads")
    multiple_of(config, "model.width", "model.garan_heads")
