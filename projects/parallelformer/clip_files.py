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


class Omitted(NamedTuple):
    """How much of a recording is not in its clip.

    Attributes:
        bodies: Those beyond `skeleton.bodies`.
        channels: Those beyond three.
        frames: Empty ones, other than the padding at the end.
        tracks: The bodies of a .skeleton file that are not among its two actors.
    """

    bodies: int = 0
    channels: int = 0
    frames: int = 0
    tracks: int = 0


class Converted(NamedTuple):
    """A clip [T, M, V, 3], which has no frames if nobody is in it, and what was left out."""

    frames: np.ndarray
    omitted: Omitted


def arrange(array: np.ndarray, joints: int, bodies: int, name: str) -> np.ndarray:
    """`fitted`, from any order of axes that `axes.in_order` knows."""
    return _peopled(fitted(in_order(array, joints, name), bodies, name), name).frames


def _peopled(clip: Converted, name: str) -> Converted:
    if not len(clip.frames):
        within = ", within skeleton.bodies" if clip.omitted.bodies else ""
        raise UserError(f"{name} has no body in any frame{within}.")
    return clip


def _with_confidences(clip: np.ndarray) -> np.ndarray:
    """x, y and the last channel, or 1 if there are only two. A joint that was not seen becomes zero."""
    scores = clip[..., -1:] if clip.shape[3] > 2 else clip.any(3, keepdims=True)
    clip = np.concatenate([clip[..., :2], scores], 3)
    seen = (scores > 0) & ~np.isnan(clip).any(3, keepdims=True)
    return np.where(seen, clip, 0)


def fitted(clip: np.ndarray, bodies: int, name: str, *, confidences: bool = False) -> Converted:
    """From [T, M', V, C].

    Missing bodies are zero, those beyond `bodies` are dropped, and so are empty frames.
    """
    if clip.size == 0:  # Its other axes may claim any length.
        return Converted(np.zeros((0, bodies, clip.shape[2], 3), np.float32), Omitted())
    further_channels = max(0, clip.shape[3] - 3)
    with np.errstate(over="ignore", invalid="ignore"):  # What overflows is refused as not finite.
        clip = clip.astype(np.float32)
        clip = _with_confidences(clip) if confidences else clip[..., :3]
    if not np.isfinite(clip).all():
        raise UserError(f"{name} has coordinates that are not finite.")
    further_bodies = int(clip[:, bodies:].any((0, 2, 3)).sum())
    clip = clip[:, :bodies]
    kept = np.flatnonzero(clip.any((1, 2, 3)))
    gaps = int(kept[-1]) + 1 - len(kept) if len(kept) else 0
    clip = np.pad(clip[kept], ((0, 0), (0, bodies - clip.shape[1]), (0, 0), (0, 3 - clip.shape[3])))
    return Converted(clip, Omitted(further_bodies, further_channels, gaps))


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
    layout = layout_of(config)
    confidences = config.data.channels == "xyc"
    clip = in_order(clip, layout.joints, name, "TMVC")
    result = fitted(clip, config.skeleton.bodies, name, confidences=confidences)
    if not (centre and len(result.frames)):
        return result
    return result._replace(frames=centred(result.frames, layout, confidences=confidences))


def read_array(path: Path) -> np.ndarray:
    """A .npy file's numbers, as float32."""
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array(read_npy(path), np.float32)
    except Exception as error:  # A damaged header can raise nearly anything.
        raise CorruptFile(f"Cannot read {origin(path)} as an array of numbers: {error}.") from error


def _read_joints(path: Path, config: ConfigDict, usual: str) -> tuple[np.ndarray, int]:
    """[T, M, V, C], and how many tracked bodies are not in that."""
    joints = layout_of(config).joints
    match path.suffix.lower():
        case ".skeleton":
            return ntu.select_and_count(ntu.read_tracks(path))
        case ".json":
            return in_order(kinect_sets.read_ucla(path), joints, origin(path), "TVC"), 0
        case ".mat":
            return in_order(kinect_sets.read_utd(path), joints, origin(path), "TVC"), 0
    return in_order(read_array(path), joints, origin(path), config.data.axes, usual), 0


def parse_clip(path: Path, config: ConfigDict, usual: str = "", *, centre: bool = True) -> Converted:
    """`read_clip`, with what it has left out. `usual` is the `axes.usual_order` of the file's set."""
    if path.suffix.lower() not in CLIP_SUFFIXES:
        raise UserError(f"{path} is not a {', '.join(sorted(CLIP_SUFFIXES))} file.")
    try:
        with np.errstate(over="ignore"):
            joints, tracks = _read_joints(path, config, usual)
        clip = _peopled(convert(joints, config, origin(path), centre=centre), origin(path))
    except UserError as error:
        raise CorruptFile(str(error)) from error
    return clip._replace(omitted=clip.omitted._replace(tracks=tracks))


def read_clip(path: Path, config: ConfigDict) -> np.ndarray:
    """The clip of an NTU .skeleton, NW-UCLA .json, UTD-MHAD .mat or .npy file, centred."""
    return parse_clip(path, config).frames
