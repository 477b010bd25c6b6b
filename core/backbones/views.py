"""Resizes single images as a pretrained network's makers do, which is with Pillow."""

import numpy as np
import torch
from torch import Tensor

from core.backbones.description import View


def resized(image: Tensor, height: int, width: int, interpolation: str) -> Tensor:
    """uint8 [C, height, width] from [C, H, W], with one of Pillow's filters, such as "bicubic"."""
    from PIL import Image

    picture = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
    pixels = np.array(picture.resize((width, height), Image.Resampling[interpolation.upper()]))
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def evaluation_view(image: Tensor, view: View) -> Tensor:
    """uint8 [C, size, size] from [C, H, W]: resized, with its centre cut out."""
    height = width = view["resize"]
    if view["keep_aspect"]:
        shorter = min(image.shape[1:])
        height, width = (int(view["resize"] * side / shorter) for side in image.shape[1:])
    size = view["size"]
    halves = [(side - size) / 2 for side in (height, width)]
    top, left = (round(half) if view["round_crop"] else int(half) for half in halves)
    return resized(image, height, width, view["interpolation"])[:, top : top + size, left : left + size]
