"""Reads one recording, in any of the known formats, as float32 [T, M, V, 3] without empty frames.

With `data.channels=xyc` the channels are x, y and a confidence, and a joint that was not seen is all zero.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.data.npy import read_npy
from core.data.packed import origin
from core.errors import CorruptFile, UserError
from projects.parallelformer.axes import in_order
from projects.parallelformer.skeletons import Layout, layout_of
from third_party import kinect_sets, ntu

CLIP_SUFFIXES = frozenset((".skeleton", ".json", ".mat", ".npy"))
PACKED_SUFFIXES = frozenset((".skeleton", ".npy"))
"""Those that are read inside an archive. The sets that have the others are small."""


class Converted(NamedTuple):
    """A clip [T, M, V, 3], and how many of the bodies in it there was no room for."""

    frames: np.ndarray
    dropped_bodies: int


def arrange(array: np.ndarray, joints: int, bodies: int, name: str) -> np.ndarray:
    """`fitted`, from any order of axes that `axes.in_order` knows."""
    return fitted(in_order(array, joints, name), bodies, name).frames


def fitted(clip: np.ndarray, bodies: int, name: str, *, confidences: bool = False) -> Converted:
    """From [T, M', V, C].

    Missing bodies are zero, those beyond `bodies` are dropped, and so are empty frames.
    """
    if confidences:
        clip = np.where(np.isnan(clip).any(3, keepdims=True), 0, clip)
        scores = clip[..., 2:] if clip.shape[3] == 3 else clip.any(3, keepdims=True)
        clip = np.concatenate([clip[..., :2], scores], 3) * (scores > 0)
    with np.errstate(over="ignore"):  # What overflows is refused as not finite.
        clip = clip.astype(np.float32)
    if not np.isfinite(clip).all():
        raise UserError(f"{name} has coordinates that are not finite.")
    dropped = int(clip[:, bodies:].any((0, 2, 3)).sum())
    clip = clip[:, :bodies]
    clip = np.pad(clip, ((0, 0), (0, bodies - clip.shape[1]), (0, 0), (0, 3 - clip.shape[3])))
    if not clip.any():
        raise UserError(
            f"{name} has no body in any frame" + (", within skeleton.bodies." if dropped else ".")
        )
    return Converted(clip[clip.any((1, 2, 3))], dropped)


def centred(clip: np.ndarray, layout: Layout, *, confidences: bool = False) -> np.ndarray:
    """With the origin where the first body's centre joint is first seen. What is absent stays zero."""
    present = np.asarray(clip.any((2, 3)))
    body, frame = np.argwhere(present.T)[0]
    if not confidences:
        return (clip - clip[frame, body, layout.centre - 1]) * present[:, :, None, None]
    seen = clip[..., 2] > 0
    centres = clip[:, body, layout.centre - 1][seen[:, body, layout.centre - 1]]
    # If it is never seen, as in a picture of the upper body, the middle of the first pose stands in.
    start = centres[0] if len(centres) else clip[frame, body][seen[frame, body]].mean(0)
    return (clip - start * np.array([1, 1, 0], np.float32)) * seen[..., None]


def convert(clip: np.ndarray, config: ConfigDict, name: str, *, centre: bool = True) -> Converted:
    """`fitted` and `centred` as the config has it, from [T, M', V, C]."""
    layout, confidences = layout_of(config), config.data.channels == "xyc"
    result = fitted(
        in_order(clip, layout.joints, name, "TMVC"), config.skeleton.bodies, name, confidences=confidences
    )
    return (
        result._replace(frames=centred(result.frames, layout, confidences=confidences)) if centre else result
    )


def _read_npy(path: Path) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            return np.array(read_npy(path), np.float32)
    except Exception as error:  # A damaged header can raise nearly anything.
        raise UserError(f"Cannot read {origin(path)} as an array of numbers: {error}.") from error


def read_joints(path: Path, config: ConfigDict) -> np.ndarray:
    """[T, M, V, C], as an NTU .skeleton, NW-UCLA .json, UTD-MHAD .mat or .npy file has them."""
    readers = {
        ".skeleton": (lambda path: ntu.select_bodies(ntu.read_tracks(path)), "TMVC"),
        ".json": (kinect_sets.read_ucla, ""),
        ".mat": (kinect_sets.read_utd, "TVC"),
        ".npy": (_read_npy, config.data.axes),
    }
    if path.suffix.lower() not in readers:
        raise UserError(f"{path} is not a {', '.join(readers)} file.")
    read, order = readers[path.suffix.lower()]
    try:
        with np.errstate(over="ignore"):
            return in_order(read(path), layout_of(config).joints, origin(path), order)
    except UserError as error:
        raise CorruptFile(str(error)) from error


def parse_clip(path: Path, config: ConfigDict, *, centre: bool = True) -> Converted:
    """`read_clip`, with what it has left out."""
    joints = read_joints(path, config)
    try:
        return convert(joints, config, origin(path), centre=centre)
    except UserError as error:
        raise CorruptFile(str(error)) from error


def read_clip(path: Path, config: ConfigDict) -> np.ndarray:
    """A file's clip, centred."""
    return parse_clip(path, config).frames
