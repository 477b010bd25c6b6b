"""The `Source` of clouds, with their labels and renderings."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from core.data import ArraySource, Batch, Content, Draw
from core.data.folders import FileList
from core.data.packed import origin
from projects.vipformer.data.renderings import Renderings
from projects.vipformer.data.spec import StoredClouds

NO_LABEL = -1


@dataclasses.dataclass(frozen=True)
class Shapes:
    """A split, which reads "points" [B, N, C], "label" [B] and, given an `image_size`, "image".

    Attributes:
        points, labels: [n, N, C] and [n], for all n shapes that were read together.
        origins: Of all n shapes too: their files or, from HDF5, hashes [n, 1] of their coordinates.
        classes: The labels' names, for manifest.csv.
        rows: Which of the n shapes belong to this split.
        renderings, group_names: Of all n shapes.
    """

    points: np.ndarray
    labels: np.ndarray
    origins: FileList | np.ndarray
    classes: Sequence[str]
    rows: np.ndarray
    renderings: Renderings | None = None
    group_names: np.ndarray | None = None
    image_size: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, kept: np.ndarray) -> "Shapes":
        """Only the examples that `kept`, a mask or indices, selects."""
        return dataclasses.replace(self, rows=self.rows[kept])

    def has_class(self, ignored_labels: Sequence[int]) -> np.ndarray:
        """A mask of the examples that have a label, and not one of the ignored ones."""
        return ~np.isin(self.class_labels(), (NO_LABEL, *ignored_labels))

    def has_images(self) -> np.ndarray:
        """A mask of the examples that have a rendering."""
        return self.renderings.counts[self.rows] > 0 if self.renderings else np.zeros(len(self), bool)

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
        return origin(self.origins[row]) if isinstance(self.origins, FileList) else f"row {row}"

    def class_labels(self) -> np.ndarray:
        return self.labels[self.rows]

    def inputs(self) -> FileList | np.ndarray:
        return self.origins.take(self.rows) if isinstance(self.origins, FileList) else self.origins[self.rows]

    def groups(self) -> np.ndarray | None:
        if self.group_names is None or not any(self.group_names):
            return None
        return self.group_names[self.rows]

    def identity(self) -> bytes:
        content = ArraySource(points=self.points, label=self.labels).identity() + self.rows.tobytes()
        if self.renderings and self.image_size:
            content += self.renderings.files.packed.tobytes()
        return hashlib.sha256(content).digest()

    def contents(self) -> list[Content]:
        contents: list[Content] = [self.labels, self.rows]
        if isinstance(self.origins, FileList):  # The parsed points' rounding may depend on the processor.
            contents += [self.origins.packed, self.origins]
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
        has_splits: Whether the layout names any.
        is_fixed: Whether it is a published or a generated set, whose splits are used as they are.
    """

    splits: dict[str, Shapes]
    classes: list[str]
    stored: StoredClouds | None = None
    has_splits: bool = True
    is_fixed: bool = False
