"""Brings a stored array to the project's form of a clip: float32 [T, M, V, 3], centred, without empty frames.

An absent body is zero. With "xyc" channels (x, y and a confidence), so is a joint that was not seen.
"""

from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.errors import CorruptFile
from projects.parallelformer.data.axes import USUAL_BODIES, to_tmvc
from projects.parallelformer.data.skeletons import Layout, layout_of
from projects.parallelformer.data.spec import SkeletonSpec
from third_party.skeleton_sets import Clip

Arrays = dict[str, np.ndarray]
MOST_METRES = 20
"""A coordinate beyond this is in pixels or millimetres: not in metres, nor a fraction of a picture's size."""
# Ultralytics' YOLO moves a joint to 0, 0 if its confidence is below this, but keeps the confidence.
_YOLO_VISIBLE_CONFIDENCE = 0.5


class ClipFormat:
    """How stored arrays are read: as the config says, or else as the `spec` of trained weights does.

    Attributes:
        bodies: The number of body slots, M; 0 until the data has been looked at.
        channels: "xyz" or "xyc"; "" until the data has been looked at, which reads as "xyz".
        are_channels_given: They are taken without a look at the data.
        usual_axes: The order to take where a shape allows several, and `data.axes` gives none.
        centre_arrays: False takes arrays as they are stored. Recordings are centred either way.
    """

    def __init__(self, config: ConfigDict, spec: SkeletonSpec | None) -> None:
        trained = SkeletonSpec() if spec is None else SkeletonSpec(bodies=USUAL_BODIES, channels="xyz") | spec
        self.config = config
        self.layout = layout_of(config)
        self.bodies: int = config.skeleton.bodies or trained.get("bodies", 0)
        self.channels: str = config.data.channels or trained.get("channels", "")
        self.are_channels_given = bool(config.data.channels)
        self.usual_axes = trained.get("axes", "")
        self.centre_arrays = not trained.get("off_centre", False)

    @property
    def confidences(self) -> bool:
        """Whether the third channel is a confidence."""
        return self.channels == "xyc"

    @property
    def cache_key(self) -> str:
        """Everything that a converted clip depends on, as part of a folder's name."""
        sizes = f"{self.bodies}x{self.layout.joints}-{self.layout.centre}"
        return f"{sizes}-{self.config.data.axes}-{self.usual_axes}-{self.channels}-{self.centre_arrays}"

    def to_tmvc(self, clip: Clip) -> np.ndarray:
        """A stored clip's joints as [T, M, V, C]."""
        given = clip.axes or self.config.data.axes
        return to_tmvc(clip.joints, self.layout.joints, clip.name, given, self.usual_axes)


class Omitted(NamedTuple):
    """How much of a recording is not in its clip.

    Attributes:
        bodies: The slots beyond `skeleton.bodies`, up to the last that has anybody in it.
        channels: Those beyond three.
        frames: Empty ones, other than the padding at the end.
        tracks: The tracked bodies of a .skeleton file that are not among its two actors.
    """

    bodies: int = 0
    channels: int = 0
    frames: int = 0
    tracks: int = 0


class Converted(NamedTuple):
    """A clip's `frames` [T, M, V, 3], of which there are none if nobody is in it, and what was left out."""

    frames: np.ndarray
    omitted: Omitted

    def arrays(self) -> Arrays:
        """Its rows of the cache's arrays."""
        length = np.array([len(self.frames)])
        return {"frames": self.frames, "length": length, "omitted": np.array([self.omitted])}


def convert(clip: Clip, clip_format: ClipFormat, *, centre: bool) -> Converted:
    """Standardises a stored clip and, if `centre`, centres it. Raises `CorruptFile` if it cannot be used."""
    confidences = clip_format.confidences
    frames, omitted = standardise(clip_format.to_tmvc(clip), clip_format.bodies, clip.name, confidences)
    if centre and len(frames) > 0:
        frames = centred(frames, clip_format.layout, confidences=confidences)
    return Converted(frames, omitted)


def standardise(clip: np.ndarray, bodies: int, name: str, confidences: bool = False) -> Converted:
    """[T, M', V, C] → float32 [T', bodies, V, 3]: bodies and channels padded or cut, empty frames dropped."""
    if clip.size == 0:  # Its other axes may claim any length, so nothing is computed over them.
        return Converted(np.zeros((0, bodies, clip.shape[2], 3), np.float32), Omitted())
    extra_channels = max(0, clip.shape[3] - 3)
    with np.errstate(over="ignore", invalid="ignore"):  # What overflows is refused as not finite.
        clip = clip.astype(np.float32)
        clip = _with_confidences(clip) if confidences else clip[..., :3]
    if not np.isfinite(clip).all():
        raise CorruptFile(f"{name} has coordinates that are not finite.")

    extra_bodies = int(np.flatnonzero(clip[:, bodies:].any((0, 2, 3))).max(initial=-1)) + 1
    clip = clip[:, :bodies]
    occupied_frames = np.flatnonzero(clip.any((1, 2, 3)))
    unpadded_length = int(occupied_frames.max(initial=-1)) + 1
    omitted = Omitted(extra_bodies, extra_channels, frames=unpadded_length - len(occupied_frames))

    missing_bodies = bodies - clip.shape[1]
    missing_channels = 3 - clip.shape[3]
    frames = np.pad(clip[occupied_frames], ((0, 0), (0, missing_bodies), (0, 0), (0, missing_channels)))
    return Converted(frames, omitted)


def _with_confidences(clip: np.ndarray) -> np.ndarray:
    """x, y and the last channel, or a confidence of 1 if there are only two. An unseen joint becomes zero."""
    points = clip[..., :2]
    has_place = points.any(3, keepdims=True)
    confidence = clip[..., -1:] if clip.shape[3] > 2 else has_place
    joints = np.concatenate([points, confidence], 3)
    seen = np.where(has_place, confidence > 0, confidence >= _YOLO_VISIBLE_CONFIDENCE)
    seen &= ~np.isnan(joints).any(3, keepdims=True)
    return np.where(seen, joints, 0)


def centred(clip: np.ndarray, layout: Layout, *, confidences: bool = False) -> np.ndarray:
    """A clip [T, M, V, 3] with its origin where the first body's centre joint is first seen.

    Absent bodies and unseen joints stay zero.
    """
    present = np.asarray(clip.any((2, 3)))
    body, first_frame = np.argwhere(present.T)[0]
    centre_joint = layout.centre - 1
    if not confidences:
        return (clip - clip[first_frame, body, centre_joint]) * present[:, :, None, None]

    seen = clip[..., 2] > 0
    frames_with_centre = np.flatnonzero(seen[:, body, centre_joint])
    if len(frames_with_centre) > 0:
        origin = clip[frames_with_centre[0], body, centre_joint]
    else:  # As in a picture of the upper body. The middle of the first pose stands in.
        origin = clip[first_frame, body][seen[first_frame, body]].mean(0)
    shift = np.array([origin[0], origin[1], 0], np.float32)
    return (clip - shift) * seen[..., None]
