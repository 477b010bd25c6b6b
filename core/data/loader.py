"""Batches in an order that follows from (seed, epoch), sharded over processes and read ahead."""

import contextlib
import dataclasses
import multiprocessing.util
import signal
import sys
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from core import distributed, mirror, rng, signals
from core.data.sampling import DRAW, epoch_order, weights_of
from core.data.source import Batch, Draw, Source
from core.errors import RunError

Batches = Generator[Batch, None, None]
_CPU = torch.device("cpu")


def batch_key(seed: int | Tensor, number: int | Tensor) -> Tensor:
    """The key of the training batch with this number, counted across epochs."""
    return rng.key(seed, "batch", number)


def epoch_key(seed: int | Tensor, epoch: int | Tensor) -> Tensor:
    """The key that an epoch's `example_keys` are folded from."""
    return rng.key(seed, "example", epoch)


def example_keys(seed: int | Tensor, epoch: int | Tensor, indices: Tensor) -> Tensor:
    """The keys of these examples in this epoch."""
    return rng.fold(epoch_key(seed, epoch), indices)


class _Epoch(NamedTuple):
    """An epoch's number, its examples in order, and the keys that those of its reads follow from."""

    number: int
    order: np.ndarray
    batches_key: Tensor
    examples_key: Tensor
    read_key: Tensor

    @staticmethod
    def of(source: Source, seed: int, number: int) -> "_Epoch":
        keys = (
            rng.key(seed, "batch"),
            epoch_key(seed, number),
            rng.key(seed, "epoch", number, "read"),
        )
        return _Epoch(number, epoch_order(source, seed, number), *keys)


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
        if taken := batch.keys() & added.keys():
            raise ValueError(f"The loader adds {taken.pop()!r} to every batch. Rename the source's own.")
        return batch | added

    def _places(self, position: int) -> tuple[np.ndarray, Tensor]:
        """Where this process's rows of a batch lie in the epoch, and their weights.

        Shards are equal and contiguous. Rows past the batch's end repeat its start, with weight zero.
        """
        start = position * self.batch_size
        count = min(self.batch_size, len(self.source) - start)
        size = -(-count // self.processes)
        rows = np.arange(size) + self.rank * size
        return start + rows % count, torch.from_numpy(rows < count).float()

    def _read(self, number: int) -> tuple[Batch, Batch]:
        """What the source gives, and what the loader adds."""
        indices, weight = self._places(number)
        return self.source.read(indices, None), {"index": torch.from_numpy(indices), "weight": weight}


@dataclasses.dataclass
class _TrainingShards(_Shards):
    """Shards in each epoch's own order, read with keys. The first of `numbers` lies in `epoch`."""

    seed: int
    epoch: int
    batches_per_epoch: int

    def __post_init__(self) -> None:
        self._is_sampled = weights_of(self.source) is not None
        self._latest = _Epoch.of(
            self.source, self.seed, self.epoch
        )  # Before any workers fork, for all of them.

    def _read(self, number: int) -> tuple[Batch, Batch]:
        later = number // self.batches_per_epoch - self.numbers.start // self.batches_per_epoch
        if self._latest.number != self.epoch + later:
            self._latest = _Epoch.of(self.source, self.seed, self.epoch + later)
        epoch = self._latest
        places, weight = self._places(number % self.batches_per_epoch)
        indices = epoch.order[places]
        added = {"index": torch.from_numpy(indices), "weight": weight}
        if self._is_sampled:
            added[DRAW] = torch.from_numpy(places)
        keys = rng.fold(epoch.examples_key, added.get(DRAW, added["index"]), "read")
        draw = Draw(rng.fold(epoch.batches_key, number, "read"), keys, epoch.read_key)
        return self.source.read(indices, draw), added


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
    """This process's shards of some batches. `numbers` counts them across epochs, and starts in `epoch`."""
    return _read(
        _TrainingShards(source, batch_size, numbers, seed, epoch, batches_per_epoch), workers, device
    )


def evaluation_batches(
    source: Source, batch_size: int, *, workers: int = 0, device: torch.device = _CPU
) -> Batches:
    """This process's shards of the whole source, in order. Only the last can hold padding."""
    batch_size += -batch_size % distributed.world_size()
    count = -(-len(source) // batch_size)
    return _read(_Shards(source, batch_size, range(count)), workers, device)


def _read(shards: _Shards, workers: int, device: torch.device) -> Batches:
    with _reader(shards, min(workers, len(shards)), pinned=device.type == "cuda") as reader:
        move = _mover(device)
        for batch in reader:
            if isinstance(batch, RunError):
                raise batch
            yield move(batch)


def _mover(device: torch.device) -> Callable[[Batch], Batch]:
    """To a GPU, pinned batches travel on a stream of their own, while the steps before them still run."""
    if device.type != "cuda":
        return lambda batch: {name: value.to(device) for name, value in batch.items()}
    copying = torch.cuda.Stream(device)

    def move(batch: Batch) -> Batch:
        with torch.cuda.stream(copying):
            moved = {name: value.to(device, non_blocking=True) for name, value in batch.items()}
        (computing := torch.cuda.current_stream(device)).wait_stream(copying)
        for value in moved.values():
            value.record_stream(computing)  # Or the next copy might reuse its memory too early.
        for name in moved.keys() & {"index", "weight", DRAW}:  # The keys and the padding follow from these.
            mirror.remember(moved[name], batch[name])
        return moved

    return move


@contextlib.contextmanager
def _reader(shards: _Shards, workers: int, pinned: bool) -> Iterator[Any]:
    if not workers and not pinned:
        yield (shards[item] for item in range(len(shards)))
        return
    with warnings.catch_warnings(), _signals_blocked():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        reader: Any = iter(
            DataLoader(
                shards,
                batch_size=None,
                num_workers=workers,
                pin_memory=pinned,
                generator=torch.Generator(),  # Or it would draw from the global one.
                multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            )
        )
    if not workers:
        yield reader
        return
    # An exception may keep a half-read generator alive until the process exits. Python would then send its
    # workers a SIGTERM, which they block, and wait for them for ever.
    at_exit = multiprocessing.util.Finalize(None, _dismiss, (reader,), exitpriority=20)
    try:
        yield reader
    finally:
        at_exit.cancel()
        reader._shutdown_workers()


def _dismiss(reader: Any) -> None:
    """Tells the workers to end. The reader's own shutdown does nothing once the process is exiting."""
    reader._workers_done_event.set()
    for queue in reader._index_queues:
        queue.put(None)


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Workers started here inherit the mask, and so outlive a signal sent to the whole job."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
