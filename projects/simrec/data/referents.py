"""An annotated object, whatever layout it came from, and the finding of its image."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.data.folders import walk
from core.data.images import IMAGE_SUFFIXES, decode_image, image_size
from core.errors import UserError
from third_party import refer

_SLACK = 0.05
"""The share of an image's side by which a box may stick out."""


class Referent(NamedTuple):
    """An object and the sentences about it.

    Attributes:
        image: Its file, relative to the data root.
        box: (x, y, w, h) in pixels of `size`.
        size: The (height, width) that the box and any polygons refer to, which the file need not have.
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
        (height, width), (x, y, w, h) = self.size, self.box if len(self.box) == 4 else (0, 0, 0, 0)
        within = (
            -_SLACK * side <= start < start + length <= (1 + _SLACK) * side
            for start, length, side in ((x, w, width), (y, h, height))
        )
        if not all(within):
            raise UserError(
                f"{self.origin}: the box (x, y, w, h) = {tuple(self.box)} is empty or lies outside its "
                f"{width}×{height} image. If that was resized since, give orig_width and orig_height."
            )
        if max(x + w, y + h) <= 1 < min(self.size):
            raise UserError(f"{self.origin}: the box {tuple(self.box)} should be in pixels, not shares.")
        return self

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
            if not isinstance(self.mask, Path):
                mask = torch.from_numpy(refer.decode_mask(self.mask, self.size))
            elif self.mask.suffix == ".npy":
                mask = torch.from_numpy(np.load(self.mask, mmap_mode="r").squeeze() > 0)
            else:
                grey = decode_image(self.mask, ignore_alpha=True).amax(0)
                mask = grey > grey.max() // 2
            return (
                torch.nn.functional.interpolate(
                    mask[None, None].byte(), (height, width), mode="nearest-exact"
                )[0, 0]
                > 0
            )
        except (OSError, ValueError, KeyError, TypeError, EOFError) as error:
            raise UserError(f"{self.origin}: cannot read its mask: {error}.") from error


class ImageIndex:
    """The images under a root, found by the end of their paths."""

    def __init__(self, root: Path, upright: bool) -> None:
        self.root, self.upright = root, upright
        self._by_name = collections.defaultdict(list)
        self._sizes: dict[str, tuple[int, int]] = {}
        for path in walk(root, IMAGE_SUFFIXES):
            self._by_name[path.rpartition("/")[2]].append(path)

    def find(self, origin: str, *endings: str) -> str:
        """The file of the first ending that any has."""
        for ending in endings:
            if (self.root / ending).is_file():
                return ending
            found = [
                path
                for path in self._by_name.get(ending.rpartition("/")[2], ())
                if f"/{path}".endswith(f"/{ending}")
            ]
            if len({(self.root / path).resolve() for path in found}) > 1:
                raise UserError(f"{origin}: {ending} could be {found[0]} or {found[1]}.")
            if found:
                return found[0]
        raise UserError(f"{origin}: there is no image {endings[0]} under {self.root}.")

    def size(self, image: str) -> tuple[int, int]:
        """(height, width)."""
        if image not in self._sizes:
            self._sizes[image] = image_size(self.root / image, upright=self.upright)
        return self._sizes[image]
