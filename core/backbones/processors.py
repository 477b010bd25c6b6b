"""Reads how a pretrained network's makers preprocess an image, as a `View`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from core.backbones.description import View
from core.backbones.libraries import quiet_transformers
from core.errors import UserError

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TIMM_CROP_FRACTION = 0.875
_CONVNEXT_SQUASHES_FROM = 384


def timm_view(settings: Mapping[str, Any]) -> View:
    """What timm's evaluation transform does with a config.json's "pretrained_cfg"."""
    size = settings["input_size"][-1]
    return View(
        size=size,
        resize=int(size / settings.get("crop_pct", _TIMM_CROP_FRACTION)),
        keep_aspect=settings.get("crop_mode") != "squash",
        interpolation=settings.get("interpolation", "bicubic"),
        round_crop=True,
        mean=list(settings["mean"]),
        std=list(settings["std"]),
    )


def transformers_view(folder: Path) -> View:
    """What the image processor that is saved in a model's folder does."""
    from PIL import Image

    settings = _processor_settings(folder)
    keep_aspect = bool(settings["size"].get("shortest_edge"))
    resize = settings["size"]["shortest_edge" if keep_aspect else "height"]
    size = resize
    if settings.get("crop_pct"):  # ConvNeXt's rule, which ResNets share.
        keep_aspect = size < _CONVNEXT_SQUASHES_FROM
        if keep_aspect:
            resize = int(size / settings["crop_pct"])
    elif settings.get("do_center_crop"):
        size = settings["crop_size"]["height"]
    if size > resize or not _takes_square_rgb_in_unit_range(settings):
        raise UserError(
            f"The image processor in {folder} does more than resize, crop a square and normalise RGB values."
        )
    normalizes = settings.get("do_normalize")
    return View(
        size=size,
        resize=resize,
        keep_aspect=keep_aspect,
        interpolation=Image.Resampling(settings["resample"]).name.lower(),
        round_crop=False,
        mean=list(settings["image_mean"]) if normalizes else [0.0] * 3,
        std=list(settings["image_std"]) if normalizes else [1.0] * 3,
    )


def _processor_settings(folder: Path) -> dict[str, Any]:
    """The processor's JSON, with its class's defaults filled in."""
    if not any((folder / name).is_file() for name in _PROCESSOR_FILES):
        raise UserError(
            f"{folder} has no preprocessor_config.json, so its size and normalisation are unknown. "
            "If it is an image model, save its image processor there too."
        )
    with quiet_transformers() as transformers:
        return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False).to_dict()


def _takes_square_rgb_in_unit_range(settings: Mapping[str, Any]) -> bool:
    sides = settings["size"]
    if sides.get("height") != sides.get("width") or sides.get("longest_edge"):
        return False
    if settings.get("do_flip_channel_order") or settings.get("rescale_offset"):
        return False
    return bool(settings.get("do_rescale")) and math.isclose(
        255 * settings["rescale_factor"], 1, abs_tol=1e-6
    )
