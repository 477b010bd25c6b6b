"""Refuses the values of a config that make no sense, before anything is read or built."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from core.backbones import is_pretrained
from core.config import at_least, between, check_optim, check_shared, multiple_of, one_of, require
from projects.simrec.data.box_formats import BOX_FORMATS, BOX_UNITS
from projects.simrec.model.backbones import BACKBONES
from projects.simrec.model.heads import STRIDE

_FEWEST_ENCODER_TOKENS = 3  # A word between the two special tokens.


def _are_whole_cells(sides: Sequence[int]) -> bool:
    return all(side >= STRIDE and side % STRIDE == 0 for side in sides)


def _check_data(config: ConfigDict) -> None:
    one_of(config, "data.box_format", ("", *BOX_FORMATS))
    one_of(config, "data.box_unit", ("", "pixels", *BOX_UNITS))
    between(config, 0, 0.99, "data.holdout")
    at_least(config, 0, "data.synthetic_scenes")
    at_least(config, STRIDE, "data.image_size")
    require(config, "data.image_size", _are_whole_cells([config.data.image_size]), f"a multiple of {STRIDE}")
    at_least(config, 1e-6, "data.std")
    require(config, "data.mean", len(config.data.mean) in (0, 3), "empty, or three numbers")
    require(config, "data.std", len(config.data.std) == len(config.data.mean), "as long as data.mean")


def _check_augmentation(config: ConfigDict) -> None:
    between(config, 0, 1, "augment.flip", "augment.color_jitter")
    require(config, "augment.scales", _are_whole_cells(config.augment.scales), f"multiples of {STRIDE}")
    ends = config.augment.multi_scale
    if ends:
        is_range = len(ends) == 2 and ends[0] <= ends[1] and _are_whole_cells(ends)
        expected = f"empty, or a least and a greatest multiple of {STRIDE}"
        require(config, "augment.multi_scale", is_range, expected)


def _check_text(config: ConfigDict) -> None:
    if config.text.encoder:
        require(config, "text.encoder", is_pretrained(config.text.encoder), "hf:<repo>, or a folder's path")
        require(config, "text.vectors", not config.text.vectors, "empty with a text.encoder")
        at_least(config, _FEWEST_ENCODER_TOKENS, "text.max_tokens")
    between(config, 0, 0.99, "text.dropout")
    at_least(config, 0, "text.min_count", "text.layers")
    at_least(config, 1, "text.embedding_size", "text.max_tokens", "text.heads")
    at_least(config, 2, "text.width")
    multiple_of(config, "text.width", "text.heads")


def _check_model(config: ConfigDict) -> None:
    one_of(config, "model.name", ("simrec", "mcn"))
    if not is_pretrained(config.model.backbone):
        one_of(config, "model.backbone", BACKBONES)
    between(config, 0, 0.99, "model.dropout", "model.feature_dropout")
    at_least(config, 0, "model.backbone_depth")
    at_least(config, 1, "model.backbone_base", "model.garan_heads", "model.anchors", "model.dilations")
    at_least(config, 2, "model.width")
    multiple_of(config, "model.width", "model.garan_heads")
    anchors = config.model.anchors
    require(config, "model.anchors", len(anchors) > 0 and len(anchors) % 2 == 0, "pairs of width and height")


def _check_loss_and_evaluation(config: ConfigDict) -> None:
    one_of(config, "loss.box", ("iou", "giou"))
    between(config, 0, 0.5, "loss.label_smoothing")
    at_least(config, 0, "loss.box_weight", "loss.mask_weight", "loss.consistency_weight")
    one_of(config, "eval.asnls", ("off", "adaptive", "hard"))
    between(config, 0, 1, "eval.mask_threshold")


def _check_optimizer(config: ConfigDict) -> None:
    check_optim(config)
    between(config, 0, 1, "train.ema_decay")


def check(config: ConfigDict) -> None:
    """Raises a `UserError` that names the first key whose value makes no sense."""
    check_shared(config)
    _check_data(config)
    _check_augmentation(config)
    _check_text(config)
    _check_model(config)
    _check_loss_and_evaluation(config)
    _check_optimizer(config)
