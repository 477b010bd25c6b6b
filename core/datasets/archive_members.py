"""The entries of zip and tar files, one after another, and where each one goes in the data cache."""

import collections
import contextlib
import dataclasses
import functools
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from core.data import history
from core.data.cache import checksum_of
from core.data.folders import is_clutter
from core.data.packed import Encoding, Place
from core.data.split_names import split_in_name
from core.datasets.scanning import is_note
from core.errors import UserError
from core.limits import check_expansion

_ZIP_ENCODINGS = {zipfile.ZIP_STORED: Encoding.ZIP_STORED, zipfile.ZIP_DEFLATED: Encoding.ZIP_DEFLATED}
_ZIP_ENCRYPTED_FLAG = 0x1
_ZIP_UTF8_FLAG = 0x800
_TAR_END_BYTES = 2 * tarfile.BLOCKSIZE
_DISK_BLOCK_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Member:
    """A file, folder or link in an archive. Its functions work until the next member is asked for.

    Attributes:
        size: The bytes that it claims to unpack to.
        is_link: Whether it is anything but a plain file or a folder.
        place: Where a file's bytes are, if they can be read without reading those before them.
        open: Opens a file for reading.
        extract: Writes it under a folder, by its path.
    """

    path: PurePosixPath
    size: int
    is_folder: bool
    is_link: bool
    place: Place | None
    open: Callable[[], IO[bytes]]
    extract: Callable[[Path], object]


@dataclasses.dataclass
class Archive:
    """An archive on its way into the folder `tree`.

    train.zip's cat/1.jpg goes under train/. Its train/cat/1.jpg and train.csv name the split themselves, and
    so stay as they are.

    Attributes:
        split_folder: The folder that the archive stands for, or "" if it stands for no split.
        in_place: The suffixes of the files that stay in the archive.
        replaced: The members that were written over a file with other content, apart from mere notes.
    """

    path: Path
    split_folder: str
    tree: Path
    in_place: Collection[str]
    replaced: list[str] = dataclasses.field(default_factory=list)

    def members(self) -> Iterator[Member]:
        """In order, as long as they stay inside `tree` and those that are written fit on its disk."""
        free_bytes = shutil.disk_usage(self.tree).free
        claimed_bytes = 0
        written_bytes = 0
        read = _zip_members if self.path.suffix.lower() == ".zip" else _tar_members
        for member in read(self.path):
            if member.path.is_absolute() or ".." in member.path.parts:
                raise UserError(f"{self.path} has an entry that points outside its folder: {member.path}.")
            claimed_bytes += max(member.size, _DISK_BLOCK_BYTES)
            check_expansion(self.path, claimed_bytes)
            if member.place is None or member.path.suffix.lower() not in self.in_place:
                written_bytes += member.size
            if written_bytes > free_bytes:
                raise UserError(
                    f"Unpacking {self.path} takes more than the {free_bytes / 2**30:.1f} GiB that the data "
                    "cache has free. Set data.cache_dir to a larger disk."
                )
            yield member

    def extract(self, member: Member) -> None:
        """Writes a member into the tree."""
        with self.writing(f"{member.path}/" if member.is_folder else str(member.path)) as folder:
            member.extract(folder)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields the folder under which to write the member of this name, and sees what that replaces."""
        folder = self.tree / self.prefix_of(name)
        file = folder / name
        before = checksum_of(file) if file.is_file() else None
        yield folder
        is_changed = before is not None and checksum_of(file) != before
        if is_changed and not is_note(file.name) and not any(map(is_clutter, name.split("/"))):
            self.replaced.append(name)

    def prefix_of(self, member: str) -> str:
        """The folder for the member of this name, or "" for none. A folder's name ends with "/"."""
        if not self.split_folder or self.path.parent.name == self.split_folder:
            return self.split_folder
        return "" if self._names_its_split(member) else self.split_folder

    def _names_its_split(self, member: str) -> bool:
        *folders, file = member.split("/")
        if not folders:
            return file.partition(".")[0] == self.path.name.partition(".")[0]
        for depth, name in enumerate(folders, 1):
            is_named_like_split = (split_in_name(name) or name) == self.split_folder
            if is_named_like_split and "/".join(folders[:depth]) not in self._class_folders:
                return True
        return False

    @functools.cached_property
    def _class_folders(self) -> set[str]:
        """Sibling folders with files of one suffix, as bus/ and train/ are, unless all are splits."""
        # This lists the archive again, but only if one of its folders is named like its split.
        siblings = collections.defaultdict(set)
        for member in self.members():
            path = member.path
            if not member.is_folder and len(path.parts) > 1 and not any(map(is_clutter, path.parts)):
                siblings[path.parent.parent, path.suffix.lower()].add(path.parent)
        found: set[str] = set()
        for folders in siblings.values():
            if not all(split_in_name(folder.name) for folder in folders):
                found.update(folder.as_posix() for folder in folders)
        return found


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
                path=PurePosixPath(entry.filename),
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
                path=PurePosixPath(entry.name),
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
