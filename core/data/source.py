"""Sources: data sets that can read any examples, in any order, without state."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from core import rng
from core.data.cache import take_rows
from core.data.file_list import FileList
from core.data.split_names import split_named
from core.errors import UserError
from core.spec import Spec

Batch: TypeAlias = dict[str, Tensor]
"""Tensors with the examples on axis 0. The loader adds "index" and "weight", which is 0 for padding."""
Content: TypeAlias = bytes | np.ndarray | Path | FileList
"""Something that a source reads: bytes, an array, one large file, or many small ones."""
_ROWS_IN_IDENTITY = 64


class Draw(NamedTuple):
    """The RNG keys of one training read, for `core.rng`.

    Attributes:
        key: The batch's, which is the same on all processes.
        keys: [B], each example's, whichever batch or process it is in.
        epoch_key: The epoch's, which all its batches share.
    """

    key: Tensor
    keys: Tensor
    epoch_key: Tensor


class Source(Protocol):
    """A data set with random access. Workers get a copy, so keep it picklable and light.

    It may also have these methods:
        name(index): What to call an example in messages and audits.
        contents(): The arrays and files that it reads. A run's fingerprint then covers what is in them.
        class_labels(): Labels [N] or [N, C]. Its classes are then counted before training.
        inputs(): Each example's file or array row. Copies of an example are then kept on one side.
        groups(): Each example's group [N], such as its patient's name, or None. A group is kept on one side.
        manifest_row(index): An example's cells in manifest.csv, if its file and labels do not say it all.
    """

    def __len__(self) -> int: ...

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        """The examples at `indices` [B]. `draw` is None in evaluation."""

    def identity(self) -> bytes:
        """Bytes that change with the examples, but not with the folder that holds them."""


class ArraySource:
    """Named arrays of one length, in memory or memory-mapped."""

    def __init__(self, **columns: np.ndarray) -> None:
        if len({len(column) for column in columns.values()}) != 1:
            sizes = ", ".join(f"{len(column)} of {name!r}" for name, column in columns.items())
            raise UserError(f"The data's arrays differ in length: {sizes}.")
        self.columns = columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        return {name: torch.from_numpy(take_rows(column, indices)) for name, column in self.columns.items()}

    def identity(self) -> bytes:
        # Labels in full, and evenly spaced rows of anything larger, which is then never read whole.
        spaced = np.arange(0, len(self), max(1, len(self) // _ROWS_IN_IDENTITY))
        digest = hashlib.sha256()
        for column in self.columns.values():
            rows = column if column.ndim == 1 else take_rows(column, spaced)
            digest.update(rows.tobytes())
        return digest.digest()

    def contents(self) -> list[Content]:
        return [self.identity(), *self.columns.values()]


class Wrapper:
    """The base class of the sources that only choose among, weigh or annotate the examples of another.

    They do so by an array `column` [N], which becomes a part of their identity.
    """

    def __init__(self, source: Source, column: np.ndarray) -> None:
        self.source = source
        self._column = column

    def __len__(self) -> int:
        return len(self._column)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        return self.source.read(indices, draw)

    def name(self, index: int) -> str:
        return name_of(self.source, index)

    def identity(self) -> bytes:
        return hashlib.sha256(self.source.identity() + self._column.tobytes()).digest()

    def contents(self) -> list[Content]:
        return [*contents_of(self.source), self._column]


class Subset(Wrapper):
    """The examples of another source at `indices`, in that order."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        super().__init__(source, indices)
        self.indices = indices

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        return self.source.read(self.indices[indices], draw)

    def name(self, index: int) -> str:
        return name_of(self.source, int(self.indices[index]))


def contents_of(source: Source) -> Sequence[Content]:
    """Whatever the source's optional `contents()` lists, or else its identity."""
    return source.contents() if hasattr(source, "contents") else [source.identity()]


def name_of(source: Source, index: int) -> str:
    """What to call an example: whatever the source's optional `name(index)` says, or else its number."""
    return source.name(index) if hasattr(source, "name") else f"example {index}"


def random_rows(count: int, size: int, purpose: str) -> np.ndarray:
    """A mask [count] of `size` rows. There is no seed: runs that are compared must use the same examples."""
    is_drawn = np.zeros(count, bool)
    is_drawn[rng.permutation(rng.key(0, purpose), count).numpy()[:size]] = True
    return is_drawn


def limit(source: Source, size: int) -> Source:
    """A fixed random subset of at most `size` examples; 0 keeps all."""
    if not 0 < size < len(source):
        return source
    return Subset(source, np.flatnonzero(random_rows(len(source), size, "limit")))


def is_scored(split: str) -> bool:
    """Whether a split is for evaluation: "val", or a name such as "test" or "testA"."""
    return split == "val" or split.startswith("test")


@dataclasses.dataclass(frozen=True)
class Data:
    """A project's splits, and the spec that was scanned from them.

    "train" is trained on, and "val" chooses the best weights. Splits whose names start with "test"
    are only reported. Any others are for the task's own evaluators and hooks.

    Attributes:
        splits: The sources, by name.
        spec: What the task is built from: a `Spec`, a project's subclass of it, or any dict of JSON values.
        skipped: What was wrong with each file that a `Screen` left out.
        generated: For synthetic data, a name that covers its generator's version and settings. It stands for
            the content, whose last bits depend on the processor.
        passed_over: The names of whatever else was left out, by what it is: see `Screen.pass_over`.
        layout: How the data was found to be laid out, in a few words.
        benchmark: Whether these are a named benchmark's published splits, which are used as they are.
        self_supervised: Whether training uses no labels, so that its examples may later be held out.
        is_separated: Whether `Screen.separate` has seen the splits. If not, the launcher applies it.
        listed: The splits that manifest.csv lists, if not these: they are as before `limited`.
    """

    splits: Mapping[str, Source]
    spec: Spec = dataclasses.field(default_factory=Spec)
    skipped: Sequence[str] = ()
    generated: str = ""
    passed_over: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    layout: str = ""
    benchmark: bool = False
    self_supervised: bool = False
    is_separated: bool = False
    listed: Mapping[str, Source] | None = None

    def __post_init__(self) -> None:
        for name, source in self.splits.items():
            is_alias = split_named(name) not in (None, name)
            if is_alias and not name.startswith("test"):
                raise ValueError(f"The split {name!r} would go unused. Name it {split_named(name)!r}.")
            if len(source) == 0:
                raise UserError(f"The {name!r} split has no examples.")

    def limited(self, size: int) -> "Data":
        """With at most `size` examples in each split (0 keeps all), and the spec's "examples" filled in."""
        splits = {name: limit(source, size) for name, source in self.splits.items()}
        sizes: Spec = {"examples": len(splits["train"])} if "train" in splits else {}
        listed = self.listed or self.splits
        return dataclasses.replace(self, splits=splits, spec=self.spec | sizes, listed=listed)

    @property
    def reported(self) -> list[str]:
        """The splits that a final evaluation scores."""
        return [name for name in self.splits if is_scored(name)]

    @property
    def monitored(self) -> list[str]:
        """The splits that are scored during training. A fold of cross-validation must choose nothing."""
        if "fold" in self.spec:
            return [name for name in self.reported if name != "val"]
        return ["val"] if "val" in self.splits else self.reported
