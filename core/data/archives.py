"""Lets a small data set be used as it was downloaded, by unpacking it into the cache."""

import errno
import logging
import tarfile
import zipfile
from pathlib import Path
from typing import Any

from core.data.cache import cached_folder, stamp
from core.data.folders import files_in, subfolders
from core.errors import UserError
from core.limits import check_expansion

_log = logging.getLogger(__name__)
_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip")
MAX_UNPACKED_BYTES = 2**31
"""Beyond this, where an archive is unpacked should be its owner's choice."""


def is_archive(path: Path) -> bool:
    """Whether this is a file with the name of a tar or zip archive."""
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def unpacked(root: Path, cache_dir: str) -> Path:
    """A folder with the contents of an archive, or of a folder that has archives and no folders; else `root`.

    A folder's other files appear there too. A lone folder around such a one is looked into.
    """
    inner = root
    if root.is_dir() and len(names := subfolders(root)) == 1 and not files_in(root, "*"):
        inner = root / names[0]
    files = [root] if root.is_file() else [] if subfolders(inner) else files_in(inner, "*")
    archives = list(filter(is_archive, files))

    def write(folder: Path) -> None:
        for archive in archives:
            _log.info("Unpacking %s into the data cache, once.", archive)
            try:
                _extract(archive, folder)
            except UserError:
                raise
            except Exception as error:  # A damaged archive can raise nearly anything.
                if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise UserError(f"Cannot unpack {archive}: {error}.") from error
        for path in files:
            if path not in archives and not (folder / path.name).exists():
                (folder / path.name).symlink_to(path.resolve())

    return cached_folder(cache_dir, f"unpacked-{stamp(files)}", write) if archives else root


def _extract(archive: Path, folder: Path) -> None:
    total = 0

    def admit(name: str, size: int) -> None:
        nonlocal total
        total += max(size, 4096)
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{archive} has an entry that points outside its folder: {name}.")
        check_expansion(archive, total)
        if total > MAX_UNPACKED_BYTES:
            raise UserError(
                f"{archive} holds over 2 GiB. Unpack it yourself, and point data.root at the result."
            )

    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as packed:
            for entry in packed.infolist():
                admit(entry.filename, entry.file_size)
            packed.extractall(folder)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            admit(member.name, member.size)
            tar.extract(member, folder, filter="data")
        # tarfile takes a damaged or missing header for the end, and stops short of any checksum.
        stream: Any = tar.fileobj
        stream.seek(tar.offset)
        if (ending := stream.read(2**20)).strip(b"\0") or not ending:
            raise EOFError("it is damaged or cut short")
