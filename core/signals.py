"""Turns the signals that end a job into a stop between batches, on all processes at once."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from core.distributed.group import largest, poll
from core.errors import Interrupted

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_received: list[int] = []  # The signals that have been put off.
_deferring: list[bool] = []  # An item for each `deferred` that is open.


class _Stop(BaseException):
    """Not an `Exception`, which a file's reader would take for damage to its file."""

    def __init__(self, number: int) -> None:
        self.number = number


def _on_signal(number: int, frame: Any) -> None:
    is_second_ctrl_c = number == signal.SIGINT and number in _received
    if not _deferring or is_second_ctrl_c:
        raise _Stop(number)
    _received.append(number)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def handled() -> Iterator[None]:
    """Makes the signals raise `Interrupted`: at once, or inside `deferred` when that is next checked.

    Only the main thread can have signals, and one that is ignored, as under nohup, stays ignored.
    """
    if not _in_main_thread():
        yield
        return
    # None is a handler that C code has set, which Python could not put back.
    left_alone = (signal.SIG_IGN, None, _on_signal)
    numbers = [number for number in STOPPING if signal.getsignal(number) not in left_alone]
    handlers = {number: signal.signal(number, _on_signal) for number in numbers}
    try:
        yield
    except _Stop as stop:
        raise Interrupted(stop.number) from None
    finally:
        if handlers:  # This is the outermost call.
            _received.clear()
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Puts the signals off until `check`, or the end. A second Ctrl-C acts at once."""
    if not _in_main_thread():
        yield
        return
    with handled():
        _deferring.append(True)
        try:
            yield
        finally:
            _deferring.pop()
        if not _deferring:
            poll.finish()
            number = largest(_received[0] if _received else 0)
            if number:
                raise Interrupted(number)


def check() -> None:
    """Raises `Interrupted` on every process if any has had a signal. All must call it together.

    Several processes hear of one at the next call, so that none has to wait for the others.
    """
    number = poll.exchange(_received[0] if _received else 0)
    if number:
        raise Interrupted(number)
