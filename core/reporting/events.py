"""steps.bin, which has every step's loss and gradient norm, and the events among them.

An event is a step whose update was withheld, or in which a signal leapt out of its recent range.
"""

import collections
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from core.files import writing
from core.storage.records import Event

SIGNALS = ("loss", "grad_norm", "statistics")
"""The last is the norm of batch norm's running statistics, which is where a huge input shows behind one."""
KINDS = ("", "withheld", "loss spike", "gradient spike", "spike in the running statistics")
_RECORD = np.dtype([("step", "<i8"), *((signal, "<f4") for signal in SIGNALS), ("kind", "u1")])
_LEVEL_STEPS = 10
_NOISE_STEPS = 100
_RISES = 6
# A spike must also be this large beside the signal's first value. A loss that is nearly 0 leaps all the time.
_LEAST_LEAP = {"loss": 0.1, "grad_norm": 20.0, "statistics": 10.0}
_MAX_EVENTS = 100


def read_steps(path: Path) -> np.ndarray:
    """The records in order, with "step", the `SIGNALS`, and "kind", which indexes `KINDS`."""
    return np.fromfile(path, _RECORD) if path.exists() else np.empty(0, _RECORD)


def events_in(steps: np.ndarray) -> list[Event]:
    """The first hundred events. Those at consecutive steps count as one, of the first's kind."""
    found = steps[steps["kind"] > 0]
    streaks = np.split(found, 1 + np.flatnonzero(np.diff(found["step"]) > 1)) if len(found) else []
    return [
        Event(
            step=int(streak[0]["step"]),
            kind=KINDS[streak[0]["kind"]],
            steps=len(streak),
            loss=float(streak[0]["loss"]),
            explain_with=f"--mode=replay --step={streak[0]['step']}",
        )
        for streak in streaks[:_MAX_EVENTS]
    ]


class Range:
    """A signal's recent values, and the level above which another is a spike.

    That is the median of the last ten, plus the larger of two margins: six times the 95th percentile of the
    last hundred rises from step to step, and a multiple of the first value, which is higher at the start.
    """

    def __init__(self, signal: str, steps: np.ndarray) -> None:
        self._least_leap = _LEAST_LEAP[signal]
        self._first = math.nan
        self._recent: collections.deque[float] = collections.deque(maxlen=_LEVEL_STEPS)
        self._rises: collections.deque[float] = collections.deque(maxlen=_NOISE_STEPS)
        values = steps[signal][np.isfinite(steps[signal]) & (steps["kind"] != KINDS.index("withheld"))]
        for value in [*values[:1], *values[1:][-_NOISE_STEPS - 1 :]]:
            self.add(float(value))

    def is_spike(self, value: float, share: float) -> bool:
        """`share` is the batch's size over a whole one's. An outlier moves a short batch's mean further."""
        if not (self._recent and math.isfinite(value)):
            return False
        leap = share * (value - statistics.median_low(self._recent))
        least = abs(self._first) * max(self._least_leap, 2 / (1 + len(self._rises)))
        if not leap > least > 0:
            return False
        return not self._rises or leap > _RISES * sorted(self._rises)[len(self._rises) * 95 // 100]

    def add(self, value: float) -> None:
        if not math.isfinite(value):
            return
        if self._recent:
            self._rises.append(value - self._recent[-1])
        else:
            self._first = value
        self._recent.append(value)


class StepLog:
    """Opens the file at `step`, dropping the later records that the run is about to repeat."""

    def __init__(self, path: Path, step: int) -> None:
        steps = read_steps(path)
        steps = steps[: np.searchsorted(steps["step"], step, side="right")]
        self._path = path
        self._ranges = [Range(signal, steps) for signal in SIGNALS]
        with writing(path), path.open("ab") as file:
            file.truncate(steps.nbytes)

    def write(self, rows: Iterable[tuple[int, Sequence[float], bool, float]]) -> np.ndarray:
        """Adds steps as (number, `SIGNALS`, whether withheld, share of a batch), and gives their records."""
        records = []
        for step, values, is_withheld, share in rows:
            signals = list(zip(self._ranges, values, strict=True))
            causes = [is_withheld, *(usual.is_spike(x, share) for usual, x in signals)]
            records.append((step, *values, 1 + causes.index(True) if any(causes) else 0))
            for usual, value in [] if is_withheld else signals:
                usual.add(value)
        steps = np.array(records, _RECORD)
        with writing(self._path), self._path.open("ab") as file:
            file.write(steps.tobytes())
        return steps
