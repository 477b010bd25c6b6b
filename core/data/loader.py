"""Batches in an order that follows from (seed, epoch), sharded over processes and read ahead."""

import contextlib
import dataclasses
import multiprocessing.util
import signal
import sys
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from core import distributed, rng, signals
from core.data.source import Batch, Draw, Source
from core.errors import RunError

Batches = Generator[Batch, None, None]
_CPU = torch.device("cpu")


def batch_key(seed: int | Tensor, number: int | Tensor) -> Tensor:
    """The key of the training batch with this number, counted across epochs."""
    return rng.key(seed, "batch", number)


def example_keys(seed: int | Tensor, epoch: int | Tensor, indices: Tensor) -> Tensor:
    """The keys of these examples in this epoch."""
    return rng.key(seed, "example", epoch, indices)


@dataclasses.dataclass
class _Shards(Dataset):
    """One process's share of each batch. Item i is a whole shard, so workers read in batches.

    Attributes:
        positions: Which of the batches that `order` falls into.
        draws: In training, the keys of each of those batches, of each example by index, and of the epoch.
    """

    source: Source
    order: np.ndarray
    batch_size: int
    positions: range
    draws: Draw | None = None
    rank: int = dataclasses.field(default_factory=distributed.rank)
    processes: int = dataclasses.field(default_factory=distributed.world_size)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, item: int) -> Batch | RunError:
        whole = self.order[self.positions[item] * self.batch_size :][: self.batch_size]
        # Equal, contiguous shards. Rows past the batch's end repeat its start, with weight zero.
        size = -(-len(whole) // self.processes)
        rows = np.arange(size) + self.rank * size
        indices = whole[rows % len(whole)]
        added = {"index": torch.from_numpy(indices), "weight": torch.from_numpy(rows < len(whole)).float()}
        draw = self.draws and Draw(
            self.draws.key[item], self.draws.keys[added["index"]], self.draws.epoch_key
        )
        try:
            batch = self.source.read(indices, draw)
        except RunError as error:
            return error  # Raised in a worker, its message would be replaced by a traceback.
        if taken := batch.keys() & added.keys():
            raise ValueError(f"The loader adds {taken.pop()!r} to every batch. Rename the source's own.")
        return batch | added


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
    """This process's shards of some batches of one epoch. `numbers` counts batches across epochs."""
    order = rng.permutation(rng.key(seed, "order", epoch), len(source)).numpy()
    draws = Draw(
        rng.fold(batch_key(seed, torch.arange(numbers.start, numbers.stop)), "read"),
        rng.fold(example_keys(seed, epoch, torch.arange(len(source))), "read"),
        rng.key(seed, "epoch", epoch, "read"),
    )
    first = numbers.start % batches_per_epoch
    return _read(
        _Shards(source, order, batch_size, range(first, first + len(numbers)), draws), workers, device
    )


def evaluation_batches(
    source: Source, batch_size: int, *, workers: int = 0, device: torch.device = _CPU
) -> Batches:
    """This process's shards of the whole source, in order. Only the last can hold padding."""
    batch_size += -batch_size % distributed.world_size()
    count = -(-len(source) // batch_size)
    return _read(_Shards(source, np.arange(len(source)), batch_size, range(count)), workers, device)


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
