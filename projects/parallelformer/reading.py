"""What the readers of all data layouts share: their options, their result, class names and the cache."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from core.data import Screen
from core.data.cache import cached_arrays
from core.data.tables import lines
from core.errors import UserError
from projects.parallelformer.clips import Clips, Cropping
from projects.parallelformer.conversion import ClipFormat, Converted, Omitted

CLASS_NAMES_FILE = "classes.txt"
Arrays: TypeAlias = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Reading:
    """The options of a data set's reader.

    Attributes:
        screen: Keeps account of what is left out.
        dataset, split, parts, first_label, cache_dir, skip_corrupt: The config's `data` keys of these names.
    """

    clip_format: ClipFormat
    cropping: Cropping
    screen: Screen
    dataset: str
    split: str
    parts: Sequence[str]
    first_label: int
    cache_dir: str
    skip_corrupt: bool

    def with_format(self, clip_format: ClipFormat) -> "Reading":
        """The same options, with what has been detected about the clips."""
        cropping = self.cropping._replace(confidences=clip_format.confidences)
        return dataclasses.replace(self, clip_format=clip_format, cropping=cropping)


class Found(NamedTuple):
    """A data set's sources by split, its class names, and the format that its clips turned out to have.

    Attributes:
        as_stored: The clips were not centred when they were read.
    """

    splits: dict[str, Clips]
    classes: list[str]
    clip_format: ClipFormat
    as_stored: bool = False


def action_codes(count: int) -> list[str]:
    """NTU's names for its first classes: A001 and so on."""
    return [f"A{action:03d}" for action in range(1, count + 1)]


def class_names(folder: Path, default: list[str]) -> list[str]:
    """The first lines of the folder's classes.txt or, without that file, the default names."""
    path = folder / CLASS_NAMES_FILE
    if not path.exists():
        return default
    names = [name for _, name in lines(path)]
    if len(names) < len(default):
        raise UserError(
            f"{path} names {len(names)} classes, but the data has {len(default)}. "
            "If its labels count from 1, set data.first_label=1."
        )
    return names[: len(default)]


def class_count(splits: dict[str, Clips]) -> int:
    """One more than the largest label."""
    return 1 + max(int(clips.labels.max()) for clips in splits.values())


def cache_rows(clip: Converted) -> Arrays:
    """What one clip appends to the cached arrays."""
    return {
        "frames": clip.frames,
        "length": np.array([len(clip.frames)]),
        "omitted": np.array([clip.omitted]),
    }


def cached_clips(
    reading: Reading, name: str, inputs: Iterable[Path], convert_all: Callable[[], Iterator[Arrays]]
) -> Arrays:
    """Memory-mapped arrays of converted clips, built on first use, with their `Clips.bounds` as "bounds".

    Args:
        name: Tells apart the collections that come from the same files.
        inputs: The files. A change to one converts the clips again.
        convert_all: Yields each clip's `cache_rows`, and any further arrays.
    """
    arrays = cached_arrays(reading.cache_dir, f"{name}-{reading.clip_format.cache_key}", inputs, convert_all)
    lengths = arrays.get("length", ())
    return arrays | {"bounds": np.cumsum([0, *lengths])}


def report_omissions(screen: Screen, omitted: np.ndarray, name_of: Callable[[int], str], bodies: int) -> None:
    """Counts and names the clips of which something was left out.

    Args:
        omitted: [n, 4], an `Omitted` for each clip.
        name_of: A row → its clip's name.
        bodies: `skeleton.bodies`.
    """
    counts = dict(zip(Omitted._fields, omitted.T, strict=True))

    def report(field: str, what: str, advice: str) -> None:
        screen.pass_over(what, [name_of(row) for row in np.flatnonzero(counts[field]).tolist()], advice)

    most_bodies = bodies + counts["bodies"].max()
    report("bodies", "clips' further bodies", f"Set skeleton.bodies={most_bodies} to keep them.")
    report("channels", "clips' further channels", "data.channels=xyz keeps the third, and xyc the fourth.")
    report("frames", "clips' empty frames", "The frames on either side are joined.")
    report(
        "tracks", "recordings' stray bodies", "They are brief or misshapen, or there are two actors already."
    )
