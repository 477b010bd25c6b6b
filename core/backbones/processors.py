"""A network's own preprocessing, as a `View` that is found by trying it and the image processor on pictures.

Little is read from the processor's settings, so one that is unknown here cannot be overlooked.
"""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core import rng
from core.backbones.description import View
from core.backbones.hub import Snapshot, library
from core.backbones.libraries import quiet_transformers
from core.errors import UserError

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# Wide, tall, tiny, long and large pictures, whose resized sides and margins round in different ways.
_SHAPES = ((61, 83), (301, 240), (250, 333), (20, 20), (97, 431), (719, 601))
# In 255ths. Where a processor resizes with torchvision, it rounds differently from Pillow.
_ROUNDING = 1.5
_Processor = Callable[[Any], Tensor]
"""Pillow's RGB picture → the network's input [3, H, W]."""


def resized(image: Tensor, height: int, width: int, interpolation: str) -> Tensor:
    """[C, height, width] from uint8 or float32 [C, H, W], by one of Pillow's filters, such as "bicubic"."""
    from PIL import Image

    if image.is_floating_point() and len(image) > 1:  # Pillow has floats only in one channel.
        return torch.cat([resized(band, height, width, interpolation) for band in image.split(1)])
    picture = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
    pixels = np.array(picture.resize((width, height), Image.Resampling[interpolation.upper()]))
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def evaluation_view(image: Tensor, view: View) -> Tensor:
    """Resizes a uint8 image [C, H, W] as `view` says, and takes the centre crop [C, size, size]."""
    height = width = view["resize"]
    if view["keep_aspect"]:
        shorter = min(image.shape[1:])
        height = int(view["resize"] * image.shape[1] / shorter)
        width = int(view["resize"] * image.shape[2] / shorter)
    size = view["size"]
    to_pixel = round if view["round_crop"] else int
    top = to_pixel((height - size) / 2)
    left = to_pixel((width - size) / 2)
    return resized(image, height, width, view["interpolation"])[:, top : top + size, left : left + size]


def view_of(snapshot: Snapshot) -> View:
    """The makers' preprocessing. It is refused unless it resizes, crops a central square and normalises."""
    from PIL import Image

    is_timm = "pretrained_cfg" in snapshot.settings
    process, interpolation = _timm(snapshot.settings) if is_timm else _transformers(snapshot.folder)
    black, white = (process(Image.new("RGB", (64, 64), colour)).double() for colour in ("black", "white"))
    size = black.shape[-1]
    std = 1 / (white - black).mean((1, 2))
    mean = -black.mean((1, 2)) * std
    pictures = [rng.randint(rng.key(0), 256, (3, *shape)).to(torch.uint8) for shape in _SHAPES]
    inputs = [process(Image.fromarray(picture.permute(1, 2, 0).numpy())) for picture in pictures]
    if all(x.shape == (3, size, size) for x in inputs):
        levels = [255 * (x * std[:, None, None] + mean[:, None, None]) for x in inputs]
        for resize, keep_aspect in itertools.product(range(size, 2 * size), (True, False)):
            view = View(
                size=size,
                resize=resize,
                keep_aspect=keep_aspect,
                interpolation=interpolation,
                round_crop=is_timm,
                mean=_rounded(mean),
                std=_rounded(std),
            )
            differences = (evaluation_view(x, view) - y for x, y in zip(pictures, levels, strict=True))
            if all(difference.abs().max() <= _ROUNDING for difference in differences):
                return view
    raise UserError(
        f"The preprocessing of {snapshot.location} does more than resize, crop a central square and "
        "normalise RGB values, so the network would get other pixels than it was trained on. "
        "Choose another in model.name or model.backbone."
    )


def _rounded(values: Tensor) -> list[float]:
    """Without the noise of float32, so that 0.229 stays 0.229."""
    return [float(f"{value:.6g}") for value in values.tolist()]


def _timm(settings: Mapping[str, Any]) -> tuple[_Processor, str]:
    """timm's evaluation transform, and the name of its filter."""
    data = library("timm").data
    options = data.resolve_data_config(pretrained_cfg=settings["pretrained_cfg"])
    return data.create_transform(**options), options["interpolation"]


def _transformers(folder: Path) -> tuple[_Processor, str]:
    """The image processor that is saved in a model's folder, and the name of its filter."""
    from PIL import Image

    if not any((folder / name).is_file() for name in _PROCESSOR_FILES):
        raise UserError(
            f"{folder} has no preprocessor_config.json, so its size and normalisation are unknown. "
            "If it is an image model, save its image processor there too."
        )
    with quiet_transformers() as transformers:
        # Pillow's version, under the option's name that every release from 5.0 takes.
        processor = transformers.AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=False, use_fast=False
        )

    def process(picture: Image.Image) -> Tensor:
        return processor(picture, return_tensors="pt")["pixel_values"][0]

    return process, Image.Resampling(processor.resample).name.lower()
