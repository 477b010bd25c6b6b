"""Reads a map-style dataset in order through torch's `DataLoader`, and sees that its workers end."""

import atexit
import contextlib
import multiprocessing.util
import signal
import sys
import traceback
import warnings
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from core import signals

_BEFORE_CHILDREN_ARE_JOINED = 20  # An exit priority above that of multiprocessing's own queues.


def read_ahead(dataset: Dataset, workers: int, pinned: bool) -> Generator[Any, None, None]:
    """Yields `dataset[0]`, `dataset[1]` and so on. Closing the generator ends the worker processes.

    A `DataLoader` shuts its workers down when its iterator is exhausted or loses its last reference. So that
    reference is kept in one list, which is cleared on closing and before the process exits.

    Args:
        dataset: Each of its items is a whole batch.
        workers: The number of worker processes. With 0, this process reads.
        pinned: Whether to copy the tensors into page-locked memory, for a GPU.
    """
    holder = [_start(dataset, workers, pinned)]
    # A half-read generator may live until exit. Python would then send the workers a SIGTERM, which they
    # block, and wait for them for ever. A child of multiprocessing runs finalizers, but no `atexit` hooks.
    release = multiprocessing.util.Finalize(None, holder.clear, exitpriority=_BEFORE_CHILDREN_ARE_JOINED)
    atexit.register(release)
    try:
        while holder:
            yield next(holder[0])
    except StopIteration:
        return
    except BaseException as error:
        if workers:
            traceback.clear_frames(error.__traceback__)  # DataLoader's own frames refer to the iterator.
        raise
    finally:
        atexit.unregister(release)
        release()


def _start(dataset: Dataset, workers: int, pinned: bool) -> Iterator[Any]:
    can_fork = workers > 0 and sys.platform == "linux"
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        # Workers inherit the mask, so a signal to the whole job lets the run save and stop.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOPPING)
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous)
        warnings.filterwarnings("ignore", "This DataLoader will create")  # More workers than cores.
        loader = DataLoader(
            dataset,
            batch_size=None,
            num_workers=workers,
            pin_memory=pinned,
            generator=torch.Generator(),  # Or it would draw from the global one.
            multiprocessing_context="fork" if can_fork else None,
        )
        return iter(loader)
