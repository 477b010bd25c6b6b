"""Converts clips once into the data cache, whichever layout they come from."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen
from core.data.cache import cached_arrays
from core.data.folders import FileList
from core.data.tables import lines
from core.errors import UserError
from projects.parallelformer import configs
from projects.parallelformer.axes import guess_channels, in_order, usual_order
from projects.parallelformer.clip_files import Converted, Omitted, parse_clip, read_array
from projects.parallelformer.clips import Clips
from projects.parallelformer.skeletons import FLAT_LAYOUTS, layout_of

_log = logging.getLogger(__name__)
SAMPLED_CLIPS = 32
Chunk = dict[str, np.ndarray]


class Found(NamedTuple):
    """A set's splits and classes, and what prediction needs to treat a file as these were treated.

    Attributes:
        off_centre: Clips that are not centred are used as they are.
        axes: The `usual_order` of its arrays.
    """

    splits: dict[str, Clips]
    classes: list[str]
    off_centre: bool = False
    axes: str = ""


def action_codes(count: int) -> list[str]:
    """NTU's names for its first classes: A001 and so on."""
    return [f"A{action:03d}" for action in range(1, count + 1)]


def class_names(folder: Path, count: int, default: Callable[[int], list[str]] = action_codes) -> list[str]:
    """The first lines of classes.txt if the folder has one."""
    path = folder / "classes.txt"
    names = [name for _, name in lines(path)] if path.exists() else default(count)
    if len(names) < count:
        raise UserError(f"{path} names {len(names)} classes, but the data has {count}.")
    return names[:count]


def settings_of(config: ConfigDict, usual: str) -> str:
    """What a converted clip depends on."""
    layout = layout_of(config)
    sizes = f"{config.skeleton.bodies}x{layout.joints}-{layout.centre}"
    return f"{sizes}-{config.data.axes}-{usual}-{config.data.channels}"


def settle_channels(config: ConfigDict, sample: Iterable[np.ndarray], *, is_scored: bool = False) -> None:
    """Fills in an empty `data.channels` of this copy of the config.

    Args:
        sample: Some clips [T, M, V, C].
        is_scored: The file says that their third channel is a confidence.
    """
    if config.data.channels:
        return
    skeleton = config.skeleton.name
    config.data.channels, doubt = (
        ("xyc", "") if is_scored else guess_channels(sample, skeleton in FLAT_LAYOUTS)
    )
    if doubt:
        _log.warning("%s Taking %s; data.channels settles it.", doubt, config.data.channels)
    if config.data.channels == "xyc" and skeleton not in (*FLAT_LAYOUTS, "custom"):
        _log.warning(
            "These are 2-D joints, but skeleton.name=%s is a depth camera's. Pose estimators give %s.",
            *(skeleton, ", ".join(FLAT_LAYOUTS)),
        )


def settle(config: ConfigDict, sample: Sequence[np.ndarray], where: Path, documented: str = "") -> str:
    """`settle_channels`, from some arrays as they are stored. Returns their `usual_order`."""
    joints = layout_of(config).joints
    unsettled = (array.shape for array in sample if array.ndim != len(config.data.axes))
    usual = usual_order(unsettled, joints, where, documented)
    clips = []
    for array in sample:
        with contextlib.suppress(UserError):  # It is reported, or skipped, when it is converted.
            clips.append(in_order(array, joints, "", config.data.axes, usual))
    settle_channels(config, clips)
    return usual


def sample_arrays(root: Path, names: Sequence[str]) -> list[np.ndarray]:
    """Evenly spaced ones of the .npy files. The other formats have one order, and depths."""
    arrays = [name for name in names if name.lower().endswith(".npy")]
    sample = []
    for name in arrays[:: max(1, len(arrays) // SAMPLED_CLIPS)]:
        with contextlib.suppress(UserError):  # It is reported, or skipped, when it is converted.
            sample.append(read_array(root / name))
    return sample


def readable(config: ConfigDict, root: Path, names: list[str], screen: Screen, usual: str = "") -> list[str]:
    """The files that `data.skip_corrupt` keeps."""
    kind = f"clips-{settings_of(config, usual)}"
    intact = screen.files(kind, FileList(root, names), lambda path: parse_clip(path, config, usual))
    return list(itertools.compress(names, intact))


def as_chunk(clip: Converted) -> Chunk:
    """A clip's rows of the cached arrays."""
    return {
        "frames": clip.frames,
        "length": np.array([len(clip.frames)]),
        "omitted": np.array([clip.omitted]),
    }


def stored(
    config: ConfigDict, name: str, usual: str, inputs: Iterable[Path], chunks: Callable[[], Iterator[Chunk]]
) -> Chunk:
    """The cached arrays of chunks that each have `as_chunk`'s entries, with the clips' "bounds" added."""
    arrays = cached_arrays(config.data.cache_dir, f"{name}-{settings_of(config, usual)}", inputs, chunks)
    return arrays | {"bounds": np.cumsum([0, *arrays.get("length", ())])}


def note_omissions(
    config: ConfigDict, omitted: np.ndarray, name: Callable[[int], str], screen: Screen
) -> None:
    """Counts and names the clips of which something is left out. `omitted` has an `Omitted` in each row."""
    counts = dict(zip(Omitted._fields, omitted.T, strict=True))
    enough = config.skeleton.bodies + counts["bodies"].max()
    kinds = {
        "bodies": ("clips' further bodies", f"Set skeleton.bodies={enough} to keep them."),
        "channels": ("clips' further channels", "data.channels=xyz keeps the third, and xyc the fourth."),
        "frames": ("clips' empty frames", "The frames on either side are joined."),
        "tracks": (
            "recordings' stray bodies",
            "They are brief or misshapen, or there are two actors already.",
        ),
    }
    for field, (what, advice) in kinds.items():
        screen.pass_over(what, map(name, np.flatnonzero(counts[field]).tolist()), advice)


def from_files(
    config: ConfigDict,
    files: FileList,
    labels: np.ndarray,
    splits: dict[str, np.ndarray],
    screen: Screen,
    usual: str = "",
) -> dict[str, Clips]:
    """A source for each split's rows among the files."""

    def chunks() -> Iterator[Chunk]:
        _log.info("Converting %s clips, once.", f"{len(files):,}")
        return (as_chunk(parse_clip(file, config, usual)) for file in files)

    arrays = stored(config, "clips", usual, files, chunks)
    every = Clips(
        arrays["frames"], arrays["bounds"], labels, files, np.arange(len(files)), configs.cropping(config)
    )
    note_omissions(config, arrays["omitted"], every.name, screen)
    return {split: every.only(rows) for split, rows in splits.items()}
