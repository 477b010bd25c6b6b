"""The source of examples: images from files or an array, with their labels."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from core.data import ArraySource, Batch, Content, Draw
from core.data.cache import take_rows
from core.data.folders import FileList
from core.data.packed import origin
from projects.classification.data.preprocessing import Preprocessing


@dataclasses.dataclass
class Images:
    """A `Source` of "image", uint8 [B, C, H, W], and "label", [B] or multi-hot [B, classes].

    Measurements are float32. Its features can be cached (`core.features.Cacheable`).
    """

    preprocessing: Preprocessing
    images: FileList | np.ndarray
    labels: np.ndarray
    group_names: np.ndarray | None

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        return {"image": self._read_images(indices, draw)} | self.read_labels(indices, draw)

    def _read_images(self, indices: np.ndarray, draw: Draw | None) -> Tensor:
        """Random crops for training, which has a `draw`, and otherwise centre crops."""
        pipeline = self.preprocessing
        if isinstance(self.images, FileList):
            files = [self.images[index] for index in indices]
            if draw:
                return pipeline.crop_each(files, draw.keys)
            return torch.stack([pipeline.centre(pipeline.read(file)) for file in files])
        rows = torch.from_numpy(np.asarray(take_rows(self.images, indices)))
        batch = rows.view(len(rows), -1, *rows.shape[-2:])  # Grey images are stored without the axis C.
        is_resized_later = pipeline.crops_in_step if draw else pipeline.view is None
        if is_resized_later:
            return batch
        if draw:
            return pipeline.crop_each(batch, draw.keys)
        return torch.stack([pipeline.centre(image) for image in batch])

    def read_labels(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        return {"label": torch.from_numpy(self.labels[indices].astype(np.int64))}

    def class_labels(self) -> np.ndarray:
        return self.labels

    def groups(self) -> np.ndarray | None:
        return self.group_names

    def inputs(self) -> FileList | np.ndarray:
        return self.images

    def name(self, index: int) -> str:
        return origin(self.images[index]) if isinstance(self.images, FileList) else f"example {index}"

    def identity(self) -> bytes:
        if isinstance(self.images, FileList):
            return self.images.packed.tobytes() + self.labels.tobytes()
        return ArraySource(images=self.images, labels=self.labels).identity()

    def contents(self) -> list[Content]:
        return [self.identity(), self.images]
