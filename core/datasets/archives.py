"""Lets a data set be used as it was downloaded: as an archive, or as a folder of archives or shards."""

import collections
import contextlib
import dataclasses
import errno
import functools
import hashlib
import logging
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from core.data import history, packed
from core.data.cache import cached_folder, checksum_of, stamp
from core.data.folders import files_in, is_clutter, subfolders, unwrapped
from core.data.split_names import split_in_name
from core.datasets.archive_index import HasLinks, Indexer, name_clash
from core.datasets.archive_members import Member, members_of
from core.errors import UserError, abridge
from core.limits import check_expansion

_log = logging.getLogger(__name__)
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip")
_NOTE_SUFFIXES = (".json", ".md", ".idx")
_DISK_BLOCK_BYTES = 4096


class _Contents(NamedTuple):
    """What a root holds.

    Attributes:
        archives: Each archive, with the split folder that it stands for, or "".
        others: The files and folders beside them, by the relative paths that they get in the cache.
    """

    archives: dict[Path, str]
    others: dict[str, Path]


def is_archive(path: Path) -> bool:
    """Whether this is a file with the name of a tar or zip archive."""
    return path.name.lower().endswith(_ARCHIVE_SUFFIXES) and path.is_file()


def holds_only_archives(folder: Path) -> bool:
    """Whether this is a folder of archives, with nothing beside them but notes such as an _info.json."""
    paths = folder.iterdir() if folder.is_dir() else ()
    kept = [path for path in paths if not is_clutter(path.name) and path.suffix not in _NOTE_SUFFIXES]
    return bool(kept) and all(map(is_archive, kept))


def unpacked(root: Path, cache_dir: str, in_place: Collection[str] = ()) -> Path:
    """A folder in the cache with the contents of the archives that `root` is or holds, or else `root`.

    Args:
        root: An archive; a folder of archives that has no folders; a folder whose train/, val/ or test/ is
            such a one; or a wrapper folder around any of those. What lies beside the archives is linked.
        cache_dir: `data.cache_dir`.
        in_place: The suffixes of files that stay in their archive, to be read with `core.data.packed`.
    """
    contents = _find_contents(root, in_place)
    if not contents.archives:
        return root
    files = [*contents.archives, *contents.others.values()]
    names = [*contents.archives.values(), *contents.others]
    cache_key = stamp(files) + repr([names, history.current().is_legacy])
    if in_place:
        name = packed.FOLDER_PREFIX + _short_hash(cache_key + repr(sorted(in_place)))
        with contextlib.suppress(HasLinks):  # Such an archive is unpacked after all.
            return cached_folder(cache_dir, name, functools.partial(_index, contents, in_place)) / packed.TREE
    name = f"unpacked-{_short_hash(cache_key)}"
    return cached_folder(cache_dir, name, functools.partial(_unpack, contents, in_place))


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _find_contents(root: Path, example_suffixes: Collection[str]) -> _Contents:
    if root.is_file():
        return _Contents({root: ""}, {})
    root = unwrapped(root, lambda inner: not files_in(inner.parent, "*"))[-1]
    folders = subfolders(root)
    files = files_in(root, "*")
    others = {path.name: path for path in files} | {name: root / name for name in folders}
    archives = {} if folders else _splits_by_name([path for path in files if is_archive(path)])
    for name in folders:
        if not split_in_name(name) or subfolders(root / name):
            continue
        inner_files = files_in(root / name, "*")
        inner_archives = [path for path in inner_files if is_archive(path)]
        has_loose_examples = any(path.suffix.lower() in example_suffixes for path in inner_files)
        if inner_archives and not has_loose_examples:
            archives |= dict.fromkeys(inner_archives, name)
            others |= {f"{name}/{path.name}": path for path in inner_files}
            del others[name]
    return _Contents(archives, {name: path for name, path in others.items() if path not in archives})


def _splits_by_name(archives: list[Path]) -> dict[Path, str]:
    """The folder of each archive's split. If all names agree, the archives are simply parts of one set."""
    splits = {path: split_in_name(path.name) or "" for path in archives}
    if len(set(splits.values())) < 2:
        return dict.fromkeys(archives, "")
    if history.current().is_legacy:
        return splits
    # Any third group gets a folder of its own, which the reader then asks about.
    return {path: split or re.sub(r"[\W\d_]*\..*", "", path.name) for path, split in splits.items()}


def _index(contents: _Contents, in_place: Collection[str], folder: Path) -> None:
    _log.info("Indexing %s, once.", _described(contents.archives))
    with contextlib.closing(Indexer(folder, in_place)) as indexer:
        for archive, split_folder in contents.archives.items():
            read_members = functools.partial(_checked_members, archive, folder, in_place)
            placer = _SplitPlacer(archive, split_folder, read_members)
            with _reading(archive):
                indexer.add(archive, read_members(), placer.prefix_of)
    _link(contents.others, indexer.tree)


def _unpack(contents: _Contents, example_suffixes: Collection[str], folder: Path) -> None:
    _log.info("Unpacking %s into the data cache, once.", _described(contents.archives))
    for number, (archive, split_folder) in enumerate(contents.archives.items()):
        read_members = functools.partial(_checked_members, archive, folder, ())
        placer = _SplitPlacer(archive, split_folder, read_members)
        replaced = []
        with _reading(archive):
            for member in read_members():
                name = PurePosixPath(member.name).as_posix()
                destination = folder / placer.prefix_of(f"{name}/" if member.is_folder else name)
                if _extract(member, destination) and number > 0:
                    replaced.append(name)
        for name in replaced:
            if PurePosixPath(name).suffix.lower() in example_suffixes:
                raise name_clash("An earlier archive", archive, name)
        if replaced:
            history.refuse(
                f"{archive} and an earlier archive have different files named {abridge(replaced)}."
            )
    _link(contents.others, folder)


def _extract(member: Member, destination: Path) -> bool:
    """Writes a member under a folder. Returns whether that replaced a file with other content."""
    path = destination / member.name
    before = checksum_of(path) if path.is_file() else None
    member.extract(destination)
    is_visible = not any(map(is_clutter, PurePosixPath(member.name).parts))
    return before is not None and is_visible and checksum_of(path) != before


def _link(targets: dict[str, Path], folder: Path) -> None:
    for name, target in targets.items():
        link = folder / name
        if not link.exists():
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(target.resolve())


def _described(archives: Collection[Path]) -> str:
    first = next(iter(archives))
    return str(first) if len(archives) == 1 else f"{first} and {len(archives) - 1:,} more"


@contextlib.contextmanager
def _reading(archive: Path) -> Iterator[None]:
    """Reports any failure as damage to the archive, except for a full disk."""
    try:
        yield
    except (UserError, HasLinks):
        raise
    except Exception as error:  # A damaged archive can raise nearly anything.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(f"Cannot unpack {archive}: {error}.") from error


def _checked_members(archive: Path, folder: Path, in_place: Collection[str]) -> Iterator[Member]:
    """The members, as long as they stay inside `folder` and those that are written fit on its disk."""
    free_bytes = shutil.disk_usage(folder).free
    claimed_bytes = 0
    written_bytes = 0
    for member in members_of(archive):
        path = PurePosixPath(member.name)
        if path.is_absolute() or ".." in path.parts:
            raise UserError(f"{archive} has an entry that points outside its folder: {member.name}.")
        claimed_bytes += max(member.size, _DISK_BLOCK_BYTES)
        check_expansion(archive, claimed_bytes)
        stays_in_archive = member.place is not None and path.suffix.lower() in in_place
        if not stays_in_archive:
            written_bytes += member.size
        if written_bytes > free_bytes:
            raise UserError(
                f"Unpacking {archive} takes more than the {free_bytes / 2**30:.1f} GiB that the data cache "
                "has free. Set data.cache_dir to a larger disk."
            )
        yield member


@dataclasses.dataclass
class _SplitPlacer:
    """Says under which folder each member of one archive goes.

    train.zip's cat/1.jpg goes under train/. Its train/cat/1.jpg and train.csv name the split themselves, and
    so stay as they are.

    Attributes:
        split_folder: The folder that the archive stands for, or "" if it stands for no split.
        read_members: Lists the archive again. It is called at most once, and only if a member's folder is
            named like the split.
    """

    archive: Path
    split_folder: str
    read_members: Callable[[], Iterable[Member]]

    def prefix_of(self, member: str) -> str:
        """The folder for the member of this name, or "" for none. A folder's name ends with "/"."""
        if not self.split_folder or self.archive.parent.name == self.split_folder:
            return self.split_folder
        return "" if self._names_its_split(member) else self.split_folder

    def _names_its_split(self, member: str) -> bool:
        *folders, file = member.split("/")
        if not folders:
            return file.partition(".")[0] == self.archive.name.partition(".")[0]
        for depth, name in enumerate(folders, 1):
            is_named_like_split = (split_in_name(name) or name) == self.split_folder
            if is_named_like_split and "/".join(folders[:depth]) not in self._class_folders:
                return True
        return False

    @functools.cached_property
    def _class_folders(self) -> set[str]:
        """Sibling folders with files of one suffix, as bus/ and train/ are, unless all are splits."""
        siblings = collections.defaultdict(set)
        for member in self.read_members():
            path = PurePosixPath(member.name)
            if not member.is_folder and len(path.parts) > 1 and not any(map(is_clutter, path.parts)):
                siblings[path.parent.parent, path.suffix.lower()].add(path.parent)
        found: set[str] = set()
        for folders in siblings.values():
            if not all(split_in_name(folder.name) for folder in folders):
                found.update(folder.as_posix() for folder in folders)
        return found
