"""The named configs, a module each, and the keys that they all have."""

from typing import Any

from ml_collections import ConfigDict

from core import classify
from core.backbones import is_pretrained
from core.config import (
    Key,
    at_least,
    base_config,
    between,
    check_optim,
    check_shared,
    extended,
    one_of,
    optim_section,
    require,
)
from core.data.mixing import MIX_MODES
from projects.classification.model import STRIDES

_STANDARD_SETS = ("digits", "mnist", "fashion_mnist", "cifar10", "cifar100", "svhn")


def defaults(**changes: Any) -> ConfigDict:
    """Upstream's default recipe, which is ResNet-56 on CIFAR-10, with changes to its sections."""
    config = base_config(
        data={
            "dataset": Key(
                "cifar10", "A standard set; folder; or imagenet, a folder whose val/ is the test."
            ),
            "download": Key(False, "Fetches a standard set's missing files into data.root."),
            "holdout": Key(0.0, "The share of the training set that becomes val, if there is none."),
            "image_size": Key(
                0, "The side of the model's input. 0: a pretrained model's own, or the data's."
            ),
            "channels": Key(3, "The channels of a folder's images: 1 or 3."),
            "bands": Key((), "The bands of measurements to read, from 1, such as 4,3,2. Empty: all."),
            "range": Key((), "LOW,HIGH that measurements are clipped to, or a pair a band. Empty: scanned."),
            "no_data": Key((), "Values that mark a missing measurement, beside NaN and a file's own."),
            "any_values": Key(False, "Takes measurements of another type or range than the training set's."),
            "photographs": Key(False, "Takes every image as an 8-bit picture, even if it has measurements."),
            "mean": Key((), "Each channel's mean. Empty: a pretrained model's, ImageNet's, or 0.5 for grey."),
            "std": Key((), "Each channel's standard deviation. Empty: as for data.mean."),
            "eval_zoom": Key(1.143, "A folder's images are resized to this times the size, then cropped."),
            "keep_aspect": Key(
                False, "data.eval_zoom sets the shorter side. Otherwise images are squashed to a square."
            ),
            "interpolation": Key(
                "", "Pillow's filter for resizing, such as bicubic. Empty: as OpenCV, or bilinear."
            ),
        },
        augment={
            "flip": Key(0.5, "The probability of a horizontal flip."),
            "crop": Key(0.5, "The probability of a random crop."),
            "crop_style": Key("pad", "pad shifts small images and area-crops large ones; area always does."),
            "pad_ratio": Key(1.25, "The side of the padded image that is cropped, over the input's."),
            "min_area": Key(0.08, "The least share of an image that an area crop keeps."),
            "erase": Key(0.0, "The probability of erasing a random box."),
            "rand_ops": Key(0, "RandAugment's operations for each image, usually 2. 0 is off."),
            "rand_magnitude": Key(9.0, "RandAugment's strength, from 0 to 30."),
            "mixup": Key(0.0, "Mixup's α, of Beta(α, α). 0 is off."),
            "cutmix": Key(0.0, "CutMix's α, of Beta(α, α). 0 is off."),
            "mix_probability": Key(1.0, "The probability of mixing at all."),
            "mix_mode": Key("batch", "What gets a draw of its own: batch, pair or elem."),
        },
        model={
            "name": Key("resnet56", "Such as resnet50; or hf:<repo>[@revision], timm:<name> or a folder."),
            "hidden_channels": Key(2048, "The width of the MLP's and VGG's hidden layers."),
            "depth_multiplier": Key(1.0, "Scales the widths of MobileNets and the convnet."),
            "dropout": Key(0.0, "The dropout rate of the MLP, convnet, VGG and ViT."),
            "attention_dropout": Key(0.0, "The dropout rate of the ViT's attention weights."),
            "drop_path": Key(0.0, "The ViT's rate of stochastic depth."),
        },
        train={
            "epochs": 180,
            "nominal_batch_size": Key(0, "Accumulates up to this size, ramping with the warm-up. 0: off."),
            "label_smoothing": Key(0.0, "The share of a label that is spread over all classes."),
            "cache_features": Key(False, "Computes a frozen backbone's features once, into the data cache."),
            "ema_decay": Key(0.9999, "The decay of the weights' moving average (EMA). 0: none."),
            "ema_ramp": Key(2000, "The time constant with which the EMA's decay rises, in updates."),
        },
        eval={"flip": Key(False, "Averages the logits of each image and its mirror image.")},
        optim=optim_section(
            name="sgd",
            nesterov=True,
            weight_decay=1e-4,
            decayed="kernels",
            schedule="step",
            cosine_unit="whole_epoch",
            final_lr_ratio=0.01,
            warmup_steps=1000,
            warmup_momentum=0.8,
            milestones=Key((), "Epochs of the drops. Empty: 50, 75% (CIFAR, SVHN) or 33, 66%."),
        ),
    )
    config = extended(config, **classify.options())
    return extended(config, **changes)


def _check_measurement_keys(config: ConfigDict) -> None:
    data = config.data
    for key in ("data.bands", "data.range", "data.no_data"):
        require(config, key, all(isinstance(value, int | float) for value in config[key]), "numbers")
        if data.photographs or data.dataset in _STANDARD_SETS:
            require(config, key, not config[key], "empty for a standard set, or with data.photographs")
    are_counted = all(isinstance(band, int) and band >= 1 for band in data.bands)
    require(config, "data.bands", are_counted, "whole numbers that count from 1")
    rises = all(low < high for low, high in zip(data.range[::2], data.range[1::2], strict=False))
    require(config, "data.range", rises, "LOW,HIGH with LOW below HIGH")


def check(config: ConfigDict) -> None:
    """Raises a `UserError` that names the first key with an invalid value."""
    check_shared(config)
    one_of(config, "data.dataset", [*_STANDARD_SETS, "folder", "imagenet"])
    classify.check_options(config)
    if is_pretrained(config.model.name):
        for key in ("model.attention_dropout", "model.drop_path"):
            require(config, key, config[key] == 0, "0 with a pretrained model, whose own config sets it")
    else:
        one_of(config, "model.name", STRIDES)
    between(config, 0, 30, "augment.rand_magnitude", "augment.rand_ops")
    one_of(config, "data.interpolation", ("", "bilinear", "bicubic", "lanczos", "nearest"))
    one_of(config, "augment.crop_style", ("pad", "area"))
    one_of(config, "augment.mix_mode", MIX_MODES)
    check_optim(config)
    between(config, 0, 1, "augment.flip", "augment.crop", "augment.min_area", "augment.erase")
    between(config, 0, 1, "augment.mix_probability", "train.label_smoothing", "train.ema_decay")
    between(config, 0, 1, "data.mean")
    between(config, 0, 0.99, "data.holdout", "model.dropout", "model.attention_dropout", "model.drop_path")
    at_least(config, 0, "data.image_size", "augment.mixup", "augment.cutmix")
    at_least(config, 0, "train.nominal_batch_size", "train.ema_ramp")
    at_least(config, 0.001, "data.std", "model.depth_multiplier")
    at_least(config, 1, "data.eval_zoom", "augment.pad_ratio", "model.hidden_channels")
    require(config, "data.channels", config.data.channels in (1, 3), "1 or 3")
    _check_measurement_keys(config)
    if config.train.nominal_batch_size:
        require(config, "train.accumulate", config.train.accumulate == 1, "1 with a train.nominal_batch_size")
