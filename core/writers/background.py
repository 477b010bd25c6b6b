"""Keeps a writer from stalling or stopping training."""

import math
import os
import queue
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from core.writers.follower import TrackerProcess
from core.writers.writer import Writer

RETRY_SECONDS = 300.0
_SECRET_VARIABLE = re.compile("KEY|TOKEN|PASSWORD|SECRET|CREDENTIAL")
_Call = tuple[str, tuple[Any, ...]]


def without_secrets(text: str) -> str:
    """The text without the environment's keys and passwords, and without those inside addresses."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) > 3:
            text = text.replace(value, "***")
    text = re.sub(r"://\S*@", "://***@", text)
    return re.sub(r"(?i)(key|token|password|pwd|secret|signature|sig)=[^\s&]+", r"\1=***", text)


class Background:
    """Opens a writer and makes its calls, in order, on a thread of its own.

    After a failure, a tracker is opened again some minutes later, and catches up. Any other is dropped.

    Attributes:
        problem: The first failure, without secrets; empty if there has been none.
        is_complete: Whether the writer has been closed without missing anything.
    """

    def __init__(self, open_writer: Callable[[], Writer]) -> None:
        self.problem = ""
        self.is_complete = False
        self._open_writer = open_writer
        self._writer: Writer | None = None
        self._next_attempt = 0.0
        self._to_repeat: list[_Call] = []
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="writer", daemon=True)
        self._thread.start()

    def call(self, method: str, *arguments: Any) -> None:
        """Returns at once."""
        self._calls.put((method, arguments))

    def wait(self, seconds: float) -> bool:
        """Whether the writer has got as far as its "close" in that time. If not, it is abandoned."""
        try:
            self._thread.join(seconds)
            return not self._thread.is_alive()
        finally:
            self._next_attempt = math.inf
            writer = self._writer  # The other thread may drop it at any moment.
            if isinstance(writer, TrackerProcess):
                writer.kill()

    def _work(self) -> None:
        method = ""
        while method != "close":
            method, arguments = self._calls.get()
            try:
                self._make_call(method, arguments)
            except Exception as error:
                reason = without_secrets(str(error).strip() or type(error).__name__)
                self.problem = self.problem or reason.splitlines()[0][:300]
                pause = RETRY_SECONDS if isinstance(self._writer, TrackerProcess) else math.inf
                self._writer = None
                self._next_attempt = max(self._next_attempt, time.monotonic() + pause)
            if method != "scalars":
                self._to_repeat.append((method, arguments))
        self.is_complete = self._writer is not None

    def _make_call(self, method: str, arguments: tuple[Any, ...]) -> None:
        if self._writer is None:
            if time.monotonic() < self._next_attempt:
                return
            self._writer = self._open_writer()
            for earlier, given in self._to_repeat:
                getattr(self._writer, earlier)(*given)
        getattr(self._writer, method)(*arguments)
