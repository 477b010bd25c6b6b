"""Notes each step's loss, and warns of withheld updates and spikes, without making the host wait for them."""

import logging
import math
import shlex

import torch
from torch import Tensor

from core import tree
from core.reporting.events import SIGNALS, StepLog, events_in
from core.state import State
from core.storage import Workdir
from core.train.replicas import running_statistics

_log = logging.getLogger(__name__)
_MAX_WARNINGS = 5
_MAX_PENDING = 1000
_ABSENT = torch.tensor(math.nan)


def signals_of(state: State, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """The `SIGNALS` of the step that led to a state. They are NaN where a task has none."""
    statistics = running_statistics(state["buffers"])
    found = metrics | ({"statistics": tree.global_norm(statistics)} if statistics else {})
    return {name: found.get(name, _ABSENT) for name in SIGNALS}


class Watcher:
    """The values stay on the device until `flush`, which is for when the host has to wait anyway."""

    def __init__(self, workdir: Workdir, step: int) -> None:
        self._workdir = workdir
        self._log = StepLog(workdir.steps_file, step)
        self._pending: list[tuple[int, float, list[Tensor]]] = []
        self._warnings = 0

    def note(self, state: State, metrics: dict[str, Tensor], share: float) -> None:
        """After a step over this share of a whole batch."""
        streak = state["bad_steps"].clone()  # A stacked step overwrites it.
        self._pending.append((int(state["step"]), share, [*signals_of(state, metrics).values(), streak]))
        if len(self._pending) >= _MAX_PENDING:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        steps, shares, tensors = zip(*self._pending, strict=True)
        self._pending = []
        *signals, streaks = (torch.stack(x).flatten().float().tolist() for x in zip(*tensors, strict=True))
        rows = zip(steps, zip(*signals, strict=True), map(bool, streaks), shares, strict=True)
        for event in events_in(self._log.write(rows))[: _MAX_WARNINGS - self._warnings]:
            self._warnings += 1
            kind = event["kind"]
            what = "The update was withheld" if kind == "withheld" else f"There was a {kind}"
            where = f"at step {event['step']}, where the loss was {event['loss']:.4g}"
            workdir = shlex.quote(f"--workdir={self._workdir.path}")
            _log.warning("%s %s. To see why, run with %s %s", what, where, workdir, event["explain_with"])
