"""Lets a data set be used as it was downloaded: as an archive, or as a folder of archives or shards."""

import contextlib
import errno
import filecmp
import functools
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from core.data import history, packed
from core.data.cache import cached_folder, stamp
from core.data.folders import files_in, is_clutter, subfolders, unwrapped
from core.data.split_names import split_in_name
from core.datasets.archive_index import HasLinks, Indexer, name_clash
from core.datasets.archive_members import Archive
from core.datasets.scanning import is_note
from core.errors import UserError, abridge

_log = logging.getLogger(__name__)
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip")
_NOTE_SUFFIXES = (".json", ".md", ".idx")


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
    """A folder in `data.cache_dir` with the contents of the archives that `root` is or holds, or else `root`.

    Args:
        root: An archive; a folder of archives that has no folders; a folder whose train/, val/ or test/ is
            such a one; or a wrapper folder around any of those. What lies beside the archives is linked.
        in_place: The suffixes of files that stay in their archive, to be read with `core.data.packed`.
    """
    contents = _find_contents(root, in_place)
    if not contents.archives:
        return root
    files = [*contents.archives, *contents.others.values()]
    names = [*contents.archives.values(), *contents.others]
    key = stamp(files, repr([names, history.current().is_legacy, sorted(in_place)]))
    if in_place:
        index = functools.partial(_index, contents, in_place)
        with contextlib.suppress(HasLinks):  # Such an archive is unpacked after all.
            return cached_folder(cache_dir, packed.FOLDER_PREFIX + key, index) / packed.TREE
    return cached_folder(cache_dir, f"unpacked-{key}", functools.partial(_unpack, contents, in_place))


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


def _index(contents: _Contents, suffixes: Collection[str], folder: Path) -> None:
    with contextlib.closing(Indexer(folder)) as indexer:
        _unpack(contents, suffixes, indexer.tree, indexer)


def _unpack(
    contents: _Contents, suffixes: Collection[str], tree: Path, indexer: Indexer | None = None
) -> None:
    """Fills the folder `tree`. With an indexer, the examples, which have these suffixes, are not written."""
    first, *later = contents.archives
    described = f"{first} and {len(later):,} more" if later else first
    _log.info("Indexing %s, once." if indexer else "Unpacking %s into the data cache, once.", described)
    for path, split_folder in contents.archives.items():
        archive = Archive(path, split_folder, tree, suffixes if indexer else ())
        with _reading(path):
            if indexer:
                indexer.add(archive)
            else:
                for member in archive.members():
                    archive.extract(member)
        examples = [name for name in archive.replaced if PurePosixPath(name).suffix.lower() in suffixes]
        if examples and path != first:
            raise name_clash("An earlier archive", path, examples[0])
        if examples:  # Any other file of one archive may have been brought up to date, with `tar -u`.
            history.refuse(f"{path} has different files named {abridge(examples)}. Keep one of each.")
        if archive.replaced and path != first:
            names = abridge(archive.replaced)
            history.refuse(f"{path} and an earlier archive have different files named {names}.")
    for name, target in contents.others.items():
        _link(tree / name, target)


def _link(link: Path, target: Path) -> None:
    """Links what lies beside the archives, unless they have a file of that name."""
    if not link.exists():
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(target.resolve())
    elif link.is_file() and not is_note(link.name) and not filecmp.cmp(link, target, shallow=False):
        history.refuse(
            f"{target} differs from the file of that name in an archive beside it.\n"
            "To use it, unpack the archive. To use the archive's, move it away."
        )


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
