"""The `Source` of clouds, with their labels and renderings."""

import dataclasses
import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from core import rng
from core.data import ArraySource, Batch, Content, Draw
from core.data.folders import FileList
from core.data.images import decode_image
from core.data.packed import origin
from projects.vipformer.spec import StoredClouds

NO_LABEL = -1
COMPARED_POINTS = 64
"""So many of a cloud's points are enough to recognise it in another split."""


class Renderings:
    """The image files of n shapes, one shape's after another's. `counts` [n] says how many each has."""

    def __init__(self, files: FileList, counts: np.ndarray) -> None:
        self.files = files
        self.counts = counts
        self._starts = counts.cumsum() - counts

    def where(self, kept: np.ndarray) -> "Renderings":
        """Only the files for which the mask `kept` is true."""
        owners = np.repeat(np.arange(len(self.counts)), self.counts)
        return Renderings(self.files.where(kept), np.bincount(owners[kept], minlength=len(self.counts)))

    def read(self, shapes: np.ndarray, keys: Tensor | None, size: tuple[int, int]) -> Tensor:
        """uint8 [B, 3, height, width]: a random rendering of each of `shapes` or, without keys, its first."""
        indices = self._starts[shapes]
        if keys is not None:
            indices = indices + rng.randint(keys, torch.from_numpy(self.counts[shapes])).numpy()
        images = []
        for index in indices:
            image = decode_image(self.files[index], ignore_alpha=True)
            images.append(interpolate(image[None], size, mode="bilinear", antialias=True))
        return torch.cat(images).contiguous()


@dataclasses.dataclass(frozen=True)
class Shapes:
    """A split, which reads "points" [B, N, C], "label" [B] and, given an `image_size`, "image".

    Attributes:
        points, labels: [n, N, C] and [n], for all n shapes that were read together.
        rows: Which of those belong to this split.
        renderings, files: Of all n shapes too. Shapes from HDF5 have no files of their own.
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
        """Only the rows for which `kept`, a mask [n] over all the shapes, is true."""
        return dataclasses.replace(self, rows=self.rows[kept[self.rows]])

    def names(self) -> list[str]:
        """The `name` of each example."""
        return [self.name(index) for index in range(len(self))]

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        rows = self.rows[indices]
        batch = ArraySource(points=self.points, label=self.labels).read(rows, None)
        if self.renderings and self.image_size:
            batch["image"] = self.renderings.read(rows, draw.keys if draw else None, self.image_size)
        return batch

    def name(self, index: int) -> str:
        row = self.rows[index]
        return origin(self.files[row]) if self.files else f"row {row}"

    def class_labels(self) -> np.ndarray:
        return self.labels[self.rows]

    def inputs(self) -> FileList | np.ndarray:
        if self.files:
            return self.files.take(self.rows)
        return self.points[self.rows, :COMPARED_POINTS]

    def identity(self) -> bytes:
        content = ArraySource(points=self.points, label=self.labels).identity() + self.rows.tobytes()
        if self.renderings and self.image_size:
            content += self.renderings.files.packed.tobytes()
        return hashlib.sha256(content).digest()

    def contents(self) -> list[Content]:
        contents: list[Content] = [self.labels, self.rows]
        if self.files:  # Rather than the parsed points, whose rounding may depend on the processor.
            contents += [self.files.packed, self.files]
        else:
            contents.append(self.points)
        if self.renderings and self.image_size:
            contents += [self.renderings.files.packed, self.renderings.files, self.renderings.counts]
        return contents


class Collection(NamedTuple):
    """A data set as its layout gives it.

    Attributes:
        classes: The names of the labels. Empty if the shapes have none.
        stored: How the clouds are stored, if they are in HDF5 files.
    """

    splits: dict[str, Shapes]
    classes: list[str]
    stored: StoredClouds | None = None
