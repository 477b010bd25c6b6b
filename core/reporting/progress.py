"""A progress bar on a terminal, and an occasional plain line anywhere else."""

import logging
import sys
import time

from tqdm import tqdm

from core.reporting.logs import is_aloud

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 10


class Progress:
    """Progress through `total` batches, of which `done` were before this process started."""

    def __init__(self, done: int, total: int) -> None:
        self._done_at_start = done
        self._total = total
        self._began = time.monotonic()
        self._last_line_time = -float("inf")
        layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
        tqdm.monitor_interval = 0  # Its thread would be forked into data workers.
        self._bar = tqdm(
            initial=done,
            total=total,
            bar_format=layout,
            disable=not (sys.stderr.isatty() and is_aloud()),
            dynamic_ncols=True,
            smoothing=0,
            leave=False,
        )

    def advance(self, done: int) -> None:
        """Moves the bar."""
        self._bar.update(done - self._bar.n)

    def show(self, done: int, place: str, figures: str) -> None:
        """Updates the figures beside the bar, and now and then logs them as a line."""
        self._bar.set_description_str(place, refresh=False)
        self._bar.set_postfix_str(figures, refresh=False)
        now = time.monotonic()
        if now - self._last_line_time < _SECONDS_BETWEEN_LINES:
            return
        self._last_line_time = now
        seconds_per_batch = (now - self._began) / max(1, done - self._done_at_start)
        left = tqdm.format_interval(seconds_per_batch * (self._total - done))
        line = f"{place} ({100 * done / self._total:.0f}%), {figures}, {left} left"
        _log.info(line, extra={"file_only": not self._bar.disable})

    def close(self) -> None:
        """Removes the bar."""
        self._bar.close()
