"""Reads a file that holds one clip: NTU's .skeleton, NW-UCLA's .json, UTD-MHAD's .mat, or a .npy array."""

from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data.packed import origin
from core.datasets.npy import read_npy
from core.errors import CorruptFile, UserError
from projects.parallelformer import options
from projects.parallelformer.data.axes import to_tmvc
from projects.parallelformer.data.conversion import ClipFormat, Converted, centred, convert, standardise
from third_party import kinect_sets, ntu

__all__ = [
    "CLIP_SUFFIXES",
    "IN_ARCHIVE_SUFFIXES",
    "arrange",
    "centred",
    "parse_clip",
    "read_array",
    "read_clip",
]

CLIP_SUFFIXES = frozenset((".skeleton", ".json", ".mat", ".npy"))
IN_ARCHIVE_SUFFIXES = frozenset((".skeleton", ".npy"))
"""The files that are read inside an archive. The data sets that have the others are small."""


def read_clip(path: Path, config: ConfigDict) -> np.ndarray:
    """A file's clip as float32 [T, M, V, 3], centred, for the config's skeleton."""
    return parse_clip(path, options.clip_format(config, {})).frames


def parse_clip(path: Path, clip_format: ClipFormat) -> Converted:
    """A file's clip, and what was left out of it. Raises `CorruptFile` if it cannot be used."""
    suffix = path.suffix.lower()
    if suffix not in CLIP_SUFFIXES:
        raise UserError(f"{path} is not a {', '.join(sorted(CLIP_SUFFIXES))} file.")
    name = origin(path)
    centre = suffix != ".npy" or clip_format.centre_arrays
    try:
        with np.errstate(over="ignore"):  # What overflows is refused as not finite.
            joints, stray_tracks = _read_joints(path, clip_format)
        clip = convert(joints, clip_format, name, centre=centre)
        _check_not_empty(clip, name)
    except UserError as error:
        raise CorruptFile(str(error)) from error
    return Converted(clip.frames, clip.omitted._replace(tracks=stray_tracks))


def read_array(path: Path) -> np.ndarray:
    """A .npy file's numbers, as float32."""
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array(read_npy(path), np.float32)
    except Exception as error:  # A damaged header can raise nearly anything.
        raise CorruptFile(f"Cannot read {origin(path)} as an array of numbers: {error}.") from error


def arrange(array: np.ndarray, joints: int, bodies: int, name: str) -> np.ndarray:
    """An array of xyz joints, in any known axis order, as [T, bodies, joints, 3]. It is not centred."""
    clip = standardise(to_tmvc(array, joints, name), bodies, name)
    _check_not_empty(clip, name)
    return clip.frames


def _read_joints(path: Path, clip_format: ClipFormat) -> tuple[np.ndarray, int]:
    """The joints [T, M, V, C], and the number of tracked bodies that are not among them."""
    name = origin(path)
    match path.suffix.lower():
        case ".skeleton":
            actors, stray_tracks = ntu.select_and_count(ntu.read_tracks(path))
            return clip_format.to_tmvc(actors, name, "TMVC"), stray_tracks
        case ".json":
            return clip_format.to_tmvc(kinect_sets.read_ucla(path), name, "TVC"), 0
        case ".mat":
            return clip_format.to_tmvc(kinect_sets.read_utd(path), name, "TVC"), 0
        case _:
            return clip_format.to_tmvc(read_array(path), name), 0


def _check_not_empty(clip: Converted, name: str) -> None:
    if len(clip.frames) == 0:
        within = ", within skeleton.bodies" if clip.omitted.bodies else ""
        raise UserError(f"{name} has no body in any frame{within}.")
