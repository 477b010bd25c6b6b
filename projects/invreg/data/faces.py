"""Sources of faces, from files, RecordIO or packed bytes. None has a Python object for each image."""

import contextlib
import dataclasses
import hashlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from core.data import Batch, Content, Draw, Screen, identity
from core.data.cache import cached_arrays
from core.data.folders import FileList, composed
from core.data.images import decode_image
from core.data.packed import origin
from core.errors import CorruptFile
from projects.invreg.data.crops import Cropper
from third_party import recordio
from third_party.lfw import rfw

_log = logging.getLogger(__name__)
FACELESS = "photographs without a face"
UNKNOWN = -1
"""In `PairList.same`, for a pair that its file does not label."""


def person(name: str) -> str:
    """The form in which people's names are compared: "east/Ann Lee" and "ann_lee" are one."""
    return re.sub(r"[\s-]", "_", composed(name).rpartition("/")[2].casefold())


@dataclasses.dataclass(frozen=True)
class Files:
    """A `Store` of image files."""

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

    def hashes(self, cache_dir: str) -> np.ndarray:
        return identity.of_files(self.files, cache_dir)


@dataclasses.dataclass(frozen=True)
class Records:
    """A `Store` of the records at some byte offsets of a RecordIO file, with their images' hashes."""

    path: Path
    offsets: np.ndarray
    image_hashes: np.ndarray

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

    def hashes(self, cache_dir: str) -> np.ndarray:
        return self.image_hashes


@dataclasses.dataclass(frozen=True)
class Unpacked(Records):
    """The images of a .bin file, which lie end to end in the array `content` and end at the `offsets`.

    `numbers` [N] has each one's position in the file.
    """

    content: np.ndarray
    numbers: np.ndarray

    def fetch(self, index: int) -> bytes:
        start = self.offsets[index - 1] if index else 0
        return self.content[start : self.offsets[index]].tobytes()

    def name(self, index: int) -> str:
        return f"{self.path}, image {self.numbers[index]}"


Store: TypeAlias = Files | Records
"""Encoded images by number. `fetch` gives one's file or bytes, and `name` what to call it in messages.

For a run's fingerprint, `identity` changes with the list of images but not with their folder, and `encoded`
is where their bytes are. `hashes` [N] are those of `core.data.identity`, which show copies in any store.
"""


def decode_face(store: Store, index: int) -> Tensor:
    """An image at the size in which it is stored, as uint8 [3, H, W]."""
    return decode_image(store.fetch(index), name=store.name(index))


def with_face(store: Store, cropper: Cropper, screen: Screen) -> np.ndarray:
    """A mask [N] of the images that show a face. The screen is told of those with none or several."""
    if not cropper.detector or not len(store):
        return np.ones(len(store), bool)

    def count_faces() -> Iterator[dict[str, np.ndarray]]:
        _log.info("Looking for the faces in %s images, once.", f"{len(store):,}")
        counts = np.ones(len(store), np.int32)
        for index in range(len(store)):
            with contextlib.suppress(CorruptFile):  # Whoever reads the file reports that.
                counts[index] = len(cropper.faces(store.fetch(index))[0])
        yield {"counts": counts}

    digest = hashlib.sha256(store.hashes(cropper.cache_dir).tobytes()).hexdigest()[:32]
    entry = f"face-counts-{cropper.version}-{cropper.size}-{digest}"
    counts = np.array(cached_arrays(cropper.cache_dir, entry, [], count_faces)["counts"])
    screen.pass_over(FACELESS, map(store.name, np.flatnonzero(counts == 0).tolist()))
    several = map(store.name, np.flatnonzero(counts > 1).tolist())
    screen.pass_over("photographs' further faces, beside the most prominent one", several)
    return counts > 0


@dataclasses.dataclass(frozen=True)
class Faces:
    """A source of labelled faces. A batch has "image", uint8 [B, 3, size, size], and "label" [B].

    Attributes:
        labels: [N], each image's position in `names`, which are the identities'.
    """

    store: Store
    labels: np.ndarray
    cropper: Cropper
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        images = torch.stack([self.cropper.crop(self.store.fetch(x), self.name(x)) for x in indices])
        return {"image": images, "label": torch.from_numpy(self.labels[indices].astype(np.int64))}

    def name(self, index: int) -> str:
        return self.store.name(index)

    def class_labels(self) -> np.ndarray:
        return self.labels

    def groups(self) -> np.ndarray:
        return np.array([person(name) for name in self.names], object)[self.labels]

    def identity(self) -> bytes:
        return hashlib.sha256(self.store.identity() + self.labels.tobytes()).digest()

    def contents(self) -> list[Content]:
        return [self.identity(), self.store.encoded(), *self.cropper.contents()]


class PairList(NamedTuple):
    """Verification pairs.

    Attributes:
        store: Their images.
        pairs: [n, 2], as numbers in the store.
        same: [n], 1 for a genuine pair, 0 for an impostor pair, or `UNKNOWN`.
        shown: [N], the name of the person in each of the store's images, or None if that is not known.
        file: The file that lists them, unless we made them.
    """

    store: Store
    pairs: np.ndarray
    same: np.ndarray
    shown: np.ndarray | None = None
    file: Path | None = None

    def where(self, kept: np.ndarray) -> "PairList":
        """The pairs that a mask [n], or their indices, select."""
        return self._replace(pairs=self.pairs[kept], same=self.same[kept])

    def limited(self, limit: int) -> "PairList":
        """The first `limit` pairs, half of them genuine and half impostors. 0 keeps all."""
        of_each_kind = [np.flatnonzero(self.same == kind)[: max(1, limit // 2)] for kind in (0, 1)]
        return self.where(np.union1d(*of_each_kind)) if limit else self


PairLists: TypeAlias = dict[str, dict[str, PairList]]
"""By split, and then by group."""


class PairedFaces:
    """A source of the images that some named groups of pairs use, each image once.

    A batch has "image", uint8 [B, 3, size, size].

    Attributes:
        pairs: For each group, its pairs [n, 2] as indices into this source, and their `PairList.same` [n].
        people: For each group that names them, its images' indices [m], and whom those show [m].
        image_groups: [N], the group of each image whose person is named, or "".
    """

    def __init__(self, lists: Mapping[str, PairList], cropper: Cropper, known: Mapping[str, str]) -> None:
        """`known` has people's groups by their names. Several lists are groups themselves."""
        self.pairs: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self.people: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._cropper = cropper
        self._stores = [pair_list.store for pair_list in lists.values()]
        self._locations = np.empty((0, 2), np.int64)  # Each image's store, and its number in that.
        for store_number, (group, pair_list) in enumerate(lists.items()):
            used, renumbered = np.unique(pair_list.pairs, return_inverse=True)
            self.pairs[group] = (renumbered.reshape(-1, 2) + len(self._locations), pair_list.same)
            if pair_list.shown is not None:
                self.people[group] = (np.arange(len(used)) + len(self._locations), pair_list.shown[used])
            locations = np.stack([np.full_like(used, store_number), used], 1)
            self._locations = np.concatenate([self._locations, locations])
        self.image_groups = np.full(len(self), "", object)
        for group, (rows, names) in self.people.items():
            self.image_groups[rows] = group if len(lists) > 1 else [known.get(name, "") for name in names]

    def __len__(self) -> int:
        return len(self._locations)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        files = [self._stores[store].fetch(number) for store, number in self._locations[indices]]
        images = list(map(self._cropper.crop, files, map(self.name, indices)))
        return {"image": torch.stack(images)}

    def name(self, index: int) -> str:
        store, number = self._locations[index]
        return self._stores[store].name(number)

    def identity(self) -> bytes:
        parts = [pairs.tobytes() + same.tobytes() for pairs, same in self.pairs.values()]
        return hashlib.sha256(b"".join(parts + [store.identity() for store in self._stores])).digest()

    def contents(self) -> list[Content]:
        contents: list[Content] = [self.identity(), repr(list(self.pairs)).encode()]
        for store in self._stores:
            contents.append(store.encoded())
            landmark_file = rfw.landmark_file(store.fetch(0)) if isinstance(store, Files) else None
            if landmark_file is not None:
                contents.append(landmark_file)
        return contents + self._cropper.contents()
