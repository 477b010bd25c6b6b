"""Lets several ordinary training runs take turns, each pausing whenever it wants a step taken.

Each run has a thread, for the sake of its own call stack, but only one thread runs at a time.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from core.data import Batch
from core.state import State
from core.task import TrainStep
from core.torch_internals import dispatch_modes, with_dispatch_modes


class Wanted(NamedTuple):
    """The step that a paused run is waiting for."""

    state: State
    batches: Sequence[Batch]


class PausingRun:
    """Runs `function(step)`, and pauses inside each call of `step`."""

    def __init__(self, function: Callable[[TrainStep], object]) -> None:
        self._function = function
        self._asked: queue.SimpleQueue[Wanted | BaseException | None] = queue.SimpleQueue()
        self._answered: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self.is_paused = False

    def advance(self, answer: Any = None) -> Wanted | None:
        """Goes on until the run next wants a step, or ends with None. Its errors are raised here.

        Args:
            answer: What the paused call of `step` returns, or an exception for it to raise.
        """
        self.is_paused = False
        if self._thread is None:
            modes = dispatch_modes()  # Each thread has its own.
            self._thread = threading.Thread(target=self._work, args=(modes,), daemon=True)
            self._thread.start()
        else:
            self._answered.put(answer)
        outcome = self._asked.get()
        if isinstance(outcome, BaseException):
            raise outcome
        self.is_paused = outcome is not None
        return outcome

    def _work(self, modes: Sequence[Any]) -> None:
        outcome = None
        try:
            with with_dispatch_modes(modes):
                self._function(self._step)
        except BaseException as error:
            outcome = error
        self._asked.put(outcome)

    def _step(self, state: State, batches: Any) -> Any:
        self._asked.put(Wanted(state, batches))
        answer = self._answered.get()
        if isinstance(answer, BaseException):
            raise answer
        return answer
