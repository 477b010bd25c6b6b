"""Gives images and arrays in memory to a project's readers, as the files that they would be."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from core.errors import InvalidArgument

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_CHANNELS = (1, 3, 4)


def is_path(value: Any) -> bool:
    """Whether the value names a file or a folder."""
    return isinstance(value, str | os.PathLike)


def as_items(value: Any, *, images: bool) -> list[Any]:
    """A list of inputs, from a list, from one input, or from a batch of images [B, H, W, C]."""
    is_batch = images and isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 4
    return list(value) if is_batch or isinstance(value, list | tuple) else [value]


def write(item: Any, stem: Path, *, images: bool, bands: int = 0) -> Path:
    """Saves one input without loss, and returns its file. An image of measurements has so many `bands`."""
    import tifffile
    from PIL import Image, ImageOps

    if isinstance(item, torch.Tensor):
        item = item.detach().cpu()
        item = (item.float() if item.dtype == torch.bfloat16 else item).numpy()
    if isinstance(item, np.ndarray) and not images:
        np.save(stem.with_suffix(".npy"), item, allow_pickle=False)
        return stem.with_suffix(".npy")
    if isinstance(item, np.ndarray) and bands:
        values = np.ma.filled(item.astype(float), np.nan) if np.ma.is_masked(item) else item
        values = np.atleast_3d(_channels_last(values, (bands,))).transpose(2, 0, 1)
        tifffile.imwrite(stem.with_suffix(".tiff"), values, photometric="minisblack", metadata=None)
        return stem.with_suffix(".tiff")
    if isinstance(item, np.ndarray):
        item = Image.fromarray(_pixels(item))
    if not isinstance(item, Image.Image):
        raise InvalidArgument(
            f"predict takes paths, PIL images, arrays or tensors, not {type(item).__name__}."
        )
    if item.mode in _PNG_MODES:
        item.save(stem.with_suffix(".png"), exif=item.getexif(), compress_level=0)
        return stem.with_suffix(".png")

    upright = ImageOps.exif_transpose(item) or item
    upright.save(stem.with_suffix(".tiff"), icc_profile=item.info.get("icc_profile"))
    return stem.with_suffix(".tiff")


def _channels_last(array: np.ndarray, channels: tuple[int, ...]) -> np.ndarray:
    """[H, W], or [H, W, C] with C in `channels`, from an image with its channels first or last."""
    if array.ndim == 3 and array.shape[2] not in channels and array.shape[0] in channels:
        array = array.transpose(1, 2, 0)
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in channels)):
        raise InvalidArgument(
            f"An image is [H, W], [H, W, C] or [C, H, W], not {list(array.shape)}. C is in {list(channels)}."
        )
    return array


def _pixels(array: np.ndarray) -> np.ndarray:
    """uint8 [H, W] or [H, W, C], from values of 0 … 255 or floats of 0 … 1, with channels first or last."""
    array = _channels_last(array, _CHANNELS)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    white = 1 if array.dtype.kind in "fb" else 255
    if not (array.min() >= 0 and array.max() <= white):
        raise InvalidArgument(
            f"An image's values are integers of 0 … 255 or floats of 0 … 1, but these are {array.dtype} of "
            f"{array.min():g} … {array.max():g}. Give the pixels as they are: predict normalises them."
        )
    return np.rint(array * (255 / white)).astype(np.uint8)
