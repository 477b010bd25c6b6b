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

from core.storage.atomic import sync

_log = logging.getLogger(__name__)
_MANIFEST, _LOCK, _DRAFT_PREFIX = ".manifest.json", ".lock", ".partial-"
_SECONDS_WITHOUT_LOCK = 3600


def _files(folder: Path) -> dict[str, Path]:
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {str(path.relative_to(folder)): path for path in found if path.name[0] != "."}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _facts(path: Path, earlier: list[int] | None = None) -> list[int]:
    """A file's size, checksum and time of last change. One that has not changed since is not read again."""
    status = path.stat()
    unchanged = earlier is not None and earlier[2] == status.st_ctime_ns
    return [status.st_size, earlier[1] if earlier and unchanged else _checksum(path), status.st_ctime_ns]


def is_whole(folder: Path) -> bool:
    """Whether the folder has exactly the files that it was built with."""
    try:
        manifest, files = json.loads((folder / _MANIFEST).read_bytes()), _files(folder)
        if files.keys() != manifest.keys():
            return False
        return all(_facts(path, manifest[name])[:2] == manifest[name][:2] for name, path in files.items())
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return False


def build(folder: Path, write: Callable[[Path], None]) -> None:
    """Fills a draft, and puts it in the place of whatever damaged `folder` there is."""
    if (folder / _MANIFEST).exists():
        _log.warning("Files of the cache entry %s are missing or damaged, so it is built again.", folder)
    with _workspace(folder.parent) as workspace:
        draft = workspace / folder.name
        draft.mkdir()
        write(draft)
        manifest = {name: _facts(path) for name, path in _files(draft).items()}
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
        unnamed = Path(temporary, f"{_LOCK}.new")
        with unnamed.open("w") as lock:
            with contextlib.suppress(OSError):  # Without locks, the folder is judged by its age.
                fcntl.flock(lock, fcntl.LOCK_EX)
                unnamed.rename(Path(temporary, _LOCK))
            yield Path(temporary)


def remove_abandoned(cache: Path) -> None:
    """Removes the drafts of processes that were killed."""
    for workspace in cache.glob(f"{_DRAFT_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is in use, or someone else's.
            if (workspace / _LOCK).exists():
                with (workspace / _LOCK).open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(workspace)
            elif time.time() - _last_write(workspace) > _SECONDS_WITHOUT_LOCK:
                shutil.rmtree(workspace)


def _last_write(folder: Path) -> float:
    return max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))
