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

FOLDER_PREFIX = "in-place-"
TREE = "files"
INDEX = "index.sqlite"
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

_HASH = "[0-9a-f]{16}"
_IN_CACHE = re.compile(rf"(.*/{FOLDER_PREFIX}{_HASH})/{TREE}(?:/(.*))?", re.DOTALL)
_FROM_ARCHIVES = re.compile(rf".*/(?:{FOLDER_PREFIX}{_HASH}/{TREE}|unpacked-{_HASH})/(.*)", re.DOTALL)
_ZIP_HEADER = struct.Struct("<4s22xHH")  # A local file header's signature, name length and extra length.


class Encoding(enum.IntEnum):
    """How a file's bytes are stored. Those of a zip file follow a header, and have a checksum."""

    PLAIN = 0
    ZIP_STORED = 1
    ZIP_DEFLATED = 2
    SPILLED = 3


class Place(NamedTuple):
    """Where a file's bytes are in an archive.

    Attributes:
        encoding: How they are stored.
        start: Their offset or, in a zip file, that of their header.
        length: The number of bytes that they take in the archive.
        size: The number of bytes in the file.
        crc: The file's CRC-32, in a zip file.
    """

    encoding: Encoding
    start: int
    length: int
    size: int
    crc: int


class _Entry(NamedTuple):
    """A row of the index in the folder `cache`. `archive` is "" for a folder."""

    cache: str
    archive: str
    member: str
    place: Place


def read_place(archive: Path | str, place: Place, cache: Path | str) -> bytes:
    """The bytes of a file that the folder `cache` indexes. Raises OSError if they are damaged."""
    holder = Path(cache, SPILLED) if place.encoding == Encoding.SPILLED else archive
    is_zip = place.encoding in (Encoding.ZIP_STORED, Encoding.ZIP_DEFLATED)
    with open(holder, "rb", buffering=0) as file:  # noqa: PTH123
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


def _split_at_tree(path: Path | str) -> tuple[str, str]:
    """The cache folder that indexes a path, and the path within its tree. Both are "" for any other path."""
    text = os.fspath(path)
    match = _IN_CACHE.fullmatch(text) if FOLDER_PREFIX in text else None
    return (match[1], match[2] or "") if match else ("", "")


def path_in_cache(path: str) -> str:
    """A file's path from the top of the archives that it is in, or was unpacked from; or ""."""
    match = _FROM_ARCHIVES.fullmatch(path)
    return match[1] if match else ""


def _entry(path: Path | str) -> _Entry | None:
    cache, relative = _split_at_tree(path)
    if not relative:
        return None
    relative = os.path.normpath(relative)
    folder, _, name = relative.rpartition("/")
    query = """SELECT path, member, encoding, start, length, size, crc
        FROM entries LEFT JOIN archives ON archive = number WHERE folder = ? AND name = ?"""
    row = _select(cache, query, folder, name).fetchone()
    if row is None:
        return None
    archive, member, *place = row
    return _Entry(cache, os.fsdecode(archive or ""), os.fsdecode(member or relative), Place(*place))


def listing(folder: Path | str) -> dict[str, bool]:
    """For each name in a folder, on disk or in an archive, whether it is a folder."""
    found = {}
    cache, relative = _split_at_tree(folder)
    if cache:
        query = "SELECT name, archive IS NULL FROM entries WHERE folder = ?"
        found = {os.fsdecode(name): bool(is_folder) for name, is_folder in _select(cache, query, relative)}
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
    return bool(entry.archive) if entry else os.path.isfile(path)


def is_folder(path: Path | str) -> bool:
    """Whether there is such a folder."""
    entry = _entry(path)
    return not entry.archive if entry else os.path.isdir(path)


def size_or_missing(path: Path | str) -> int:
    """A file's size in bytes, or −1 if it has none. That leaves the error message to the file's reader."""
    entry = _entry(path)
    try:
        return entry.place.size if entry and entry.archive else os.stat(path).st_size  # noqa: PTH116
    except OSError:
        return -1


def open_file(path: Path | str) -> IO[bytes]:
    """Opens a file for reading bytes. Raises OSError if it cannot be read."""
    entry = _entry(path)
    if entry is None or not entry.archive:
        return Path(path).open("rb")
    return io.BytesIO(read_place(entry.archive, entry.place, entry.cache))


def read_bytes(path: Path | str) -> bytes:
    """A file's content. Raises OSError if it cannot be read."""
    with open_file(path) as file:
        return file.read()


def origin(path: Path) -> str:
    """What to call a file in results and errors: its path, or `ARCHIVE/NAME` for one in an archive."""
    entry = _entry(path)
    return f"{entry.archive}/{entry.member}" if entry and entry.archive else str(path)
