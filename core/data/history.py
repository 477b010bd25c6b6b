"""What came before a reading of the data: the run that is going on, or the weights that were loaded.

The launcher sets it around a project's `load_data`, so that any project's hold-out respects it.
"""

import base64
import contextlib
import contextvars
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from core.data.file_list import FileList
from core.errors import UserError

_log = logging.getLogger(__name__)
# Of an identity's 8 bytes, a record keeps so many. A stranger that matches would change a resumed run's
# splits. With a million examples recorded and 100,000 scored, that happens to one data set in 700,000.
_RECORDED_BYTES = 7
_DROPPED_BITS = np.uint64(64 - 8 * _RECORDED_BYTES)


@dataclasses.dataclass
class History:
    """By default there is none: a new run, from no weights of ours.

    Attributes:
        record: The examples and groups that the weights were trained on, from `encode_record`.
        examples: The size of their training split.
        overlap: `data.overlap`: what may be both trained on and scored.
        is_legacy: Whether the run was stored by a release that split data by position, and only warned of
            what is now refused. It goes on as it began.
        recognises: For weights without a record: whether some files look like their training set.
        spec: The one that was saved with the run or the weights.
        is_initial: Whether those are the `init.weights` of a new run.
        has_held_out: Is set when a hold-out is drawn.
    """

    record: str = ""
    examples: int = 0
    overlap: str = "none"
    is_legacy: bool = False
    recognises: Callable[[FileList], bool] | None = None
    spec: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    has_held_out: bool = False
    is_initial: bool = False

    @property
    def excludes_examples(self) -> bool:
        """Whether there are any examples that must not be scored."""
        return bool(self.record) and self.overlap != "any"

    def was_trained_on(self, identities: np.ndarray) -> np.ndarray:
        """A mask [N] of the examples, by their identities [N], that must not be scored."""
        return self._includes(identities) if self.excludes_examples else np.zeros(len(identities), bool)

    def was_trained_on_groups(self, identities: np.ndarray) -> np.ndarray:
        """The same for groups, such as patients."""
        return self.was_trained_on(identities) & (self.overlap == "none")

    def is_training_set(self, files: FileList, identities: Callable[[], np.ndarray]) -> bool:
        """Whether data without splits is what the weights were trained on, though some may have changed."""
        if self.is_legacy:
            return True
        if self.recognises and self.overlap != "any":
            return self.recognises(files)
        return bool(self.record) and 2 * self._includes(identities()).sum() >= min(self.examples, len(files))

    def _includes(self, identities: np.ndarray) -> np.ndarray:
        return np.isin(identities >> _DROPPED_BITS, _decoded(self.record))


_current: contextvars.ContextVar[History | None] = contextvars.ContextVar("history", default=None)


def current() -> History:
    """The history of the data that is being read."""
    return _current.get() or History()


@contextlib.contextmanager
def following(history: History) -> Iterator[None]:
    """Makes it the current one."""
    token = _current.set(history)
    try:
        yield
    finally:
        _current.reset(token)


def refuse(message: str) -> None:
    """Refuses data that has two readings. A legacy run keeps the reading that it began with."""
    if not current().is_legacy:
        raise UserError(message)
    _log.warning("This run goes on as it began, but a new one would be refused: %s", message)


def encode_record(identities: np.ndarray, earlier: str = "") -> str:
    """Text that stands for the set of these identities [N] and those of an `earlier` record."""
    kept = np.union1d(identities >> _DROPPED_BITS, _decoded(earlier)).astype("<u8")
    return base64.b64encode(kept.view(np.uint8).reshape(-1, 8)[:, :_RECORDED_BYTES].tobytes()).decode()


def _decoded(record: str) -> np.ndarray:
    kept = np.frombuffer(base64.b64decode(record), np.uint8).reshape(-1, _RECORDED_BYTES)
    return np.pad(kept, ((0, 0), (0, 8 - _RECORDED_BYTES))).view("<u8")[:, 0]
