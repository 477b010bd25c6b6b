"""Turns an image file into the square crops that the backbone takes.

A photograph's faces are aligned as InsightFace aligns its own sets, by five landmarks. Those come from RFW's
lists, or from `data.detector`.
"""

import functools
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from core.data import Content
from core.data.cache import cached_arrays
from core.data.images import decode_image
from core.data.packed import origin, read_bytes
from core.errors import UserError
from third_party import insightface, yunet
from third_party.lfw import rfw

_log = logging.getLogger(__name__)
_LARGEST_CROP = 224
"""Aligned crops have at most this side, as CALFW's do. LFW's photographs have 250, and RFW's 400."""


class Cropper:
    """Reads faces, in the same way for training, evaluation and prediction.

    Its methods take an image's file or its bytes, and what to call it in errors.

    Attributes:
        size: The side of a crop, in pixels.
        takes_any: Whether every image counts as a crop. Otherwise a photograph needs landmarks.
        is_legacy: Whether a photograph is only warned of, as it was for the runs of earlier releases.
        detector: YuNet's weights.
        version: A hash of those, or "" without any.
    """

    def __init__(self, options: ConfigDict, is_legacy: bool = False) -> None:
        """`options` are the config's `data`."""
        self.size = options.image_size
        self.cache_dir = options.cache_dir
        self.takes_any = options.detector == "none"
        self.is_legacy = is_legacy
        self.detector = None if options.detector in ("", "none") else yunet.locate(options.detector)
        self.version = hashlib.sha256(self.detector.read_bytes()).hexdigest()[:16] if self.detector else ""

    def crop(self, file: Path | bytes, name: str = "") -> Tensor:
        """The most prominent face, as uint8 [3, size, size]."""
        crops, _ = self.faces(file, name)
        if not crops:
            raise UserError(f"data.detector finds no face in {_called(file, name)}.")
        return crops[0]

    def faces(self, file: Path | bytes, name: str = "") -> tuple[list[Tensor], np.ndarray]:
        """All n faces, the most prominent first: uint8 [3, size, size], and their boxes [n, 4] in pixels."""
        landmark_file = rfw.landmark_file(file) if isinstance(file, Path) else None
        if self.detector and not landmark_file:
            digest = hashlib.sha256(file if isinstance(file, bytes) else read_bytes(file)).hexdigest()
            entry = f"faces-{self.version}-{self.size}/{digest[:3]}/{digest[3:32]}"
            found = cached_arrays(self.cache_dir, entry, [], functools.partial(self._detected, file, name))
            return list(torch.from_numpy(np.array(found["crops"]))), np.array(found["boxes"])
        image = decode_image(file, name=name, squeeze=self.is_legacy)
        _, height, width = image.shape
        # Crops are square, but for small ones such as SphereFace's 96×112.
        largest_crop = max(self.size, _LARGEST_CROP if height == width else insightface.TEMPLATE_SIZE)
        if isinstance(file, Path) and landmark_file and min(height, width) > _LARGEST_CROP:
            image = aligned(image, rfw.landmarks_of(file, landmark_file))
        elif max(height, width) > largest_crop and not self.takes_any:
            self._refuse(f"{_called(file, name)} is {width}×{height}")
        return [fitted(image, self.size)], np.array([[0, 0, width, height]])

    def contents(self) -> list[Content]:
        """What it adds to a run's fingerprint."""
        return [self.version.encode()] if self.detector else []

    def _refuse(self, finding: str) -> None:
        message = (
            f"{finding}, so it seems to be a photograph and not an aligned face.\n"
            "To find and align its faces, set data.detector to YuNet's weights, as a path or hf:<repo>. "
            f"{yunet.WHERE_PUBLISHED}\nIf the images are aligned, set data.detector=none."
        )
        if not self.is_legacy:
            raise UserError(message)
        _log.warning("This run only resizes images, as it always has. %s", message)
        self.takes_any = True  # One warning is enough.

    def _detected(self, file: Path | bytes, name: str) -> Iterator[dict[str, np.ndarray]]:
        """The "crops" and "boxes" for the cache. An image of exactly a crop's size is one already."""
        assert self.detector
        image = decode_image(file, name=name)
        _, height, width = image.shape
        if height == width and width in (self.size, insightface.TEMPLATE_SIZE):
            crops, boxes = [image], np.array([[[0, 0], [width, height]]])
        else:
            faces = yunet.detect(self.detector, image.permute(1, 2, 0).numpy())
            faces = faces[np.argsort(-prominence(faces[:, :2], width, height), kind="stable")]
            crops = [aligned(*_reduced(image, face[2:])) for face in faces]
            boxes = faces[:, :2].clip(0, (width, height))
        pixels = np.array([fitted(crop, self.size).numpy() for crop in crops], np.uint8)
        yield {"crops": pixels.reshape(-1, 3, self.size, self.size), "boxes": boxes.reshape(-1, 4)}


def _called(file: Path | bytes, name: str) -> str:
    return origin(file) if isinstance(file, Path) else name


def prominence(boxes: np.ndarray, width: int, height: int) -> np.ndarray:
    """The size of each box [n, 2, 2], times a factor that falls from 1 in the middle to 0 in a corner."""
    middle = np.array([width, height]) / 2
    distances = np.linalg.norm(boxes.mean(1) - middle, axis=1) / np.linalg.norm(middle)
    return np.linalg.norm(boxes[:, 1] - boxes[:, 0], axis=1) * (1 - distances)


def _reduced(image: Tensor, landmarks: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """Averages blocks of pixels until the face is near the template's size, since `aligned` only samples."""
    from PIL import Image

    factor = max(1, round(landmarks.std(0).sum() / np.std(insightface.TEMPLATE, 0).sum()))
    pixels = np.array(Image.fromarray(image.permute(1, 2, 0).numpy()).reduce(factor))
    return torch.from_numpy(pixels).permute(2, 0, 1), (landmarks + 0.5) / factor - 0.5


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
    sampled = grid_sample(image[None].float(), torch.from_numpy(grid)[None].float(), align_corners=True)
    return _to_uint8(sampled[0])


def _to_uint8(pixels: Tensor) -> Tensor:
    return pixels.round().clamp(0, 255).to(torch.uint8)
