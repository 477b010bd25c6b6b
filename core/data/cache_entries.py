"""A folder in the data cache appears whole or not at all, and is checked each time that it is used."""

import contextlib
import fcntl
import json
import logging
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from core.files import sync

_log = logging.getLogger(__name__)
_MANIFEST = ".manifest.json"
_LOCK = ".lock"
_DRAFT_PREFIX = ".partial-"
_SECONDS_UNTIL_ABANDONED = 3600


class _Record(NamedTuple):
    """What the manifest says of a file. `changed_ns` is its ctime, which no program can set back."""

    size: int
    checksum: int
    changed_ns: int


def checksum_of(path: Path) -> int:
    """A file's CRC-32."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _visible_files(folder: Path) -> dict[str, Path]:
    """The files at any depth, by their relative paths."""
    files = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            if not name.startswith("."):
                path = Path(parent, name)
                files[str(path.relative_to(folder))] = path
    return files


def _record_of(path: Path) -> _Record:
    status = path.stat()
    return _Record(status.st_size, checksum_of(path), status.st_ctime_ns)


def _matches(path: Path, record: _Record) -> bool:
    status = path.stat()
    if status.st_size != record.size:
        return False
    is_untouched = status.st_ctime_ns == record.changed_ns
    return is_untouched or checksum_of(path) == record.checksum


def is_whole(folder: Path) -> bool:
    """Whether the folder has exactly the files that it was built with."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        files = _visible_files(folder)
        if files.keys() != manifest.keys():
            return False
        return all(_matches(path, _Record(*manifest[name])) for name, path in files.items())
    except (OSError, ValueError, TypeError, LookupError, AttributeError):  # The manifest may be damaged too.
        return False


def build(folder: Path, write: Callable[[Path], None]) -> None:
    """Has `write` fill a draft folder, which then takes the place of `folder`."""
    if (folder / _MANIFEST).exists():
        _log.warning("Files of the cache entry %s are missing or damaged, so it is built again.", folder)
    with _workspace(folder.parent) as workspace:
        draft = workspace / folder.name
        draft.mkdir()
        write(draft)
        manifest = {name: _record_of(path) for name, path in _visible_files(draft).items()}
        (draft / _MANIFEST).write_text(json.dumps(manifest))
        for path in draft.rglob("*"):
            sync(path)
        if is_whole(folder):  # Another process has finished the same work first.
            return
        with contextlib.suppress(FileNotFoundError):
            folder.rename(workspace / "damaged")
        draft.rename(folder)


@contextlib.contextmanager
def _workspace(cache: Path) -> Iterator[Path]:
    """A temporary folder, locked for as long as its process lives."""
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, prefix=_DRAFT_PREFIX) as temporary:
        # The lock file gets its name once it is held, so that no one finds it free in between.
        new_lock = Path(temporary, f"{_LOCK}.new")
        with new_lock.open("w") as lock:
            with contextlib.suppress(OSError):  # Without locks, the folder is judged by its age.
                fcntl.flock(lock, fcntl.LOCK_EX)
                new_lock.rename(Path(temporary, _LOCK))
            yield Path(temporary)


def remove_abandoned(cache: Path) -> None:
    """Removes the drafts of processes that were killed."""
    for workspace in cache.glob(f"{_DRAFT_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is in use, or someone else's.
            if (workspace / _LOCK).exists():
                with (workspace / _LOCK).open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(workspace)
            elif time.time() - _last_write(workspace) > _SECONDS_UNTIL_ABANDONED:
                shutil.rmtree(workspace)


def _last_write(folder: Path) -> float:
    return max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))
