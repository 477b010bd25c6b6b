"""Paths as users type them."""

import errno
import os
from pathlib import Path

from core.errors import UserError

MISTAKES = frozenset(
    {errno.EACCES, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EPERM, errno.EROFS}
)
"""The system's errors that mean a wrong path, rather than a failing disk."""


def user_path(text: str | os.PathLike[str]) -> Path:
    """A path with any leading ~ expanded. It need not exist, but must be one that the system can look up."""
    try:
        path = Path(text).expanduser()
    except RuntimeError as error:
        raise UserError(f"Cannot use {text}: there is no such user's home folder.") from error
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot use {text}: {getattr(error, 'strerror', error)}.") from error
    return path
