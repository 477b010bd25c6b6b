"""Lists the examples under a root, and finds the files beside them that a reader must not pass over."""

import array
import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from core.data import history, packed
from core.data.file_list import FileList
from core.data.folders import composed, walk
from core.data.split_names import split_in_name, words_of
from core.errors import abridge

TEXT_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_TEXT_SUFFIXES = (*TEXT_TABLE_SUFFIXES, ".txt", ".json", ".xml", ".lst", ".list", ".cls", ".yaml")
_BINARY_SUFFIXES = (".mat", ".xlsx", ".xls", ".ods", ".parquet", ".pkl")
_NOTES = ("readme", "license", "licence", "citation", "sample_submission", "samplesubmission")
_MOST_LISTS_READ = 100
_BYTES_READ = 2**20
_PATH_IN_TEXT = re.compile(r"""[^\s,;"'|<>=:\[\]{}]+""")


class Scan(NamedTuple):
    """The N examples under a root, sorted by folder and name.

    Attributes:
        folders: The relative paths of the folders that hold them, and `folder_of` [N] each one's.
        others: The relative paths of all other files.
        is_ignored: Whether `data.ignore` leaves out a relative path.
    """

    files: FileList
    folders: list[str]
    folder_of: np.ndarray
    others: list[str]
    is_ignored: Callable[[str], object]

    def where(self, kept: np.ndarray) -> "Scan":
        """Only the examples for which `kept` [N] is true, and their folders."""
        used, folder_of = np.unique(self.folder_of[kept], return_inverse=True)
        folders = [self.folders[number] for number in used.tolist()]
        return self._replace(files=self.files.where(kept), folders=folders, folder_of=folder_of)


def ignoring(patterns: Iterable[object]) -> Callable[[str], object]:
    """A test of a relative path: whether a shell pattern matches it, or any run of its parts.

    A pattern that starts with "/" matches from the root only.
    """
    starts = [text if text.startswith("/") else f"*/{text}" for text in map(str, patterns)]
    forms = [start.rstrip("/") + ending for start in starts for ending in ("", "/*")]
    if not forms:
        return lambda path: False
    compiled = re.compile("|".join(fnmatch.translate(composed(form)) for form in forms))
    return lambda path: compiled.match(composed(f"/{path}"))


def scan(root: Path, suffixes: Collection[str], ignore: Sequence[object] = ()) -> Scan:
    """Lists the files with these suffixes, without those that match a pattern of `ignore`."""
    is_ignored = ignoring(ignore)
    # Most patterns are of lists, and need not be tried on a million examples.
    of_lists = tuple(set(_TEXT_SUFFIXES) - set(suffixes))
    is_ignored_example = ignoring(pattern for pattern in ignore if not str(pattern).endswith(of_lists))
    others: list[str] = []
    numbers: dict[str, int] = {}
    folder_of = array.array("i")

    def names() -> Iterator[str]:
        for name in walk(root, suffixes, others=others):
            if not is_ignored_example(name):
                folder_of.append(numbers.setdefault(name.rpartition("/")[0], len(numbers)))
                yield name

    files = FileList(root, names())
    relative = (path.removeprefix(f"{root}/") for path in others)
    kept = [path for path in relative if not is_ignored(path)]
    return Scan(files, list(numbers), np.frombuffer(folder_of, np.intc), kept, is_ignored)


def is_note(name: str) -> bool:
    """Whether a file's name says that it gives no labels or splits, as README.md does."""
    return name.lower().startswith(_NOTES)


def check_no_lists(files: FileList, others: Sequence[str]) -> None:
    """Refuses unused files that may give the real labels or splits of `files`.

    Those are lists that name examples or are named for a split, sidecars, and spreadsheets.
    """
    paths = [path for path in map(PurePosixPath, others) if not is_note(path.name)]
    texts = [path for path in paths if path.suffix.lower() in _TEXT_SUFFIXES]
    suspects = [path for path in paths if path.suffix.lower() in _BINARY_SUFFIXES]
    suspects += [path for path in texts if split_in_name(path.stem) or "split" in words_of(path.stem)]
    if texts:
        stems = {name.rpartition("/")[2].rpartition(".")[0] for name in files.names()}
        sidecars = [path for path in texts if stems & {path.stem, PurePosixPath(path.stem).stem}]
        folders = {folder.rpartition("/")[2] for folder in files.folders()}
        suspects += sidecars if len(sidecars) > 1 else []
        for path in texts[:_MOST_LISTS_READ]:
            if _names_examples(files.root / path, stems, folders):
                suspects.append(path)
    if suspects:
        names = sorted(set(map(str, suspects)))
        patterns = ",".join(sorted({f"*{path.suffix}" for path in suspects}))
        history.refuse(
            f"{files.root} has {abridge(names, 6)}, which may give the real labels or splits.\n"
            "If so, write a table from them, as docs/manifests.md shows, and name it in data.table. "
            f"If not, set data.ignore='{patterns}'."
        )


def _names_examples(path: Path, stems: Collection[str], folders: Collection[str]) -> bool:
    """Whether the start of a file names two examples. A bare number may be anything, and is not counted."""
    try:
        with packed.open_file(path) as file:
            start = file.read(_BYTES_READ).replace(b"\0", b"").decode(errors="replace")
    except OSError:
        return True
    named = set()
    for word in set(_PATH_IN_TEXT.findall(start.replace("\\", "/"))):
        mention = PurePosixPath(word)
        stem = mention.name if mention.name in stems else mention.stem
        is_plain_name = mention.suffix[1:].isalpha() or mention.parent.name in folders or not stem.isdecimal()
        if stem in stems and stem not in folders and is_plain_name and not re.fullmatch(r"[\d.]+", word):
            named.add(word)
    return len(named) > 1
