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
_DEFAULT_HOLDOUT = 0.1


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
        inputs(): Each example's file or array row. It is then checked for overlap with the other splits.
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


class Subset:
    """The examples of another source at `indices`, in that order."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        self.source = source
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        return self.source.read(self.indices[indices], draw)

    def identity(self) -> bytes:
        return hashlib.sha256(self.source.identity() + self.indices.tobytes()).digest()

    def contents(self) -> list[Content]:
        return [*contents_of(self.source), self.indices]


def contents_of(source: Source) -> Sequence[Content]:
    """Whatever the source's optional `contents()` lists, or else its identity."""
    return source.contents() if hasattr(source, "contents") else [source.identity()]


def name_of(source: Source, index: int) -> str:
    """What to call an example: whatever the source's optional `name(index)` says, or else its number."""
    if isinstance(source, Subset):
        return name_of(source.source, int(source.indices[index]))
    return source.name(index) if hasattr(source, "name") else f"example {index}"


def _split(source: Source, size: int, purpose: str) -> tuple[Source, Source]:
    """`size` random examples, and the rest."""
    # No seed: runs that are to be compared must use the same examples.
    order = rng.permutation(rng.key(0, purpose), len(source)).numpy()
    return Subset(source, np.sort(order[:size])), Subset(source, np.sort(order[size:]))


def limit(source: Source, size: int) -> Source:
    """A fixed random subset of at most `size` examples; 0 keeps all."""
    if not 0 < size < len(source):
        return source
    kept, _ = _split(source, size, "limit")
    return kept


def hold_out(source: Source, fraction: float) -> tuple[Source, Source]:
    """Splits off a fixed random fraction, of at least one example: (rest, held out)."""
    held, rest = _split(source, max(1, round(fraction * len(source))), "hold out")
    return rest, held


def holdout_fraction(splits: Mapping[str, Source], fraction: float) -> float:
    """The fraction itself or, if it is 0 and there is no other split to score, a tenth."""
    return _DEFAULT_HOLDOUT if not fraction and len(splits) == 1 else fraction


def with_validation(splits: Mapping[str, Source], fraction: float) -> dict[str, Source]:
    """Holds out `fraction` of "train" if there is no "val". If "train" is alone, 0 means a tenth."""
    fraction = holdout_fraction(splits, fraction)
    if not fraction or "train" not in splits or "val" in splits:
        return dict(splits)
    train, val = hold_out(splits["train"], fraction)
    others = {name: source for name, source in splits.items() if name != "train"}
    return {"train": train, "val": val} | others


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
    """

    splits: Mapping[str, Source]
    spec: Spec = dataclasses.field(default_factory=Spec)
    skipped: Sequence[str] = ()
    generated: str = ""
    passed_over: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    layout: str = ""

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
        return dataclasses.replace(self, splits=splits, spec=self.spec | sizes)

    @property
    def reported(self) -> list[str]:
        """The splits that a final evaluation scores."""
        return [name for name in self.splits if name == "val" or name.startswith("test")]

    @property
    def monitored(self) -> list[str]:
        """The splits that are scored during training."""
        return ["val"] if "val" in self.splits else self.reported
