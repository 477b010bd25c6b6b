"""Fills in what the config leaves open about a data set's clips, from a sample."""

import contextlib
from collections.abc import Sequence

import numpy as np

from core.data import history
from core.errors import UserError
from projects.parallelformer.data import axes
from projects.parallelformer.data.conversion import MOST_METRES, ClipFormat
from projects.parallelformer.data.skeletons import POSE_ESTIMATOR_LAYOUTS
from third_party.skeleton_sets import Clip

SAMPLE_SIZE = 32
# A heat map's peak, which is what many estimators call a confidence, can lie a little outside 0 … 1.
_LOWEST_CONFIDENCE = -0.1
_HIGHEST_CONFIDENCE = 1.5
_HIGHEST_PERCENTAGE = 100
_COCO_VISIBILITY_FLAGS = (0, 1, 2)
# An estimator puts few joints above or to the left of its picture. Half of a centred pose is negative.
_MOST_NEGATIVE_IN_PICTURE = 0.05


def complete_format(
    clip_format: ClipFormat, sample: Sequence[Clip], where: object, documented_axes: str = ""
) -> None:
    """Sets the format's `usual_axes`, `bodies` and `channels`, or refuses clips that have two readings.

    Args:
        sample: Some of the set's clips, as they are stored.
        where: Names the set in errors.
        documented_axes: The axis order that the set's file format prescribes, if any.
    """
    clip_format.usual_axes = _axes(clip_format, sample, documented_axes)
    clips = []
    for clip in sample:
        with contextlib.suppress(UserError):  # It is reported, or skipped, when it is converted.
            clips.append(clip_format.to_tmvc(clip))
    clips = [clip for clip in clips if clip.size > 0]
    clip_format.bodies = clip_format.bodies or max((clip.shape[1] for clip in clips), default=1)
    if not clip_format.are_channels_given:
        has_scores = any(clip.has_confidence for clip in sample)
        clip_format.channels = _channels(clip_format, clips, where, has_scores)


def _axes(clip_format: ClipFormat, sample: Sequence[Clip], documented: str) -> str:
    """The only order that fits; or else the file format's, or that of the clips that were trained on."""
    given = clip_format.config.data.axes
    unsettled = [clip for clip in sample if not clip.axes and clip.joints.ndim != len(given)]
    orders = axes.common_orders((clip.joints.shape for clip in unsettled), clip_format.layout.joints)
    if len(orders) < 2:
        return next(iter(orders), clip_format.usual_axes or documented)
    example = next(clip for clip in unsettled if clip.joints.ndim == len(orders[0]))
    if documented in orders and axes.sizes(example.joints.shape, documented)["M"] <= axes.USUAL_BODIES:
        return documented
    if clip_format.usual_axes in orders:
        return clip_format.usual_axes
    raise UserError(axes.two_readings(f"The clip {example.name}", example.joints.shape, orders))


def _channels(clip_format: ClipFormat, clips: Sequence[np.ndarray], where: object, has_scores: bool) -> str:
    """Those that trained weights have, or else those that the clips [T, M, V, C] show."""
    skeleton = clip_format.config.skeleton.name
    shown = "xyc" if has_scores else channels_of(clips, skeleton in POSE_ESTIMATOR_LAYOUTS)
    if clip_format.channels:
        if shown not in ("", clip_format.channels) and any(clip.shape[3] == 3 for clip in clips):
            history.refuse(
                f"The joints of {where} look like {shown}, but the weights take {clip_format.channels}. "
                f"If they are that, set data.channels={clip_format.channels}."
            )
        return clip_format.channels
    if not shown:
        raise UserError(
            f"The joints of {where} may be places, or 2-D detections with a confidence, of which those at "
            "0, 0 were not seen. Set data.channels to xyz for places, or to xyc for detections."
        )
    if shown == "xyc" and skeleton not in (*POSE_ESTIMATOR_LAYOUTS, "custom"):
        raise UserError(
            f"{where} has 2-D joints, but skeleton.name={skeleton} is a depth camera's. Set it "
            f"to one of {', '.join(POSE_ESTIMATOR_LAYOUTS)} or, if it is right, set data.channels=xyc."
        )
    return shown


def channels_of(clips: Sequence[np.ndarray], from_pose_estimator: bool) -> str:
    """What the values of these clips [T, M, V, C] show: "xyz", "xyc", or "" if they fit both."""
    finite = [np.nan_to_num(clip, posinf=0, neginf=0) for clip in clips]
    poses = [clip[clip.any((2, 3))] for clip in finite if clip.any()]
    for width, read in ((3, _from_third_channel), (2, _from_zeros)):
        joints = [pose.reshape(-1, width) for pose in poses if pose.shape[2] == width]
        if joints:
            return read(np.concatenate(joints), from_pose_estimator)
    return "xyz"


def _from_zeros(joints: np.ndarray, from_pose_estimator: bool) -> str:
    """For joints [n, 2], where 0, 0 is an estimator's mark for an unseen joint, or a centred pose's root."""
    if joints.any(1).all():
        return "xyc" if from_pose_estimator else "xyz"
    return "xyc" if from_pose_estimator and (joints < 0).mean() < _MOST_NEGATIVE_IN_PICTURE else ""


def _from_third_channel(joints: np.ndarray, from_pose_estimator: bool) -> str:
    """For joints [n, 3]."""
    third = joints[:, 2]
    in_pixels = np.abs(joints[:, :2]).max() > MOST_METRES
    if not third.any() or third.min() < (_LOWEST_CONFIDENCE if in_pixels else 0):
        return "xyz"
    if third.max() <= _HIGHEST_CONFIDENCE or np.isin(third, _COCO_VISIBILITY_FLAGS).all():
        return "xyc" if in_pixels else ""
    may_be_percentage = in_pixels and third.max() <= _HIGHEST_PERCENTAGE
    return "" if may_be_percentage or from_pose_estimator else "xyz"
