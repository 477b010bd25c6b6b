"""Lets a small data set be used as it was downloaded, by unpacking it into the cache."""

import logging
import tarfile
import zipfile
import zlib
from pathlib import Path

from core.data.cache import cached_folder, stamp
from core.data.folders import subfolders
from core.errors import UserError

__all__ = ["MAX_UNPACKED_BYTES", "unpacked"]

_log = logging.getLogger(__name__)
_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip")
MAX_UNPACKED_BYTES = 2**31
"""Beyond this, where an archive is unpacked should be its owner's choice."""


def unpacked(root: Path, cache_dir: str) -> Path:
    """`root`, or if it has archives and no folders, a folder with their contents and its other files."""
    if subfolders(root):
        return root
    files = [path for path in sorted(root.iterdir()) if path.name[0] != "." and path.is_file()]
    archives = [path for path in files if path.name.lower().endswith(_SUFFIXES)]

    def write(folder: Path) -> None:
        for archive in archives:
            _log.info("Unpacking %s into the data cache, once.", archive)
            try:
                _extract(archive, folder)
            except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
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
