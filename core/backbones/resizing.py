"""Resizes single images as a pretrained network's makers do, which is with Pillow."""

import numpy as np
import torch
from torch import Tensor

from core.backbones.description import View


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
