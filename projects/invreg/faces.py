"""Sources of aligned faces, from files, RecordIO or packed bytes. None has a Python object per image."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from core.data import Batch, Content, Draw, Source, Subset
from core.data.folders import FileList
from core.data.images import decode_image
from core.data.packed import origin
from third_party import recordio


class Store(Protocol):
    """Encoded images by number."""

    def __len__(self) -> int: ...

    def fetch(self, index: int) -> Path | bytes: ...

    def name(self, index: int) -> str:
        """What to call the image in results and errors."""

    def identity(self) -> bytes: ...

    def encoded(self) -> Content:
        """Where the images' bytes are."""


@dataclasses.dataclass(frozen=True)
class Files:
    """Image files."""

    files: FileList

    def __len__(self) -> int:
        return len(self.files)

    def fetch(self, index: int) -> Path:
        return self.files[index]

    def name(self, index: int) -> str:
        return origin(self.files[index])

    def identity(self) -> bytes:
        return self.files.packed.tobytes()

    def encoded(self) -> Content:
        return self.files


@dataclasses.dataclass(frozen=True)
class Records:
    """The records at some byte offsets of a RecordIO file."""

    path: Path
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets)

    def fetch(self, index: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            return recordio.read_record(file, int(self.offsets[index])).data

    def name(self, index: int) -> str:
        return f"{self.path}, record at byte {self.offsets[index]}"

    def identity(self) -> bytes:
        return self.offsets.tobytes()

    def encoded(self) -> Content:
        return self.path


@dataclasses.dataclass(frozen=True)
class Packed:
    """Images end to end in `content`, with their ends and their numbers in the file that they came from."""

    origin: Path
    content: np.ndarray
    ends: np.ndarray
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.ends)

    def fetch(self, index: int) -> bytes:
        return self.content[self.ends[index - 1] if index else 0 : self.ends[index]].tobytes()

    def name(self, index: int) -> str:
        return f"{self.origin}, image {self.numbers[index]}"

    def identity(self) -> bytes:
        return self.ends.tobytes()

    def encoded(self) -> Content:
        return self.origin


def decode_face(store: Store, index: int) -> Tensor:
    """uint8 [3, H, W]."""
    encoded = store.fetch(index)
    return decode_image(encoded, name="" if isinstance(encoded, Path) else store.name(index))


def fitted(image: Tensor, size: int) -> Tensor:
    """uint8 [3, size, size]. Other shapes have the shorter side resized (bicubic) and the centre cut out."""
    if image.shape[1:] == (size, size):
        return image
    ratio = size / min(image.shape[1:])
    height, width = (max(size, int(side * ratio)) for side in image.shape[1:])
    resized = torch.nn.functional.interpolate(
        image[None].float(), (height, width), mode="bicubic", antialias=ratio < 1
    )
    top, left = (height - size) // 2, (width - size) // 2
    return resized[0, :, top : top + size, left : left + size].round().clamp(0, 255).to(torch.uint8)


@dataclasses.dataclass(frozen=True)
class Faces:
    """A source of "image", uint8 [B, 3, S, S], and "label" [B]."""

    store: Store
    labels: np.ndarray
    size: int

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        images = torch.stack([fitted(decode_face(self.store, index), self.size) for index in indices])
        return {"image": images, "label": torch.from_numpy(self.labels[indices].astype(np.int64))}

    def name(self, index: int) -> str:
        return self.store.name(index)

    def class_labels(self) -> np.ndarray:
        return self.labels

    def inputs(self) -> FileList | None:
        return self.store.files if isinstance(self.store, Files) else None

    def identity(self) -> bytes:
        return hashlib.sha256(self.store.identity() + self.labels.tobytes()).digest()

    def contents(self) -> list[Content]:
        return [self.identity(), self.store.encoded()]


def labels_of(source: Source) -> np.ndarray:
    """Every label of `Faces`, or of a subset of them, without reading an image."""
    if isinstance(source, Subset):
        return labels_of(source.source)[source.indices]
    assert isinstance(source, Faces)
    return source.labels


class PairList(NamedTuple):
    """Pairs [n, 2] of a store's images, and "same" [n]: 1 for one person, 0 for two, −1 if unknown."""

    store: Store
    pairs: np.ndarray
    same: np.ndarray


class PairedFaces:
    """A source of the "image"s that some named groups of pairs use, each once.

    Attributes:
        groups: Each group's pairs [n, 2], as indices into this source, and their "same" [n].
    """

    def __init__(self, lists: Mapping[str, PairList], size: int) -> None:
        self._size, self._stores = size, [pairs.store for pairs in lists.values()]
        self.groups: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._places = np.empty((0, 2), np.int64)
        for number, (name, (_, pairs, same)) in enumerate(lists.items()):
            used, renumbered = np.unique(pairs, return_inverse=True)
            self.groups[name] = (renumbered.reshape(-1, 2) + len(self._places), same)
            self._places = np.concatenate([self._places, np.stack([np.full_like(used, number), used], 1)])

    def __len__(self) -> int:
        return len(self._places)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        faces = (decode_face(self._stores[store], index) for store, index in self._places[indices])
        return {"image": torch.stack([fitted(face, self._size) for face in faces])}

    def name(self, index: int) -> str:
        store, place = self._places[index]
        return self._stores[store].name(place)

    def inputs(self) -> FileList | None:
        if not all(isinstance(store, Files) for store in self._stores):
            return None
        return FileList(Path(), (str(self._stores[store].fetch(place)) for store, place in self._places))

    def identity(self) -> bytes:
        arrays = (array.tobytes() for group in self.groups.values() for array in group)
        return hashlib.sha256(b"".join([*arrays, *(store.identity() for store in self._stores)])).digest()

    def contents(self) -> list[Content]:
        return [
            self.identity(),
            repr(list(self.groups)).encode(),
            *(store.encoded() for store in self._stores),
        ]
