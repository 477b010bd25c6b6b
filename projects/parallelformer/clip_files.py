"""Reads one recording, in any of the known formats, as float32 [T, M, V, 3] without empty frames."""

from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data.npy import read_npy
from core.errors import CorruptFile, UserError
from projects.parallelformer.skeletons import Layout, layout_of
from third_party import kinect_sets, ntu

CLIP_SUFFIXES = frozenset((".skeleton", ".json", ".mat", ".npy"))
PACKED_SUFFIXES = frozenset((".skeleton", ".npy"))
"""Those that are read inside an archive. The sets that have the others are small."""


def arrange(array: np.ndarray, joints: int, bodies: int, name: str) -> np.ndarray:
    """From [T, V, C], [T, M, V, C], [C, T, V, M] or [T, M · V · 3], with C = 3, or 2 for flat poses.

    Missing bodies are zero, and those beyond `bodies` are dropped.
    """
    match array.shape:
        case (_, size) if size and size % (3 * joints) == 0:
            clip = array.reshape(len(array), -1, joints, 3)
        case (_, count, 2 | 3) if count == joints:
            clip = array[:, None]
        case (2 | 3, frames, count, _) if count == joints and (frames > 2 or array.shape[3] == 1):
            clip = array.transpose(1, 3, 2, 0)
        case (_, _, count, 2 | 3) if count == joints:
            clip = array
        case _:
            raise UserError(
                f"{name} has the shape {list(array.shape)}, but the skeleton has {joints} joints: expected "
                f"[T, {joints}, 3], [T, M, {joints}, 3] or [3, T, {joints}, M]. Check skeleton.name."
            )
    if not np.isfinite(clip).all():
        raise UserError(f"{name} has coordinates that are not finite.")
    clip = clip[:, :bodies]
    clip = np.pad(
        clip.astype(np.float32), ((0, 0), (0, bodies - clip.shape[1]), (0, 0), (0, 3 - clip.shape[3]))
    )
    if not clip.any():
        raise UserError(f"{name} has no body in any frame.")
    return clip[clip.any((1, 2, 3))]


def centred(clip: np.ndarray, layout: Layout) -> np.ndarray:
    """With the origin where the first body's centre joint is first seen. Absent bodies stay zero."""
    present = np.asarray(clip.any((2, 3)))
    body, frame = np.argwhere(present.T)[0]
    return (clip - clip[frame, body, layout.centre - 1]) * present[:, :, None, None]


def _read_npy(path: Path) -> np.ndarray:
    try:
        return np.array(read_npy(path), np.float32)
    except Exception as error:  # A damaged header can raise nearly anything.
        raise UserError(f"Cannot read {path} as an array of numbers: {error}.") from error


def read_clip(path: Path, config: ConfigDict) -> np.ndarray:
    """An NTU .skeleton, NW-UCLA .json, UTD-MHAD .mat or .npy file, centred."""
    readers = {
        ".skeleton": lambda path: ntu.select_bodies(ntu.read_tracks(path)),
        ".json": kinect_sets.read_ucla,
        ".mat": kinect_sets.read_utd,
        ".npy": _read_npy,
    }
    if path.suffix.lower() not in readers:
        raise UserError(f"{path} is not a {', '.join(readers)} file.")
    layout = layout_of(config)
    try:
        with np.errstate(over="ignore"):  # What overflows is refused as not finite.
            clip = arrange(
                readers[path.suffix.lower()](path), layout.joints, config.skeleton.bodies, str(path)
            )
    except UserError as error:
        raise CorruptFile(str(error)) from error
    return centred(clip, layout)
