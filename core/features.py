"""`train.cache_features`: a frozen backbone's outputs are computed once, and kept on disk."""

import copy
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from tqdm import tqdm

from core.data import ArraySource, Batch, Content, Data, Draw, Source, identity, name_of
from core.data.cache import cached_arrays
from core.data.folders import FileList
from core.data.sampling import base_rows, labels_of
from core.data.source import Wrapper, contents_of
from core.errors import InvalidArgument
from core.inference import Runner
from core.optim import Rule
from core.tree import Params

__all__ = ["Features"]

_log = logging.getLogger(__name__)
# Fixed, since rounding depends on it and a run must resume exactly after its cache is deleted.
_BATCH_SIZE = 16


class Features(NamedTuple):
    """The part of a task's model whose outputs are cached. Training batches then have those, and no images.

    Attributes:
        frozen: Picks the parameters and buffers that `compute` depends on. None of them may train.
        compute: (module in evaluation mode, a batch as read for evaluation) → named tensors [B, ...].
        settings: Text that covers whatever else those depend on, such as the architecture and preprocessing.
        disabled: The config's keys of the augmentation that caching turns off, for the log.
        replaced: The entry of a batch that they take the place of.
    """

    frozen: Rule
    compute: Callable[[Any, Batch], Batch]
    settings: str
    disabled: tuple[str, ...] = ()
    replaced: str = "image"

    def example(self, runner: Runner, batch: Batch) -> Batch:
        """A task's example batch as training would see it. Every row has the first one's features."""
        first = runner(self.compute, {name: x[:1] for name, x in batch.items()})
        size = len(batch[self.replaced])
        kept = {name: x for name, x in batch.items() if name != self.replaced}
        return kept | {name: x.repeat_interleave(size, 0) for name, x in first.items()}


class Cacheable(Source, Protocol):
    """What a source needs so that its features can be cached."""

    def inputs(self) -> FileList | np.ndarray:
        """Each example's file, or an array with a row for each."""

    def read_labels(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        """What `read` gives, without the inputs."""


@dataclasses.dataclass(frozen=True)
class _Cached:
    """A source with `features` in place of its inputs, for the examples `rows`, which are sorted."""

    source: Cacheable
    rows: np.ndarray
    features: ArraySource

    def __len__(self) -> int:
        return len(self.source)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        features = self.features.read(self.rows.searchsorted(indices), None)
        return self.source.read_labels(indices, draw) | features

    def class_labels(self) -> np.ndarray:
        return labels_of(self.source)

    def name(self, index: int) -> str:
        return name_of(self.source, index)

    def identity(self) -> bytes:
        return self.source.identity()

    def contents(self) -> list[Content]:
        return list(contents_of(self.source))


def uncached(source: Source) -> Source:
    """The source as it was before its features were cached, which still reads its images."""
    base, _ = base_rows(source)
    return _with_base(source, base.source) if isinstance(base, _Cached) else source


def _with_base(source: Source, base: Source) -> Source:
    """Replaces the innermost source, and keeps the wrappers around it."""
    if not isinstance(source, Wrapper):
        return base
    wrapper = copy.copy(source)
    wrapper.source = _with_base(source.source, base)
    return wrapper


def with_cached_features(
    data: Data, features: Features, runner: Runner, frozen: Params, cache_dir: str
) -> Data:
    """The data with features in place of its inputs. They are computed, unless the cache has them.

    Splits of one source share an entry, so another hold-out or fold of it computes nothing.

    Args:
        frozen: The tensors that `features.frozen` picks, whose values are part of the cache's key.
    """
    if features.disabled:
        _log.info("train.cache_features turns off %s.", ", ".join(features.disabled))
    located = {name: base_rows(source) for name, source in data.splits.items()}
    model_key = f"{_hash_of(frozen)}:{runner.device.type}:{features.settings}".encode()
    splits = {}
    for name, (base, _) in located.items():
        if not (hasattr(base, "inputs") and hasattr(base, "read_labels")):
            raise InvalidArgument(f"To cache features, the {name} source needs `inputs` and `read_labels`.")
        rows = np.unique(np.concatenate([rows for other, rows in located.values() if other is base]))
        content = identity.of_inputs(base.inputs(), cache_dir)[rows]
        key = hashlib.sha256(model_key + type(base).__name__.encode() + content.tobytes())
        chunks = functools.partial(_compute, base, rows, features, runner)
        arrays = cached_arrays(cache_dir, f"features-{key.hexdigest()[:16]}", (), chunks)
        splits[name] = _with_base(data.splits[name], _Cached(base, rows, ArraySource(**arrays)))
    return dataclasses.replace(data, splits=splits)


def _hash_of(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        values = tensor.detach().cpu().contiguous().reshape(-1)
        digest.update(values.view(torch.uint8).numpy().data)  # As bytes, since numpy has no bfloat16.
    return digest.hexdigest()


def _compute(
    source: Source, rows: np.ndarray, features: Features, runner: Runner
) -> Iterator[dict[str, np.ndarray]]:
    """The features, a batch at a time, while a thread decodes the next."""
    _log.info("Computing the features of %s examples, once.", f"{len(rows):,}")
    batches = np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE))
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(source.read, batches[0], None)
        for number in tqdm(range(len(batches)), unit=" batches", disable=None, leave=False):
            batch = {name: x.to(runner.device) for name, x in upcoming.result().items()}
            if number + 1 < len(batches):
                upcoming = reader.submit(source.read, batches[number + 1], None)
            yield {name: x.cpu().numpy() for name, x in runner(features.compute, batch).items()}
