"""Lets a data set be used as it was downloaded: as an archive, or as a folder of archives or shards."""

import collections
import contextlib
import errno
import functools
import hashlib
import logging
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from core.data import packed
from core.data.cache import cached_folder, stamp
from core.data.folders import files_in, is_clutter, split_in_name, subfolders, unwrapped
from core.data.indexing import HasLinks, Indexer
from core.data.members import Member, members_of
from core.errors import UserError
from core.limits import check_expansion

_log = logging.getLogger(__name__)
_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip")
_NOTES = (".json", ".md", ".idx")
_BLOCK = 4096


def is_archive(path: Path) -> bool:
    """Whether this is a file with the name of a tar or zip archive."""
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def holds_only_archives(folder: Path) -> bool:
    """Whether this is a folder of archives, with nothing beside them but notes such as an _info.json."""
    if not folder.is_dir():
        return False
    entries = (path for path in folder.iterdir() if not is_clutter(path.name) and path.suffix not in _NOTES)
    first = next(entries, None)
    return first is not None and is_archive(first) and all(map(is_archive, entries))


def unpacked(root: Path, cache_dir: str, in_place: Collection[str] = ()) -> Path:
    """A folder with the contents of the archives that `root` is or holds. If there are none, `root`.

    Those are the archives of a folder that has no folders, or of its train/, val/ and test/ if they have
    none. What lies beside them appears there too. A lone folder around such a one is looked into.

    Args:
        in_place: The suffixes of files that stay in their archive, to be read with `core.data.packed`.
    """
    archives, others = _contents(root, in_place)
    if not archives:
        return root
    inputs = stamp([*archives, *others.values()]) + repr([*archives.values(), *others])

    def link_others(folder: Path) -> None:
        for name, path in others.items():
            if not (folder / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).symlink_to(path.resolve())

    def index(folder: Path) -> None:
        _log.info("Indexing %s, once.", _described(archives))
        with contextlib.closing(Indexer(folder, in_place)) as indexer:
            for archive, prefix in archives.items():
                with _reading(archive):
                    members = _checked(archive, folder, in_place)
                    indexer.add(archive, members, _prefixes(archive, prefix, folder, in_place))
        link_others(indexer.tree)

    def unpack(folder: Path) -> None:
        _log.info("Unpacking %s into the data cache, once.", _described(archives))
        for archive, prefix in archives.items():
            prefix_of = _prefixes(archive, prefix, folder, ())
            with _reading(archive):
                for member in _checked(archive, folder, ()):
                    name = PurePosixPath(member.name).as_posix() + "/" * member.is_folder
                    member.extract(folder / prefix_of(name))
        link_others(folder)

    if in_place:
        with contextlib.suppress(HasLinks):
            name = packed.FOLDER_PREFIX + _short_hash(inputs + repr(sorted(in_place)))
            return cached_folder(cache_dir, name, index) / packed.TREE
    return cached_folder(cache_dir, f"unpacked-{_short_hash(inputs)}", unpack)


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _described(archives: Collection[Path]) -> str:
    first = next(iter(archives))
    return str(first) if len(archives) == 1 else f"{first} and {len(archives) - 1:,} more"


def _contents(root: Path, examples: Collection[str]) -> tuple[dict[Path, str], dict[str, Path]]:
    """The archives, each with the folder that it stands for or ""; and whatever lies beside them, by name."""
    if root.is_file():
        return {root: ""}, {}
    root = unwrapped(root, lambda inner: not files_in(inner.parent, "*"))[-1]
    names = subfolders(root)
    archives: dict[Path, str] = {}
    others = {path.name: path for path in files_in(root, "*")} | {name: root / name for name in names}
    if not names:
        found = list(filter(is_archive, others.values()))
        splits = {path: split_in_name(path.name) or "" for path in found}
        archives = splits if len(set(splits.values())) > 1 else dict.fromkeys(found, "")
    for name in filter(split_in_name, names):
        files = [] if subfolders(root / name) else files_in(root / name, "*")
        if any(map(is_archive, files)) and not any(path.suffix.lower() in examples for path in files):
            archives |= dict.fromkeys(filter(is_archive, files), name)
            others |= {f"{name}/{path.name}": path for path in files}
            del others[name]
    return archives, {name: path for name, path in others.items() if path not in archives}


def _prefixes(archive: Path, prefix: str, folder: Path, in_place: Collection[str]) -> Callable[[str], str]:
    """A member's name → the folder that it goes under, so that each archive keeps its split.

    There is none for a member that names the split itself, as train/cat/1.jpg or train.csv does in train.zip.
    """
    # This reads the archive once more, so only when a folder is named like the split.
    classes = functools.cache(lambda: _class_folders(_checked(archive, folder, in_place)))

    def prefix_of(member: str) -> str:
        if not prefix or archive.parent.name == prefix:
            return prefix
        *folders, file = member.split("/")
        if not folders:
            return "" if file.partition(".")[0] == archive.name.partition(".")[0] else prefix
        depths = (depth for depth, name in enumerate(folders, 1) if split_in_name(name) == prefix)
        names_split = any("/".join(folders[:depth]) not in classes() for depth in depths)
        return "" if names_split else prefix

    return prefix_of


def _class_folders(members: Iterable[Member]) -> set[str]:
    """The folders with files of one kind that lie side by side, as bus/ and train/ do, and are not splits."""
    neighbours = collections.defaultdict(set)
    for member in members:
        path = PurePosixPath(member.name)
        if not member.is_folder and len(path.parts) > 1 and not any(map(is_clutter, path.parts)):
            neighbours[path.parent.parent, path.suffix.lower()].add(path.parent)
    classes = (found for found in neighbours.values() if not all(split_in_name(x.name) for x in found))
    return {folder.as_posix() for found in classes for folder in found}


@contextlib.contextmanager
def _reading(archive: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, HasLinks):
        raise
    except Exception as error:  # A damaged archive can raise nearly anything.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(f"Cannot unpack {archive}: {error}.") from error


def _checked(archive: Path, folder: Path, in_place: Collection[str]) -> Iterator[Member]:
    """The members, as long as they stay inside the folder and fit on its disk."""
    free = shutil.disk_usage(folder).free
    claimed = written = 0
    for member in members_of(archive):
        path = PurePosixPath(member.name)
        if path.is_absolute() or ".." in path.parts:
            raise UserError(f"{archive} has an entry that points outside its folder: {member.name}.")
        claimed += max(member.size, _BLOCK)
        check_expansion(archive, claimed)
        if not (member.place and path.suffix.lower() in in_place):
            written += member.size
        if written > free:
            raise UserError(
                f"Unpacking {archive} takes more than the {free / 2**30:.1f} GiB that the data cache has "
                "free. Set data.cache_dir to a larger disk."
            )
        yield member
