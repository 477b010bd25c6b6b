"""Reads the training data from where a state stands, grouped into the micro-batches of each update."""

import contextlib
import itertools
import time
from collections.abc import Generator

from core.data import Batch, Source, training_batches
from core.state import State, device_of
from core.task import Recipe


def read_updates(
    recipe: Recipe, source: Source, state: State, workers: int
) -> Generator[tuple[list[Batch], float], None, None]:
    """Each update's micro-batches, and the seconds that reading them took, to the end of the state's epoch.

    If an epoch is one update, it goes on to the end of the run, so that the workers start only once.
    """
    per_epoch = recipe.batches_per_epoch
    epoch = int(state["epoch"])
    position = int(state["batches"])
    is_full_batch = recipe.is_full_batch
    sizes = []
    stop = position
    for step, size in enumerate(recipe.update_sizes(position), start=int(state["step"])):
        if recipe.has_ended(step, stop) or (stop >= (epoch + 1) * per_epoch and not is_full_batch):
            break
        sizes.append(size)
        stop += size
    batches = training_batches(
        source,
        recipe.batch_size,
        seed=int(state["seed"]),
        epoch=epoch,
        numbers=range(position, stop),
        batches_per_epoch=per_epoch,
        workers=workers,
        device=device_of(state),
    )
    del state  # Or its memory would stay in use for the whole epoch.

    with contextlib.closing(batches):
        for count in sizes:
            began = time.perf_counter()
            micro_batches = list(itertools.islice(batches, count))
            position += count
            if position >= stop:
                batches.close()  # The workers' memory is then free for an evaluation's.
            yield micro_batches, time.perf_counter() - began
