"""Finds and opens the files that hold many clips: NTU's .npz, ST-GCN's arrays and PYSKL's pickles."""

from collections.abc import Collection, Iterator
from pathlib import Path

from ml_collections import ConfigDict

from core.data.folders import descend, files_in, walk
from core.data.packed import exists, is_folder, origin
from projects.parallelformer.axes import in_order
from projects.parallelformer.clip_files import Converted, convert
from projects.parallelformer.skeletons import layout_of
from third_party import ntu, skeleton_sets
from third_party.skeleton_sets import Clip

SET_SUFFIXES = (".npz", ".pkl", ".pickle")
"""Those of files that always hold a whole set."""


def set_files(folder: Path) -> list[Path]:
    """Such files in a folder, without ST-GCN's labels."""
    arrays = [array for array, _ in skeleton_sets.find_stgcn(folder).values()]
    return [*files_in(folder, "*.npz"), *arrays, *skeleton_sets.find_pickles(folder)]


def has_clip_files(folder: Path, suffixes: Collection[str]) -> bool:
    """Whether any file at any depth is one clip, and not an array of ST-GCN's."""
    return any(not skeleton_sets.find_stgcn((folder / name).parent) for name in walk(folder, suffixes))


def sets_at(path: Path, suffixes: Collection[str]) -> list[Path]:
    """The files of many clips that a path is, or that it holds in place of clips with these suffixes."""
    if is_folder(path):
        return [] if has_clip_files(path, suffixes) else set_files(descend(path, set_files))
    is_set = path.suffix.lower() in SET_SUFFIXES or skeleton_sets.labels_of(path) is not None
    return [path] if is_set and exists(path) else []


def npz_clips(path: Path, split: str) -> Iterator[Clip]:
    """Those of "train" or "test"."""
    for row, (array, label, _) in enumerate(ntu.read_npz(path, split)):
        yield Clip(f"x_{split}[{row}]", array, label)


def clips_in(path: Path) -> Iterator[Clip]:
    """Every clip of such a file, whatever its split."""
    if path.suffix.lower() == ".npz":
        yield from npz_clips(path, "train")
        yield from npz_clips(path, "test")
    elif labels := skeleton_sets.labels_of(path):
        yield from skeleton_sets.read_stgcn(path, labels)
    else:
        yield from skeleton_sets.read_pyskl(path).clips


def converted(config: ConfigDict, path: Path, clip: Clip, usual: str) -> Converted:
    """One of a file's clips, as training and prediction take it."""
    name = f"{origin(path)}, {clip.name}"
    joints = in_order(clip.joints, layout_of(config).joints, name, clip.axes or config.data.axes, usual)
    # Those who prepare .npz files have centred them.
    return convert(joints, config, name, centre=path.suffix.lower() != ".npz")
