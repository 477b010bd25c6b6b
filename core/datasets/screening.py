"""Keeps account of what a reader leaves out: corrupt files under `data.skip_corrupt`, and anything else."""

import contextvars
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from ml_collections import ConfigDict

from core.data.cache import cached_folder, stamp
from core.data.file_list import FileList
from core.data.source import Data, Source
from core.datasets import leaks
from core.errors import CorruptFile, abridge
from core.spec import Spec

_log = logging.getLogger(__name__)
_AT_ONCE = 4096
T = TypeVar("T")


class Screen:
    """Finds the unreadable examples before training, if the config asks for that; otherwise it reads nothing.

    The data set is then the same for every process and after every resume. The findings are cached.

    Attributes:
        skipped: What was wrong with each example that has been left out.
        passed_over: The names that `pass_over` was given, by what they are.
        layout: For the reader to say, in a few words, how the data is laid out.
        benchmark: For the reader to say that these are a named benchmark's published splits.
        environments: The names of the files' environments, by path, which `read_manifest` notes.
    """

    def __init__(self, config: ConfigDict) -> None:
        self._options = config.data
        self.skipped: list[str] = []
        self.passed_over: dict[str, list[str]] = {}
        self.layout = ""
        self.benchmark = False
        self.environments: dict[str, str] = {}
        self._has_separated = False

    def pass_over(self, what: str, names: Iterable[str], advice: str = "") -> None:
        """Logs what a reader does not use, and notes it for the run's summary.

        Args:
            what: Words that follow their number, such as "files that are no images".
            names: The name of each. One that has been noted before is not counted again.
            advice: A sentence that names the key which would keep them, if there is one.
        """
        known = set(self.passed_over.get(what, ()))
        new = [name for name in dict.fromkeys(names) if name not in known]
        if new:
            self.passed_over.setdefault(what, []).extend(new)
            message = f"Passed over {len(new):,} {what}: {abridge(new)}. {advice}"
            _log.warning("%s", message.rstrip())

    def separate(self, splits: Mapping[str, Source]) -> dict[str, Source]:
        """The splits that the data came with, without leaks between them: see `core.datasets.leaks`.

        Call it before holding examples out or counting them. A benchmark's splits stay as they are.
        """
        self._has_separated = True
        overlap = "any" if self.benchmark else self._options.overlap
        return leaks.separated(splits, overlap, self._options.cache_dir, self.pass_over)

    def data(self, splits: Mapping[str, Source], spec: Spec, generated: str = "") -> Data:
        """The splits and the spec, with what has been noted here."""
        notes = (self.skipped, generated, self.passed_over, self.layout, self.benchmark)
        return Data(splits, spec, *notes, is_separated=self._has_separated)

    def files(
        self, kind: str, files: Sequence[Path] | FileList, read: Callable[[Path], object]
    ) -> np.ndarray:
        """A boolean mask [N] of the files to keep. Without `data.skip_corrupt`, that is all of them.

        Args:
            kind: What the files are, such as "images", and after a "-" any settings that `read` depends on.
            files: The N files.
            read: Reads one, and raises `CorruptFile` if it cannot.
        """
        return self.records(kind, files, len(files), lambda index: read(files[index]))

    def records(
        self, kind: str, files: Iterable[Path], count: int, read: Callable[[int], object]
    ) -> np.ndarray:
        """The same mask [count], for numbered records that `read(index)` takes out of `files`."""
        intact = np.ones(count, bool)
        if not self._options.skip_corrupt or count == 0:
            return intact

        def write(folder: Path) -> None:
            noun = kind.partition("-")[0]
            _log.info("Looking for corrupt files among %s %s, once.", f"{count:,}", noun)
            problems = dict(_problems(count, read, self._options.workers))
            if len(problems) == count:  # That is a mistake in the config rather than in the files.
                raise CorruptFile(problems[0])
            (folder / "problems.json").write_text(json.dumps(problems))

        folder = cached_folder(self._options.cache_dir, f"screened-{kind}-{stamp(files)}", write)
        known = set(self.skipped)
        for index, problem in json.loads((folder / "problems.json").read_text()).items():
            intact[int(index)] = False
            if problem not in known:
                _log.warning("Skipped: %s", problem)
                self.skipped.append(problem)
        return intact


def _problems(count: int, read: Callable[[int], object], workers: int) -> Iterator[tuple[int, str]]:
    """The index and the error message of each record that is corrupt."""
    context = contextvars.copy_context()  # A new thread would not know the run's history.

    def problem(index: int) -> str:
        try:
            context.copy().run(read, index)
        except CorruptFile as error:
            return str(error)
        return ""

    with ThreadPoolExecutor(max(1, workers)) as pool:
        for start in range(0, count, _AT_ONCE):
            indices = range(start, min(count, start + _AT_ONCE))
            for index, message in zip(indices, pool.map(problem, indices), strict=True):
                if message:
                    yield index, message


def read_each(
    config: ConfigDict, files: Iterable[Path], read: Callable[[Path], T]
) -> Iterator[tuple[Path, T]]:
    """Each file with what `read` makes of it. Under `data.skip_corrupt`, a corrupt one is only a warning."""
    for file in files:
        try:
            content = read(file)
        except CorruptFile as error:
            if not config.data.skip_corrupt:
                raise
            _log.warning("Skipped: %s", error)
        else:
            yield file, content
