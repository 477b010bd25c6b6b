"""Reads files that may still lie in an archive.

`open_root(in_place=...)` gives a folder in the data cache, in which such files have a path but are not on
disk. An index in that folder says where their bytes are. These functions take any path, and look there first.
"""

import enum
import functools
import io
import os
import re
import sqlite3
import struct
import threading
import zlib
from pathlib import Path
from typing import IO, NamedTuple

__all__ = ["exists", "is_file", "is_folder", "open_file", "origin", "read_bytes", "size_of"]

FOLDER_PREFIX, TREE, INDEX = "in-place-", "files", "index.sqlite"
SCHEMA = """
    CREATE TABLE archives (number INTEGER PRIMARY KEY, path BLOB);
    CREATE TABLE entries (
        folder BLOB, name BLOB, archive INTEGER, member BLOB,
        encoding INTEGER, start INTEGER, length INTEGER, size INTEGER, crc INTEGER,
        PRIMARY KEY (folder, name)
    ) WITHOUT ROWID;
"""
"""A folder's row has no archive. `member` is a file's name in its archive, if that is not its path."""
SPILLED = "spilled.bin"
"""Holds, end to end, the files that their archive does not let one read at random, as a .tar.gz does not."""

_IN_CACHE = re.compile(rf"(.*/{FOLDER_PREFIX}[0-9a-f]{{16}})/{TREE}(?:/(.*))?", re.DOTALL)
_ZIP_HEADER = struct.Struct("<4s22xHH")


class Encoding(enum.IntEnum):
    """How a file's bytes are stored. Those of a zip file follow a header, and have a checksum."""

    PLAIN = 0
    ZIP_STORED = 1
    ZIP_DEFLATED = 2
    SPILLED = 3


class Place(NamedTuple):
    """A file of `size` bytes, which take `length` in their archive, from `start` on."""

    encoding: Encoding
    start: int
    length: int
    size: int
    crc: int


class _Entry(NamedTuple):
    cache: str
    archive: str | None
    member: str
    place: Place


def read_place(archive: Path | str, place: Place) -> bytes:
    """The file's bytes. Raises OSError if they are damaged."""
    is_zip = place.encoding in (Encoding.ZIP_STORED, Encoding.ZIP_DEFLATED)
    with open(archive, "rb", buffering=0) as file:  # noqa: PTH123
        file.seek(place.start)
        try:
            if is_zip:
                _, name_length, extra_length = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
                file.seek(name_length + extra_length, os.SEEK_CUR)
            content = file.read(place.length)
            if place.encoding == Encoding.ZIP_DEFLATED:
                content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, place.size + 1)
        except (struct.error, zlib.error) as error:
            raise OSError(0, "its archive is damaged") from error
    if len(content) != place.size or (is_zip and zlib.crc32(content) != place.crc):
        raise OSError(0, "its archive is damaged")
    return content


@functools.lru_cache(maxsize=64)
def _connection(cache: str, process: int, thread: int) -> sqlite3.Connection:
    """One for each process and thread. As immutable, it takes no locks, which network disks often lack."""
    address = f"{Path(cache, INDEX).absolute().as_uri()}?immutable=1"
    return sqlite3.connect(address, uri=True, check_same_thread=False)


def _select(cache: str, query: str, *values: str) -> sqlite3.Cursor:
    index = _connection(cache, os.getpid(), threading.get_ident())
    return index.execute(query, [os.fsencode(value) for value in values])


def _entry(path: Path | str) -> _Entry | None:
    match = _IN_CACHE.fullmatch(os.fspath(path)) if FOLDER_PREFIX in os.fspath(path) else None
    if match is None or not match[2]:
        return None
    cache, relative = match[1], os.path.normpath(match[2])
    folder, _, name = relative.rpartition("/")
    query = """SELECT path, member, encoding, start, length, size, crc
        FROM entries LEFT JOIN archives ON archive = number WHERE folder = ? AND name = ?"""
    row = _select(cache, query, folder, name).fetchone()
    if row is None:
        return None
    archive, member, *place = row
    return _Entry(cache, archive and os.fsdecode(archive), os.fsdecode(member or relative), Place(*place))


def listing(folder: Path | str) -> dict[str, bool]:
    """For each name in a folder, on disk or in an archive, whether it is a folder."""
    found = {}
    if match := _IN_CACHE.fullmatch(os.fspath(folder)):
        query = "SELECT name, archive IS NULL FROM entries WHERE folder = ?"
        found = {os.fsdecode(name): bool(kind) for name, kind in _select(match[1], query, match[2] or "")}
    if _entry(folder) is None or os.path.isdir(folder):
        with os.scandir(folder) as entries:
            found |= {entry.name: entry.is_dir() for entry in entries}
    return found


def exists(path: Path | str) -> bool:
    """Whether there is such a file or folder."""
    return _entry(path) is not None or os.path.exists(path)


def is_file(path: Path | str) -> bool:
    """Whether there is such a file."""
    entry = _entry(path)
    return entry.archive is not None if entry else os.path.isfile(path)


def is_folder(path: Path | str) -> bool:
    """Whether there is such a folder."""
    entry = _entry(path)
    return entry.archive is None if entry else os.path.isdir(path)


def size_of(path: Path | str) -> int:
    """A file's size in bytes. Raises OSError if there is none."""
    entry = _entry(path)
    return entry.place.size if entry and entry.archive else os.stat(path).st_size  # noqa: PTH116


def open_file(path: Path | str) -> IO[bytes]:
    """Opens a file for reading bytes. Raises OSError if it cannot be read."""
    entry = _entry(path)
    if entry is None or entry.archive is None:
        return Path(path).open("rb")
    holder = Path(entry.cache, SPILLED) if entry.place.encoding == Encoding.SPILLED else entry.archive
    return io.BytesIO(read_place(holder, entry.place))


def read_bytes(path: Path | str) -> bytes:
    """A file's content. Raises OSError if it cannot be read."""
    with open_file(path) as file:
        return file.read()


def origin(path: Path) -> str:
    """What to call a file in results and errors: its path, or `ARCHIVE/NAME` for one in an archive."""
    entry = _entry(path)
    return f"{entry.archive}/{entry.member}" if entry and entry.archive else str(path)
