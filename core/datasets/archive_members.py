"""The entries of zip and tar files, one after another."""

import contextlib
import dataclasses
import functools
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from core.data import history
from core.data.packed import Encoding, Place

_ZIP_ENCODINGS = {zipfile.ZIP_STORED: Encoding.ZIP_STORED, zipfile.ZIP_DEFLATED: Encoding.ZIP_DEFLATED}
_ZIP_ENCRYPTED_FLAG = 0x1
_ZIP_UTF8_FLAG = 0x800
_TAR_END_BYTES = 2 * tarfile.BLOCKSIZE


@dataclasses.dataclass(frozen=True)
class Member:
    """A file, folder or link in an archive. Its functions work until the next member is asked for.

    Attributes:
        name: Its path, as the archive has it.
        size: The bytes that it claims to unpack to.
        is_link: Whether it is anything but a plain file or a folder.
        place: Where a file's bytes are, if they can be read without reading those before them.
        open: Opens a file for reading.
        extract: Writes it under a folder, by its name.
    """

    name: str
    size: int
    is_folder: bool
    is_link: bool
    place: Place | None
    open: Callable[[], IO[bytes]]
    extract: Callable[[Path], object]


def members_of(archive: Path) -> Iterator[Member]:
    """The members in the archive's own order."""
    return _zip_members(archive) if archive.suffix.lower() == ".zip" else _tar_members(archive)


def _zip_members(archive: Path) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as file:
        for entry in file.infolist():
            if not entry.flag_bits & _ZIP_UTF8_FLAG and not history.current().is_legacy:
                with contextlib.suppress(UnicodeError):  # Many programs write UTF-8 without the flag.
                    entry.filename = entry.filename.encode("cp437").decode()
            place = None
            is_encrypted = entry.flag_bits & _ZIP_ENCRYPTED_FLAG
            if entry.compress_type in _ZIP_ENCODINGS and not is_encrypted:
                encoding = _ZIP_ENCODINGS[entry.compress_type]
                place = Place(encoding, entry.header_offset, entry.compress_size, entry.file_size, entry.CRC)
            yield Member(
                name=entry.filename,
                size=entry.file_size,
                is_folder=entry.is_dir(),
                is_link=False,
                place=place,
                open=functools.partial(file.open, entry),
                extract=functools.partial(file.extract, entry),
            )


def _tar_members(archive: Path) -> Iterator[Member]:
    with archive.open("rb") as raw, tarfile.open(fileobj=raw) as file:
        tar: Any = file  # Its type stubs lack `members` and `offset`.
        is_uncompressed = tar.fileobj is raw
        for entry in iter(tar.next, None):
            tar.members.clear()  # tarfile would keep an object for each of millions.
            place = None
            if is_uncompressed and entry.isreg() and not entry.issparse():
                place = Place(Encoding.PLAIN, entry.offset_data, entry.size, entry.size, 0)
            yield Member(
                name=entry.name,
                size=entry.size,
                is_folder=entry.isdir(),
                is_link=not (entry.isreg() or entry.isdir()),
                place=place,
                open=functools.partial(tar.extractfile, entry),
                extract=functools.partial(tar.extract, entry, filter="data"),
            )
        # tarfile takes a damaged or missing header for the end, and stops short of any checksum.
        tar.fileobj.seek(tar.offset)
        ending = tar.fileobj.read(2**20)
        if not ending or ending.strip(b"\0"):
            raise EOFError("it is damaged or cut short")
        padding = -(tar.offset + _TAR_END_BYTES) % tarfile.RECORDSIZE
        if len(ending) > _TAR_END_BYTES + padding:
            history.refuse(
                f"{archive} ends in more zeros than a tar file has, as an unfinished download does. Fetch it "
                "again or, if it is whole, unpack it."
            )
