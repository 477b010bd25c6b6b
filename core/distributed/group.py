"""The process group that torchrun describes, and coordination between its hosts."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from core.errors import RunError

T = TypeVar("T")


def world_size() -> int:
    """The number of processes."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """This process's number among all of them."""
    return dist.get_rank() if world_size() > 1 else 0


def is_main() -> bool:
    """Whether this is rank 0, which writes the workdir."""
    return rank() == 0


@contextlib.contextmanager
def process_group(device: torch.device, timeout_minutes: float) -> Iterator[None]:
    """Joins the other processes, if torchrun started several.

    CPU tensors always travel by gloo, so that hosts can agree on a flag without waiting for a GPU.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or world_size() > 1:
        yield
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    with communicating():
        dist.init_process_group(backend, timeout=datetime.timedelta(minutes=timeout_minutes))
    yield
    # Only on success: after a failure the others may never arrive.
    barrier()
    dist.destroy_process_group()


@contextlib.contextmanager
def communicating() -> Iterator[None]:
    """Turns a collective's failure into one line, so that it does not bury the message of its cause."""
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            "Lost contact with another process. If it failed, its own message gives the cause; "
            f"if it was only slow, raise train.timeout_minutes. ({str(error).splitlines()[0][:200]})"
        ) from error


def largest(value: int) -> int:
    """The maximum of a host integer over all processes."""
    if world_size() == 1:
        return value
    tensor = torch.tensor(value)
    with communicating():
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)


def barrier() -> None:
    """Waits for all processes."""
    largest(0)


def gather_objects(value: T) -> list[T]:
    """Every process's picklable value, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    with communicating():
        dist.all_gather_object(values, value)
    return values


def from_main(function: Callable[[], T]) -> T:
    """Runs `function` on rank 0 alone, and gives its picklable result to all."""
    return gather_objects(function() if is_main() else None)[0]  # type: ignore[return-value]


@contextlib.contextmanager
def node_leader_first() -> Iterator[None]:
    """Lets each node's first process run the body (and fill the node's caches) before the others do."""
    leads = int(os.environ.get("LOCAL_RANK", "0")) == 0
    if not leads:
        barrier()
    yield
    if leads:
        barrier()
