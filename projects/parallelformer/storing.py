"""Converts clips once into the data cache, whichever layout they come from."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen
from core.data.cache import cached_arrays
from core.data.folders import FileList
from core.data.tables import lines
from core.errors import CorruptFile, UserError
from projects.parallelformer import configs
from projects.parallelformer.axes import guess_channels
from projects.parallelformer.clip_files import Converted, parse_clip, read_clip, read_joints
from projects.parallelformer.clips import Clips
from projects.parallelformer.skeletons import FLAT_LAYOUTS, layout_of

_log = logging.getLogger(__name__)
SAMPLED_CLIPS = 32
Chunk = dict[str, np.ndarray]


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


def settings_of(config: ConfigDict) -> str:
    """What a converted clip depends on."""
    layout = layout_of(config)
    return (
        f"{config.skeleton.bodies}x{layout.joints}-{layout.centre}-{config.data.axes}-{config.data.channels}"
    )


def settle_channels(config: ConfigDict, sample: Iterable[np.ndarray]) -> None:
    """Fills in an empty `data.channels` of this copy of the config, from some clips [T, M, V, C]."""
    if config.data.channels:
        return
    config.data.channels, is_certain = guess_channels(sample, config.skeleton.name in FLAT_LAYOUTS)
    if not is_certain:
        _log.warning(
            "The third channel lies between 0 and 1, so it may be a depth "
            "(data.channels=xyz) or a confidence "
            "(data.channels=xyc). Taking %s.",
            config.data.channels,
        )


def _sample(config: ConfigDict, files: FileList) -> Iterator[np.ndarray]:
    for place in range(0, len(files), max(1, len(files) // SAMPLED_CLIPS)):
        try:
            if files[place].suffix.lower() == ".npy":  # The other formats have depths.
                yield read_joints(files[place], config)
        except CorruptFile:  # It is reported, or skipped, when it is converted.
            continue


def readable(config: ConfigDict, root: Path, names: list[str], screen: Screen) -> list[str]:
    """The files that `data.skip_corrupt` keeps. This settles the channels too."""
    files = FileList(root, names)
    settle_channels(config, _sample(config, files))
    intact = screen.files(f"clips-{settings_of(config)}", files, lambda path: read_clip(path, config))
    return list(itertools.compress(names, intact))


def as_chunk(clip: Converted) -> Chunk:
    """A clip's rows of the cached arrays."""
    return {
        "frames": clip.frames,
        "length": np.array([len(clip.frames)]),
        "dropped": np.array([clip.dropped_bodies]),
    }


def stored(
    config: ConfigDict, name: str, inputs: Iterable[Path], chunks: Callable[[], Iterator[Chunk]]
) -> Chunk:
    """The cached arrays of chunks that each have `as_chunk`'s entries, with the clips' "bounds" added."""
    arrays = cached_arrays(config.data.cache_dir, f"{name}-{settings_of(config)}", inputs, chunks)
    return arrays | {"bounds": np.cumsum([0, *arrays.get("length", ())])}


def note_dropped_bodies(
    config: ConfigDict, arrays: Chunk, name: Callable[[int], object], screen: Screen
) -> None:
    """Counts and names the clips that have more bodies than the config has room for."""
    if len(crowded := np.flatnonzero(arrays["dropped"])):
        advice = f"Set skeleton.bodies={config.skeleton.bodies + arrays['dropped'].max()} to keep them."
        screen.pass_over("clips' further bodies", (str(name(row)) for row in crowded.tolist()), advice)


def from_files(
    config: ConfigDict,
    root: Path,
    names: Sequence[str],
    labels: np.ndarray,
    splits: dict[str, np.ndarray],
    screen: Screen,
) -> dict[str, Clips]:
    """A source for each split's rows among the files."""
    files, cropping = FileList(root, names), configs.cropping(config)

    def chunks() -> Iterator[Chunk]:
        _log.info("Converting %s clips, once.", f"{len(files):,}")
        return (as_chunk(parse_clip(file, config)) for file in files)

    arrays = stored(config, "clips", files, chunks)
    note_dropped_bodies(config, arrays, files.__getitem__, screen)
    return {
        x: Clips(arrays["frames"], arrays["bounds"], labels, files, rows, cropping)
        for x, rows in splits.items()
    }
