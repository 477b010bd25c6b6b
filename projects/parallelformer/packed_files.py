"""Finds and opens packed files, which hold many clips: NTU's .npz, ST-GCN's arrays, PYSKL's pickles."""

from collections.abc import Collection, Iterator
from pathlib import Path

from core.data.folders import descend, files_in, walk
from core.data.packed import exists, is_folder, origin
from projects.parallelformer.data.conversion import ClipFormat, Converted, convert
from third_party import ntu, skeleton_sets
from third_party.skeleton_sets import Clip

PACKED_SUFFIXES = (".npz", ".pkl", ".pickle")
"""The files that are always packed. A .npy file is packed if it has ST-GCN's labels beside it."""


def is_npz(path: Path) -> bool:
    """Whether a file is named as NTU's prepared arrays are."""
    return path.suffix.lower() == ".npz"


def packed_files_in(folder: Path) -> list[Path]:
    """The packed files directly in a folder, without ST-GCN's labels."""
    stgcn_arrays = [files.array for files in skeleton_sets.find_stgcn(folder).values()]
    return [*files_in(folder, "*.npz"), *stgcn_arrays, *skeleton_sets.find_pickles(folder)]


def has_clip_files(folder: Path, suffixes: Collection[str]) -> bool:
    """Whether there is a file of one clip, at any depth. Arrays in ST-GCN's layout do not count."""
    parents = {(folder / name).parent for name in walk(folder, suffixes)}
    return any(not skeleton_sets.find_stgcn(parent) for parent in parents)


def packed_inputs(path: Path, clip_suffixes: Collection[str]) -> list[Path]:
    """The packed files that `--input` names. There are none if it is, or holds, a file of one clip."""
    if is_folder(path):
        if has_clip_files(path, clip_suffixes):
            return []
        return packed_files_in(descend(path, packed_files_in))
    is_packed = path.suffix.lower() in PACKED_SUFFIXES or skeleton_sets.labels_of(path) is not None
    return [path] if is_packed and exists(path) else []


def npz_clips(path: Path, split: str) -> Iterator[Clip]:
    """The clips of an .npz file's "train" or "test" split, each named by its row."""
    for row, (joints, label, _) in enumerate(ntu.read_npz(path, split)):
        yield Clip(str(row), joints, label)


def all_clips(path: Path) -> Iterator[Clip]:
    """Every clip of a packed file, whatever its split."""
    if is_npz(path):
        for split in ("train", "test"):
            for clip in npz_clips(path, split):
                yield clip._replace(name=f"{split}/{clip.name}")
        return
    labels = skeleton_sets.labels_of(path)
    if labels is None:
        yield from skeleton_sets.read_pyskl(path).clips
    else:
        yield from skeleton_sets.read_stgcn(path, labels)


def full_name(path: Path, clip: Clip) -> str:
    """What messages call a clip of a packed file."""
    return f"{origin(path)}, clip {clip.name}"


def convert_packed(path: Path, clip: Clip, clip_format: ClipFormat) -> Converted:
    """One of a packed file's clips, as both training and prediction take it."""
    name = full_name(path, clip)
    # Whoever prepares an .npz file centres it, and upstream uses it as it is.
    centre = clip_format.centre_arrays and not is_npz(path)
    return convert(clip_format.to_tmvc(clip.joints, name, clip.axes), clip_format, name, centre=centre)
