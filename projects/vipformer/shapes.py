"""The source of clouds, with their labels and renderings."""

import dataclasses
import hashlib

import numpy as np
import torch
from torch import Tensor

from core import rng
from core.data import ArraySource, Batch, Content, Draw
from core.data.folders import FileList
from core.data.images import decode_image
from core.data.packed import origin

_TELLING_POINTS = 64


class Renderings:
    """Image files, of which each shape in turn has `counts` [n]."""

    def __init__(self, files: FileList, counts: np.ndarray) -> None:
        self.files, self.counts, self._starts = files, counts, counts.cumsum() - counts

    def where(self, kept: np.ndarray) -> "Renderings":
        """The files for which `kept` is true."""
        owners = np.repeat(np.arange(len(self.counts)), self.counts)
        return Renderings(self.files.where(kept), np.bincount(owners[kept], minlength=len(self.counts)))

    def read(self, shapes: np.ndarray, keys: Tensor | None, size: tuple[int, int]) -> Tensor:
        """uint8 [B, 3, *size]: a random rendering of each shape or, without keys, its first."""
        choices = 0 if keys is None else rng.randint(keys, torch.from_numpy(self.counts[shapes])).numpy()
        decoded = (
            decode_image(self.files[index], ignore_alpha=True) for index in self._starts[shapes] + choices
        )
        resize = torch.nn.functional.interpolate
        return torch.cat(
            [resize(image[None], size, mode="bilinear", antialias=True) for image in decoded]
        ).contiguous()


@dataclasses.dataclass(frozen=True)
class Shapes:
    """Some `rows` of a collection: "points" [B, N, 3], "label" [B] and, given an image size, "image".

    Attributes:
        labels: Of the whole collection, as `points` and `renderings` are; −1 where there is none.
    """

    points: np.ndarray
    labels: np.ndarray
    rows: np.ndarray
    renderings: Renderings | None = None
    image_size: tuple[int, int] | None = None
    files: FileList | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, kept: np.ndarray) -> "Shapes":
        """Those rows for which `kept`, a mask over the whole collection, is true."""
        return dataclasses.replace(self, rows=self.rows[kept[self.rows]])

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        rows = self.rows[indices]
        batch = ArraySource(points=self.points, label=self.labels).read(rows, None)
        if self.renderings and self.image_size:
            batch["image"] = self.renderings.read(rows, draw.keys if draw else None, self.image_size)
        return batch

    def name(self, index: int) -> str:
        return origin(self.files[self.rows[index]]) if self.files else f"row {self.rows[index]}"

    def class_labels(self) -> np.ndarray:
        return self.labels[self.rows]

    def inputs(self) -> FileList | np.ndarray:
        return self.files.take(self.rows) if self.files else self.points[self.rows, :_TELLING_POINTS]

    def identity(self) -> bytes:
        images = self.renderings.files.packed.tobytes() if self.renderings and self.image_size else b""
        arrays = ArraySource(points=self.points, label=self.labels).identity()
        return hashlib.sha256(arrays + self.rows.tobytes() + images).digest()

    def contents(self) -> list[Content]:
        # The files rather than the parsed points, whose rounding may depend on the processor.
        clouds: list[Content] = [self.files.packed, self.files] if self.files else [self.points]
        if self.renderings and self.image_size:
            clouds += [self.renderings.files.packed, self.renderings.files, self.renderings.counts]
        return [self.labels, self.rows, *clouds]
