"""Turns a decoded image into the square crop that the backbone takes.

Faces are expected to be aligned already. The exception is RFW, which is released as loose photographs with
five landmarks each: those are aligned here, as InsightFace aligns its own sets.
"""

import contextlib
import logging
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from core.data.images import decode_image, image_size
from core.errors import CorruptFile
from third_party import insightface
from third_party.lfw import rfw

_log = logging.getLogger(__name__)
_LARGEST_CROP = 224
"""Aligned crops have at most this side, as CALFW's do. LFW's photographs have 250, and RFW's 400."""


def read_face(file: Path, size: int) -> Tensor:
    """An image file's face, as uint8 [3, size, size]."""
    image = decode_image(file)
    if min(image.shape[1:]) > _LARGEST_CROP:
        landmarks = rfw.landmarks_of(file)
        if landmarks is not None:
            image = aligned(image, landmarks)
    return fitted(image, size)


def warn_of_photograph(file: Path | bytes, size: int) -> None:
    """Says so if a file is too large to be an aligned crop, and whether landmarks will align it."""
    if not isinstance(file, Path):
        return
    with contextlib.suppress(CorruptFile):  # Whoever reads the file reports that.
        height, width = image_size(file)
        if min(height, width) <= _LARGEST_CROP:
            return
        landmark_file = rfw.landmark_file(file)
        if landmark_file is not None:
            _log.info("Aligning faces by the landmarks in %s.", landmark_file)
        elif min(height, width) > size:
            _log.warning(
                "%s is %d×%d, so it may be a photograph rather than an aligned face. "
                "It is only resized to data.image_size: detect and align the faces first.",
                file,
                width,
                height,
            )


def fitted(image: Tensor, size: int) -> Tensor:
    """A uint8 image [3, H, W] as [3, size, size]: its shorter side resized (bicubic), its centre cut out."""
    if image.shape[1:] == (size, size):
        return image
    ratio = size / min(image.shape[1:])
    height = max(size, int(image.shape[1] * ratio))
    width = max(size, int(image.shape[2] * ratio))
    resized = interpolate(image[None].float(), (height, width), mode="bicubic", antialias=ratio < 1)[0]
    top = (height - size) // 2
    left = (width - size) // 2
    return _to_uint8(resized[:, top : top + size, left : left + size])


def aligned(image: Tensor, landmarks: np.ndarray) -> Tensor:
    """The face in a uint8 image [3, H, W], moved onto InsightFace's template: uint8 [3, 112, 112].

    It applies the rotation, scale and shift that fit the landmarks to the template by least squares. Pixels
    are sampled bilinearly, and are black outside the image.

    Args:
        landmarks: [5, 2], the x and y of both eyes, the nose and the corners of the mouth, in pixels.
    """
    # With points as x + iy, a rotation with a scale is one complex factor.
    points = landmarks @ [1, 1j]
    template = np.array(insightface.TEMPLATE) @ [1, 1j]
    centred = points - points.mean()
    factor = np.vdot(centred, template - template.mean()) / np.vdot(centred, centred)

    axis = np.arange(insightface.TEMPLATE_SIZE)
    crop_pixels = axis + 1j * axis[:, None]
    sources = (crop_pixels - template.mean()) / factor + points.mean()

    # grid_sample takes −1 … 1 from the first pixel to the last.
    _, height, width = image.shape
    grid = 2 * np.stack([sources.real / (width - 1), sources.imag / (height - 1)], -1) - 1
    return _to_uint8(
        grid_sample(image[None].float(), torch.from_numpy(grid)[None].float(), align_corners=True)[0]
    )


def _to_uint8(pixels: Tensor) -> Tensor:
    return pixels.round().clamp(0, 255).to(torch.uint8)
