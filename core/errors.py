"""The failures that the launcher reports as a message and an exit code, without a traceback."""

import difflib
import signal
from collections.abc import Iterable, Sequence

__all__ = ["RunError", "UnsupportedModule", "UserError"]


class RunError(Exception):
    """The run cannot go on, for a reason outside the code: a full disk, a lost process."""

    exit_code = 1


class UserError(RunError):
    """A mistake in a config, path, file or weights. The message names the cause and the fix."""

    exit_code = 2


class CorruptFile(UserError):
    """One example's file or record cannot be read. `data.skip_corrupt` can leave it out."""


class InvalidArgument(UserError, ValueError):
    """A function of the core was given something that would make its result wrong."""


class UnsupportedModule(UserError):
    """The model does something that a pure step cannot repeat as plain torch would."""


class Diverged(RunError):
    """The loss or its gradient stayed non-finite."""

    exit_code = 3


class Interrupted(RunError):
    """A signal asked the run to stop. The exit code follows the shell's rule, 128 + signal."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.exit_code = 128 + number
        self.flags: Sequence[str] = ()
        """The flags with which the program goes on, if it has saved anything."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException, limit: int = 300) -> str:
    """The start of an error's message, or its type's name if it has none."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0][:limit]


def abridge(items: Sequence[str], limit: int = 4) -> str:
    """The first few items, and how many more there are."""
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more
