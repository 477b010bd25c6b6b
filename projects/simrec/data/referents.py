"""An annotated object, whatever layout it came from, and the finding of its image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.data.images import IMAGE_SUFFIXES, decode_image
from core.data.lookup import FileIndex
from core.errors import CorruptFile, UserError
from third_party import refer

_SLACK = 0.05
"""The share of an image's side by which a box may stick out."""
_LONGEST_SIDE = 2**14
BOX_UNITS = {"shares": 1, "percent": 100, "thousandths": 1000}
"""The units besides pixels, each with the length of an image's side in it."""


class Referent(NamedTuple):
    """An object and the sentences about it.

    Attributes:
        image: Its file, relative to the data root.
        box: (x, y, w, h) in pixels of `size`.
        size: The (height, width) that the box and any polygons refer to, which the file need not have.
            Until the data is loaded, zeros stand for the file's own.
        mask: None, a file (.npy or an image), or a COCO segmentation.
        origin: Where it is annotated, for errors.
    """

    image: str
    box: Sequence[float]
    size: tuple[int, int]
    sentences: Sequence[str]
    mask: Any
    origin: str

    def checked(self) -> "Referent":
        """Itself, if it has a sentence and a box within its image."""
        if not self.sentences:
            raise UserError(f"{self.origin} has no expression.")
        if not 0 < min(self.size) <= max(self.size) <= _LONGEST_SIDE:
            raise UserError(f"{self.origin} gives its image the size {self.size[1]}×{self.size[0]}.")
        (height, width), (x, y, w, h) = self.size, self.box if len(self.box) == 4 else (0, 0, 0, 0)
        within = (
            -_SLACK * side <= start < start + length <= (1 + _SLACK) * side
            for start, length, side in ((x, w, width), (y, h, height))
        )
        if not all(within):
            raise UserError(
                f"{self.origin}: the box (x, y, w, h) = {tuple(self.box)} is empty or lies outside its "
                f"{width}×{height} image. If that was resized since, give orig_width and orig_height. "
                "For a table, see also data.box_format, data.box_unit and data.upright."
            )
        if max(self.box) <= 1 < min(self.size):
            raise UserError(
                f"{self.origin}: the box {tuple(self.box)} should be in pixels, not shares; "
                "or set data.box_unit=shares."
            )
        return self

    def in_pixels(self, unit: str) -> "Referent":
        """With its box in pixels, if that was given in one of `BOX_UNITS`."""
        if unit not in BOX_UNITS:
            return self
        sides = (self.size[1], self.size[0]) * 2
        box = [value * side / BOX_UNITS[unit] for value, side in zip(self.box, sides, strict=False)]
        return self._replace(box=box)

    def box_in(self, height: int, width: int) -> list[float]:
        """The box on the same picture at another size."""
        return [
            value * scale
            for value, scale in zip(self.box, (width / self.size[1], height / self.size[0]) * 2, strict=True)
        ]

    def corners_in(self, height: int, width: int) -> list[float]:
        """`box_in` as (x1, y1, x2, y2)."""
        x, y, w, h = self.box_in(height, width)
        return [x, y, x + w, y + h]

    def read_mask(self, height: int, width: int) -> Tensor:
        """Booleans of the given size."""
        try:
            mask = (
                read_mask_file(self.mask)
                if isinstance(self.mask, Path)
                else refer.decode_mask(self.mask, self.size)
            )
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise UserError(f"{self.origin}: cannot read its mask: {error}.") from error
        if mask.shape[::-1] == self.size != mask.shape:
            raise UserError(
                f"{self.origin}: its mask has {mask.shape[0]} rows of {mask.shape[1]}, and its image "
                f"{self.size[0]} rows of {self.size[1]}. Save masks as [height, width], the same way up."
            )
        pixels = torch.from_numpy(mask)[None, None].byte()
        return torch.nn.functional.interpolate(pixels, (height, width), mode="nearest-exact")[0, 0] > 0


Splits = dict[str, list[Referent]]


def read_mask_file(path: Path) -> np.ndarray:
    """Booleans [H, W]: where an .npy array is positive, or an image is over half as bright as it gets."""
    if path.suffix.lower() != ".npy":
        grey = decode_image(path, ignore_alpha=True).amax(0).numpy()
        return grey > grey.max() // 2
    try:
        mask = np.load(path, mmap_mode="r").squeeze() > 0
        if mask.ndim != 2 or not mask.size:
            raise ValueError(f"its shape is {mask.shape}")
    except Exception as error:  # A damaged header can raise nearly anything.
        raise CorruptFile(f"Cannot read {path} as a mask [H, W]: {error}.") from error
    return np.asarray(mask)


class ImageIndex(FileIndex):
    """The images under a root, found by the end of their paths."""

    def __init__(self, root: Path) -> None:
        super().__init__(root, IMAGE_SUFFIXES, "image")
