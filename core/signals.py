"""Turns SIGINT and SIGTERM into a stop between batches, on all processes at once."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from core.distributed.group import largest
from core.errors import Interrupted

_received: list[int] = []


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Notes the signals instead of acting on them. A second Ctrl-C acts at once."""
    nested = getattr(signal.getsignal(signal.SIGTERM), "__module__", None) == __name__
    if nested or threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        _received.append(number)

    handlers = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def check() -> None:
    """Raises `Interrupted` on every process if any has had a signal. All must call it together."""
    if number := largest(_received[0] if _received else 0):
        raise Interrupted(number)
