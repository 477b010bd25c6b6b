"""Batches in an order that follows from (seed, epoch), sharded over processes and read ahead."""

import contextlib
import dataclasses
import math
from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from core import distributed, host_copies, rng
from core.data.sampling import DRAW, epoch_order, weights_of
from core.data.source import Batch, Draw, Source
from core.data.workers import read_ahead
from core.errors import RunError

Batches = Generator[Batch, None, None]
_CPU = torch.device("cpu")
_BURST_BYTES = 2**19
_BURST_BATCHES = 16
_BATCHES_OF_KEYS = 64


def batch_key(seed: int | Tensor, number: int | Tensor) -> Tensor:
    """The RNG key of the training batch with this number, counted across epochs."""
    return rng.key(seed, "batch", number)


def epoch_key(seed: int | Tensor, epoch: int | Tensor) -> Tensor:
    """The RNG key that an epoch's `example_keys` are folded from."""
    return rng.key(seed, "example", epoch)


def example_keys(seed: int | Tensor, epoch: int | Tensor, indices: Tensor) -> Tensor:
    """The RNG keys [B] of the examples at `indices` [B] in this epoch."""
    return rng.fold(epoch_key(seed, epoch), indices)


def training_batches(
    source: Source,
    batch_size: int,
    *,
    seed: int,
    epoch: int,
    numbers: range,
    batches_per_epoch: int,
    workers: int = 0,
    device: torch.device = _CPU,
) -> Batches:
    """This process's shards of some training batches, on `device`. Closing the generator ends its workers.

    Args:
        batch_size: The number of examples in a batch, over all processes.
        seed: The run's seed. With the epoch, it decides the order and each example's RNG key.
        epoch: The epoch in which the first batch lies.
        numbers: The batches to read, counted across epochs.
        batches_per_epoch: After so many batches, the next epoch's order begins.
        workers: The number of processes that read ahead. It does not change the batches.

    Yields:
        What the source reads, with each example's "index" [B] and "weight" [B], which is 0 for padding.
    """
    shards = _TrainingShards(source, batch_size, numbers, seed, epoch, batches_per_epoch)
    return _read(shards, workers, device)


def evaluation_batches(
    source: Source, batch_size: int, *, workers: int = 0, device: torch.device = _CPU
) -> Batches:
    """This process's shards of the whole source, in order, in the form that `training_batches` gives.

    `batch_size` is rounded up to a multiple of the number of processes, so only the last batch has padding.
    """
    processes = distributed.world_size()
    batch_size = math.ceil(batch_size / processes) * processes
    count = math.ceil(len(source) / batch_size)
    return _read(_Shards(source, batch_size, range(count)), workers, device)


@dataclasses.dataclass
class _Shards(Dataset):
    """One process's share of each batch of a source, in order. Workers read a shard at a time."""

    source: Source
    batch_size: int
    numbers: range
    rank: int = dataclasses.field(default_factory=distributed.rank, kw_only=True)
    processes: int = dataclasses.field(default_factory=distributed.world_size, kw_only=True)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, item: int) -> Batch | RunError:
        try:
            batch, added = self._read(self.numbers[item])
        except RunError as error:
            return error  # Raised in a worker, its message would be replaced by a traceback.
        clashes = batch.keys() & added.keys()
        if clashes:
            raise ValueError(f"The loader adds {clashes.pop()!r} to every batch. Rename the source's own.")
        return batch | added

    def _positions(self, batch_in_epoch: int) -> tuple[np.ndarray, Tensor]:
        """The positions [B] in the epoch of this process's rows of a batch, and their weights [B].

        Shards are equal and contiguous. Rows past the batch's end are padding: they repeat its start.
        """
        start = batch_in_epoch * self.batch_size
        count = min(self.batch_size, len(self.source) - start)
        shard_size = math.ceil(count / self.processes)
        rows = np.arange(self.rank * shard_size, (self.rank + 1) * shard_size)
        weight = torch.from_numpy((rows < count).astype(np.float32))
        return start + rows % count, weight

    def _read(self, number: int) -> tuple[Batch, Batch]:
        """What the source gives, and what the loader adds."""
        indices, weight = self._positions(number)
        return self.source.read(indices, None), {"index": torch.from_numpy(indices), "weight": weight}


@dataclasses.dataclass
class _TrainingShards(_Shards):
    """Shards in each epoch's own order, read with RNG keys."""

    seed: int
    first_epoch: int
    batches_per_epoch: int

    def __post_init__(self) -> None:
        self._is_sampled = weights_of(self.source) is not None
        # The latest epoch's order. The first is drawn before any workers fork, so that they share it.
        self._order = {self.first_epoch: epoch_order(self.source, self.seed, self.first_epoch)}
        self._keys: dict[int, list[np.ndarray]] = {}

    def _read(self, number: int) -> tuple[Batch, Batch]:
        epochs_passed = number // self.batches_per_epoch - self.numbers.start // self.batches_per_epoch
        epoch = self.first_epoch + epochs_passed
        if epoch not in self._order:
            self._order = {epoch: epoch_order(self.source, self.seed, epoch)}
        batch_in_epoch = number % self.batches_per_epoch
        positions, weight = self._positions(batch_in_epoch)
        indices = self._order[epoch][positions]
        added = {"index": torch.from_numpy(indices), "weight": weight}
        if self._is_sampled:  # An example that is drawn twice gets two keys, and so two augmentations.
            added[DRAW] = torch.from_numpy(positions)
        row = batch_in_epoch % _BATCHES_OF_KEYS
        start = (batch_in_epoch - row) * self.batch_size
        if number - row not in self._keys:
            self._keys = {number - row: self._keys_from(number - row, start, epoch)}
        of_batches, of_examples, of_epoch = self._keys[number - row]
        keys = (np.array(of_batches[row]), of_examples[positions - start], of_epoch.copy())
        return self.source.read(indices, Draw(*map(torch.from_numpy, keys))), added

    def _keys_from(self, number: int, start: int, epoch: int) -> list[np.ndarray]:
        """What `Draw` has, for many batches from one that begins at position `start`. That costs as one."""
        positions = np.arange(start, min(start + _BATCHES_OF_KEYS * self.batch_size, len(self.source)))
        examples = torch.from_numpy(positions if self._is_sampled else self._order[epoch][positions])
        keys = (
            batch_key(self.seed, torch.arange(number, number + _BATCHES_OF_KEYS)),
            example_keys(self.seed, epoch, examples),
            rng.key(self.seed, "epoch", epoch),
        )
        return [rng.fold(x, "read").numpy() for x in keys]


def _read(shards: _Shards, workers: int, device: torch.device) -> Batches:
    workers = min(workers, len(shards))
    is_cuda = device.type == "cuda"
    batches = read_ahead(shards, workers, pinned=is_cuda) if workers or is_cuda else _in_bursts(shards)
    copy_stream = torch.cuda.Stream(device) if is_cuda else None
    with contextlib.closing(batches):
        for batch in batches:
            if isinstance(batch, RunError):
                raise batch
            if copy_stream is not None:
                yield _copy_to_gpu(batch, device, copy_stream)
            else:
                yield {name: value.to(device) for name, value in batch.items()}


def _in_bursts(shards: _Shards) -> Generator[Batch | RunError, None, None]:
    """Reads small batches several at a time, since the code then stays in the processor's caches."""
    start = 0
    while start < len(shards):
        first = shards[start]
        size = _BURST_BYTES if isinstance(first, RunError) else sum(x.nbytes for x in first.values())
        stop = min(len(shards), start + max(1, min(_BURST_BATCHES, _BURST_BYTES // size)))
        yield from [first, *(shards[item] for item in range(start + 1, stop))]
        start = stop


def _copy_to_gpu(batch: Batch, device: torch.device, copy_stream: torch.cuda.Stream) -> Batch:
    """Copies a pinned batch on a stream of its own, while the steps before it still run."""
    with torch.cuda.stream(copy_stream):
        moved = {name: value.to(device, non_blocking=True) for name, value in batch.items()}
    compute_stream = torch.cuda.current_stream(device)
    compute_stream.wait_stream(copy_stream)
    for value in moved.values():
        value.record_stream(compute_stream)  # Or the next copy might reuse its memory too early.
    # The step derives RNG keys, padding and groups from these on the host, without waiting for the device.
    for name in moved.keys() & {"index", "weight", DRAW, "label", "environment"}:
        host_copies.remember(moved[name], batch[name])
    return moved
