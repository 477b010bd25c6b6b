"""The process group that torchrun describes, and coordination between its hosts."""

import contextlib
import datetime
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from core.errors import RunError

T = TypeVar("T")
_SECONDS_BETWEEN_ROUNDS = 0.05
_SECONDS_BETWEEN_ANSWERS = 0.02
_CONNECTION_ERROR = re.compile(
    r"(?i)connection|timed? ?out|timeout|peer|remote|broken pipe|aborted|not all processes"
)
# `patiently` has connections of its own, so that its messages cannot be paired with the main thread's.
_waiting_group: list[Any] = []
_of_thread = threading.local()


def world_size() -> int:
    """The number of processes."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """This process's 0-based number among all of them."""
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
    timeout = datetime.timedelta(minutes=timeout_minutes)
    with communicating():
        store, own_rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store.set_timeout(timeout)
        store = dist.PrefixStore(_agree_on_prefix(store, own_rank, size, timeout), store)
        dist.init_process_group(backend, store=store, rank=own_rank, world_size=size, timeout=timeout)
        _waiting_group[:] = [dist.new_group(backend="gloo", timeout=timeout)]
    yield
    # Only on success: after a failure the others may never arrive.
    poll.finish()
    barrier()
    _waiting_group.clear()
    dist.destroy_process_group()


def _agree_on_prefix(store: dist.Store, own_rank: int, size: int, timeout: datetime.timedelta) -> str:
    """A new prefix for the keys of the rendezvous store, which rank 0 chooses and tells the others.

    When torchrun restarts a job it keeps the store, in which the dead processes' addresses would be found
    again. Its restart count is no help, since that differs between nodes.
    """
    if own_rank > 0:
        question = uuid.uuid4().hex
        store.set(f"purestep/asking/{own_rank}", question)
        prefix = store.get(f"purestep/answer/{question}").decode()
        store.add(f"purestep/joined/{prefix}", 1)
        return prefix
    prefix = uuid.uuid4().hex
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add(f"purestep/joined/{prefix}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("Not all processes have started.")
        # A question may be left from an earlier attempt, so this goes on until all have joined.
        for other in range(1, size):
            question = store.get(f"purestep/asking/{other}").decode()
            store.set(f"purestep/answer/{question}", prefix)
        time.sleep(_SECONDS_BETWEEN_ANSWERS)
    return prefix


def collectives_so_far() -> int:
    """How often this thread has been `communicating`."""
    return getattr(_of_thread, "collectives", 0)


@contextlib.contextmanager
def guarded(guard: Callable[[], None]) -> Iterator[None]:
    """Has this thread call `guard` before each of the body's collectives, and after the body."""
    outer, _of_thread.guard = getattr(_of_thread, "guard", None), guard
    try:
        yield
    finally:
        _of_thread.guard = outer
    guard()


@contextlib.contextmanager
def communicating(*, is_guarded: bool = True) -> Iterator[None]:
    """Turns a collective's failure into a message, so that no traceback buries that of its cause."""
    if is_guarded and (guard := getattr(_of_thread, "guard", None)):
        guard()
    _of_thread.collectives = collectives_so_far() + 1
    try:
        yield
    except RuntimeError as error:
        # After the cause, torch adds the frames of its C++ stack.
        cause = re.split(r"\n(?:Exception raised from|frame #)", str(error))[0].strip()
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in cause.lower():
            raise RunError(
                f"The device ran out of memory while the processes communicated.\n{cause}"
            ) from error
        if _CONNECTION_ERROR.search(cause):
            raise RunError(
                "Lost contact with another process. If it failed, its own message gives the cause; "
                f"if it was only slow, raise train.timeout_minutes.\n{cause}"
            ) from error
        raise RunError(f"The processes could not communicate.\n{cause}") from error


class _Poll:
    """The maximum of a host integer over all processes, one round late, so that asking does not block."""

    def __init__(self) -> None:
        self._round: tuple[torch.Tensor, Any] | None = None

    def exchange(self, value: int) -> int:
        """The result of the round before. If that is 0, this begins another with `value`."""
        if world_size() == 1:
            return value
        previous = self.finish()
        if previous:
            return previous
        tensor = torch.tensor(value)
        with communicating():
            work = dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True)
        self._round = (tensor, work)
        return 0

    def finish(self) -> int:
        """The result of the round that is under way, or 0."""
        if self._round is None:
            return 0
        (tensor, work) = self._round
        self._round = None
        with communicating():
            work.wait()
        return int(tensor)


poll = _Poll()


def largest(value: int, group: Any = None) -> int:
    """The maximum of a host integer over all processes."""
    if world_size() == 1:
        return value
    tensor = torch.tensor(value)
    with communicating():
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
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
    result: Any = function() if is_main() else None
    return gather_objects(result)[0]


@contextlib.contextmanager
def patiently() -> Iterator[None]:
    """Ends in a barrier that does not time out, for a body that may take one process much longer.

    A thread of each process keeps asking whether any is still busy, so no single wait nears the timeout.
    """
    if world_size() == 1:
        yield
        return
    done = threading.Event()
    failed = threading.Event()

    def keep_asking() -> None:
        group = _waiting_group[0] if _waiting_group else None
        while not failed.is_set():
            is_busy = not done.is_set()
            if not largest(int(is_busy), group):
                return
            time.sleep(_SECONDS_BETWEEN_ROUNDS)

    pool = ThreadPoolExecutor(1, "waiting")
    asking = pool.submit(keep_asking)
    pool.shutdown(wait=False)
    try:
        yield
        done.set()
        asking.result()
    finally:
        failed.set()


@contextlib.contextmanager
def node_leader_first() -> Iterator[None]:
    """Lets each node's first process run the body (and fill the node's caches) before the others do."""
    is_leader = int(os.environ.get("LOCAL_RANK", "0")) == 0
    for is_own_turn in (is_leader, not is_leader):
        with patiently():
            if is_own_turn:
                yield
