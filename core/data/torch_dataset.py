"""Any map-style `torch.utils.data.Dataset` as a source."""

import copy
import hashlib
import random
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from core import rng
from core.data.source import Batch, Draw
from core.errors import InvalidArgument

_EXAMPLES_IN_IDENTITY = 32


class DatasetSource:
    """Reads `dataset[index]` with the generators of torch, numpy and `random` seeded from the example's key.

    Its random transforms then give the same result with any number of workers, and after resuming. In
    evaluation the key follows from the index alone.

    Args:
        dataset: Its items are dicts, tuples or single values, of tensors, arrays and numbers.
        names: The batch's names for a tuple's values, or for a single one. None leaves a value out.
        identity: Stands for the data in a run's fingerprint, in place of some examples and any `targets`.
        collate: A list of items → the batch, as a DataLoader's `collate_fn`. It can pad ragged items and
            tokenise text, and its own random draws are seeded too, though they depend on the batch's size.
    """

    def __init__(
        self,
        dataset: Any,
        names: Sequence[str | None] = ("x", "label"),
        identity: str | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise InvalidArgument(
                "A source is read at random, so its Dataset needs __getitem__ and __len__.\n"
                "For a stream of text, write its tokens to a file, and read that with core.data.TokenWindows."
            )
        self.dataset = dataset
        self._names = names
        self._identity = identity
        self._collate = collate

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        keys = draw.keys if draw else rng.key(0, "dataset", torch.as_tensor(indices))
        items = []
        with rng.seeded(keys[0]), rng.seeded_libraries(keys[0]):  # These put the generators back afterwards.
            for index, key in zip(indices.tolist(), keys.tolist(), strict=True):
                torch.default_generator.manual_seed(key % 2**63)
                np.random.seed(key % 2**32)
                random.seed(key)
                items.append(self.dataset[index])
            if self._collate:
                # It may pop or pad an item's entries, which must not change what a later read gives.
                items = [copy.copy(x) if isinstance(x, dict | UserDict | list) else x for x in items]
                return _checked(self._named(self._collate(items)), len(items))
        named = list(map(self._named, items))
        return {name: _stacked(name, named) for name in named[0]}

    def _named(self, item: object) -> Mapping[str, object]:
        if isinstance(item, Mapping):
            return item
        if not isinstance(item, tuple | list):
            return {str(self._names[0]): item}
        if len(item) != len(self._names):
            raise InvalidArgument(
                f"The Dataset's items have {len(item)} values, for the names {self._names}."
            )
        return {name: value for name, value in zip(self._names, item, strict=True) if name is not None}

    def identity(self) -> bytes:
        spaced = np.arange(0, len(self), max(1, len(self) // _EXAMPLES_IN_IDENTITY))
        digest = self._digest(spaced)
        if digest != self._digest(spaced):
            raise InvalidArgument(
                "The Dataset gives other values when an example is read again, so no run could be repeated "
                "or resumed.\nHave its transforms draw from the global generator of torch, numpy or random."
            )
        if self._identity is not None:
            return self._identity.encode()
        # Plain Python values, since the repr of an array or a tensor is abridged and rounded.
        targets = [x.tolist() if hasattr(x, "tolist") else x for x in getattr(self.dataset, "targets", ())]
        return digest + hashlib.sha256(repr(targets).encode()).digest()

    def _digest(self, indices: np.ndarray) -> bytes:
        digest = hashlib.sha256()
        for index in indices:
            for value in self.read(np.array([index]), None).values():
                dense = value.detach().clone(memory_format=torch.contiguous_format)
                digest.update(dense.reshape(-1).view(torch.uint8).numpy().data)
        return digest.digest()


def _checked(batch: Mapping[str, Any], size: int) -> Batch:
    for name, x in batch.items():
        if not isinstance(x, Tensor | np.ndarray) or x.shape[:1] != (size,):
            raise InvalidArgument(
                f"`collate` must give {name!r} as a tensor with a row for each of {size} items."
            )
    return {name: torch.as_tensor(x) for name, x in batch.items()}


def _stacked(name: str, items: list[Mapping[str, object]]) -> Tensor:
    values = [item[name] for item in items]
    try:
        stacked = default_collate(values)
    except TypeError:
        stacked = None
    except RuntimeError as error:
        raise InvalidArgument(
            f"The Dataset's {name!r} must have one shape in all items, or `collate` must pad it: {error}"
        ) from error
    if not isinstance(stacked, Tensor):
        raise InvalidArgument(
            f"The Dataset's {name!r} is a {type(values[0]).__name__}, but a batch holds tensors. Convert it "
            "in the Dataset's transform or with `collate`, or leave it out."
        )
    return stacked
