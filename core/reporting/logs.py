"""Log lines on standard error and in the workdir. Standard output is kept for results."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from absl import flags
from absl.logging import converter, get_absl_logger
from tqdm import tqdm

from core import distributed

_packages = ["core", "projects", "third_party"]
_MAX_REMEMBERED = 1000
_MAX_WARNINGS = 200


class _Speaker(NamedTuple):
    """The run that is logging, if several take turns, and whether the console shows its lines."""

    run: int | None
    aloud: bool


_speakers = [_Speaker(None, aloud=True)]


@contextlib.contextmanager
def following(packages: Sequence[str]) -> Iterator[None]:
    """Includes the loggers of a project's own packages, which may lie outside this repository."""
    count = len(_packages)
    _packages.extend(packages)
    try:
        yield
    finally:
        del _packages[count:]


def _chosen_level() -> int:
    """The level that absl's --verbosity asks for, or INFO."""
    verbosity = flags.FLAGS["verbosity"]
    return converter.absl_to_standard(verbosity.value) if verbosity.present else logging.INFO


def quieten_libraries() -> None:
    """An absl program shows every library's INFO lines. Without --verbosity, this keeps absl's own only."""
    if not flags.FLAGS["verbosity"].present:
        logging.getLogger().setLevel(logging.WARNING)
        get_absl_logger().setLevel(logging.INFO)


@contextlib.contextmanager
def speaking(run: int, *, aloud: bool) -> Iterator[None]:
    """Marks which of several interleaved runs is logging, and whether the console should show it."""
    _speakers.append(_Speaker(run, aloud))
    try:
        yield
    finally:
        _speakers.pop()


def is_aloud() -> bool:
    """Whether the console is for the run that is logging."""
    return _speakers[-1].aloud


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if distributed.is_main() and is_aloud() and not getattr(record, "file_only", False):
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            # Through tqdm, so that a line does not tear the progress bar. A closed pipe must not end a run.
            with contextlib.suppress(OSError):
                tqdm.write(prefix + record.getMessage(), file=sys.stderr)


class _Memory(logging.Handler):
    def __init__(self, records: list[logging.LogRecord]) -> None:
        super().__init__()
        self.records = records

    def emit(self, record: logging.LogRecord) -> None:
        if len(self.records) < _MAX_REMEMBERED:
            self.records.append(record)


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno == logging.WARNING and len(self.texts) < _MAX_WARNINGS and text not in self.texts:
            self.texts.append(text)


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the next write that matters."""


@contextlib.contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    owner = _speakers[-1].run
    if owner is not None:
        handler.addFilter(lambda _: _speakers[-1].run == owner)
    loggers = [logging.getLogger(name) for name in set(_packages)]
    before = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(min(logging.INFO, _chosen_level()))
        logger.propagate = False
    if not isinstance(handler, _Console):  # absl shows its own lines.
        get_absl_logger().addHandler(handler)
    try:
        yield
    finally:
        get_absl_logger().removeHandler(handler)
        for logger, (level, propagate) in zip(loggers, before, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate
        with contextlib.suppress(OSError):
            handler.close()


def to_console() -> contextlib.AbstractContextManager[None]:
    """Shows rank 0's log on standard error."""
    return _attached(_Console(_chosen_level()))


@contextlib.contextmanager
def remembered() -> Iterator[list[logging.LogRecord]]:
    """Collects the first log records, for a file that cannot be opened yet."""
    records: list[logging.LogRecord] = []
    with _attached(_Memory(records)):
        yield records


@contextlib.contextmanager
def warnings() -> Iterator[list[str]]:
    """Collects the texts of the first warnings, each once."""
    handler = _Warnings()
    with _attached(handler):
        yield handler.texts


def to_file(path: Path, earlier: Sequence[logging.LogRecord] = ()) -> contextlib.AbstractContextManager[None]:
    """Appends `earlier` and then the log to a file, with times."""
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname).1s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for record in earlier:
        handler.handle(record)
    return _attached(handler)


def format_value(value: float | None) -> str:
    """Counts in full, anything else to four significant digits."""
    if value is None:
        return "n/a"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def format_table(metrics: Mapping[str, float | None]) -> str:
    """One aligned line for each metric."""
    width = max(map(len, metrics), default=0)
    return "\n".join(f"{name:<{width}}  {format_value(value)}" for name, value in metrics.items())
