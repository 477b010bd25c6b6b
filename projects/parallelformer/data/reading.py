"""What the readers of all data layouts share: their options, their result, class names and the cache."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, history
from core.data.cache import cached_arrays
from core.datasets.tables import lines
from core.errors import UserError, abridge
from projects.parallelformer.data.conversion import ClipFormat, Converted, Omitted
from projects.parallelformer.data.detection import detect_format
from projects.parallelformer.data.source import Clips, Cropping
from third_party.skeleton_sets import Clip

CLASS_NAMES_FILE = "classes.txt"
Arrays: TypeAlias = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Reading:
    """A reader's settings. `options` are the config's `data`, and `screen` notes what is left out."""

    options: ConfigDict
    clip_format: ClipFormat
    cropping: Cropping
    screen: Screen

    def detecting(self, sample: Sequence[Clip], where: object, documented_axes: str = "") -> "Reading":
        """The same, with what `detect_format` finds out about the clips."""
        clip_format = detect_format(self.clip_format, sample, where, documented_axes)
        cropping = self.cropping._replace(confidences=clip_format.confidences)
        return dataclasses.replace(self, clip_format=clip_format, cropping=cropping)

    def cached(self, name: str, inputs: Iterable[Path], convert: Callable[[], Iterator[Arrays]]) -> Arrays:
        """Memory-mapped arrays of converted clips, built on first use, with `Clips.bounds` as "bounds".

        Args:
            name: Tells apart the collections that come from the same files.
            inputs: The files. A change to one converts the clips again.
            convert: Yields each clip's `cache_rows`, and any further arrays.
        """
        name = f"{name}-{self.clip_format.cache_key}"
        arrays = cached_arrays(self.options.cache_dir, name, inputs, convert)
        return arrays | {"bounds": np.cumsum([0, *arrays.get("length", ())])}


class Found(NamedTuple):
    """A data set's sources by split, its class names, and the format that its clips turned out to have.

    Attributes:
        has_splits: Whether the data names any. If not, every clip is in "train".
        as_stored: The clips were not centred when they were read.
    """

    splits: dict[str, Clips]
    classes: list[str]
    clip_format: ClipFormat
    has_splits: bool = True
    as_stored: bool = False


def action_codes(count: int) -> list[str]:
    """NTU's names for its first classes: A001 and so on."""
    return [f"A{action:03d}" for action in range(1, count + 1)]


def class_names(folder: Path, default: list[str], encoding: str) -> list[str]:
    """The first lines of the folder's classes.txt or, without that file, the default names."""
    path = folder / CLASS_NAMES_FILE
    if not path.exists():
        return default
    names = [name for _, name in lines(path, encoding)]
    if len(names) < len(default):
        raise UserError(
            f"{path} names {len(names)} classes, but the data has {len(default)}. "
            "If its labels count from 1, set data.first_label=1."
        )
    return names[: len(default)]


def cache_rows(clip: Converted) -> Arrays:
    """What one clip appends to the cached arrays."""
    return {
        "frames": clip.frames,
        "length": np.array([len(clip.frames)]),
        "omitted": np.array([clip.omitted]),
    }


def report_omissions(
    screen: Screen, omitted: np.ndarray, name_of: Callable[[int], str], clip_format: ClipFormat
) -> None:
    """Names the clips of which something was left out, and refuses to lose people unasked.

    Args:
        omitted: [n, 4], an `Omitted` for each clip.
        name_of: A row → its clip's name.
    """
    counts = dict(zip(Omitted._fields, omitted.T, strict=True))
    names = {field: list(map(name_of, np.flatnonzero(count).tolist())) for field, count in counts.items()}
    if names["bodies"] and not clip_format.drop_bodies:
        history.refuse(
            f"{len(names['bodies']):,} clips have more bodies than {clip_format.bodies}: "
            f"{abridge(names['bodies'])}.\nSet skeleton.bodies={clip_format.bodies + counts['bodies'].max()} "
            "to keep them all, or skeleton.drop_bodies to keep the first."
        )
    for field, what, advice in (
        ("bodies", "clips' further bodies", ""),
        ("channels", "clips' further channels", "data.channels=xyz keeps the third, and xyc the fourth."),
        ("frames", "clips' empty frames", "The frames on either side are joined."),
        ("tracks", "recordings' stray bodies", "They are brief or misshapen, or come after two actors."),
    ):
        screen.pass_over(what, names[field], advice)
