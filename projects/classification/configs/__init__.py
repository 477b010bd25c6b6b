"""The named configs, a module each, and the keys that they all have."""

from typing import Any

from ml_collections import ConfigDict

from core.config import at_least, base_config, between, check_shared, extended, one_of, require
from core.data.mixing import MIX_MODES
from projects.classification.datasets import DATASETS
from projects.classification.models import STRIDES


def defaults(**changes: Any) -> ConfigDict:
    """Upstream's default recipe, which is ResNet-56 on CIFAR-10, with changes to its sections."""
    config = base_config(
        data={
            "dataset": "cifar10",  # A standard set, "folder", or "imagenet": a folder whose val/ is the test.
            "download": False,  # Fetches a standard set's missing files into data.root.
            "holdout": 0.0,  # The share of the training set that becomes "val", if there is none.
            "image_size": 0,  # 0: the data's own.
            "channels": 3,  # Of a folder's images: 1 or 3.
            "mean": (),  # Empty: 0.5 for grey images, ImageNet's for colour.
            "std": (),
            "eval_zoom": 1.143,  # A folder's images are resized to this many times the size, then cropped.
        },
        augment={
            "flip": 0.5,  # Probabilities, as are crop and erase.
            "crop": 0.5,
            "crop_style": "pad",  # "pad" shifts small images and area-crops large ones; "area" always does.
            "pad_ratio": 1.25,
            "min_area": 0.08,
            "erase": 0.0,
            "mixup": 0.0,  # The α of Beta(α, α); 0 is off.
            "cutmix": 0.0,
            "mix_probability": 1.0,
            "mix_mode": "batch",
        },
        model={
            "name": "resnet56",
            "hidden_channels": 2048,  # MLP and VGG.
            "depth_multiplier": 1.0,  # Scales the widths of MobileNets and the convnet.
            "dropout": 0.0,  # MLP, convnet, VGG and ViT.
            "attention_dropout": 0.0,  # ViT.
            "drop_path": 0.0,  # ViT.
        },
        train={
            "epochs": 180,
            "nominal_batch_size": 0,  # Accumulates batches up to this size, ramping with the warm-up.
            "label_smoothing": 0.0,
            "ema_decay": 0.9999,  # 0: no averaging.
            "ema_ramp": 2000,  # Updates.
        },
        optim={
            "name": "sgd",
            "schedule": "step",  # "step" and "cosine" change once an epoch, "smooth_cosine" every step.
            "milestones": (),  # Epochs. Empty: 50% and 75% for CIFAR and SVHN, else 33% and 66%.
            "final_lr_ratio": 0.01,
            "warmup_steps": 1000,  # Batches.
            "momentum": 0.9,  # Or Adam's β₁.
            "warmup_momentum": 0.8,
            "weight_decay": 1e-4,
            "layer_decay": 1.0,  # Each stage's rate is this many times that of the stage above.
        },
    )
    return extended(config, **changes)


def check(config: ConfigDict) -> None:
    """Refuses values that make no sense."""
    check_shared(config)
    one_of(config, "data.dataset", [*DATASETS, "folder", "imagenet"])
    one_of(config, "model.name", STRIDES)
    one_of(config, "augment.crop_style", ("pad", "area"))
    one_of(config, "augment.mix_mode", MIX_MODES)
    one_of(config, "optim.name", ("sgd", "adam", "adamw"))
    one_of(config, "optim.schedule", ("step", "cosine", "smooth_cosine"))
    between(config, 0, 1, "augment.flip", "augment.crop", "augment.min_area", "augment.erase")
    between(config, 0, 1, "augment.mix_probability", "train.label_smoothing", "train.ema_decay")
    between(config, 0, 1, "optim.final_lr_ratio", "optim.layer_decay", "data.mean")
    between(config, 0, 0.99, "data.holdout", "model.dropout", "model.attention_dropout", "model.drop_path")
    between(config, 0, 0.9999, "optim.momentum", "optim.warmup_momentum")
    at_least(config, 0, "data.image_size", "augment.mixup", "augment.cutmix")
    at_least(config, 0, "train.nominal_batch_size", "train.ema_ramp")
    at_least(config, 0, "optim.milestones", "optim.warmup_steps", "optim.weight_decay")
    at_least(config, 0.001, "data.std", "model.depth_multiplier")
    at_least(config, 1, "data.eval_zoom", "augment.pad_ratio", "model.hidden_channels")
    require(config, "data.channels", config.data.channels in (1, 3), "1 or 3")
    if config.train.nominal_batch_size:
        require(config, "train.accumulate", config.train.accumulate == 1, "1 with a train.nominal_batch_size")
