"""Looks at a sample of a data set, to fill in the axis order and the channels that the config leaves open."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from core.errors import UserError
from projects.parallelformer.axes import usual_order
from projects.parallelformer.channels import Guess, guess_channels
from projects.parallelformer.conversion import ClipFormat
from projects.parallelformer.skeletons import POSE_ESTIMATOR_LAYOUTS

_log = logging.getLogger(__name__)
SAMPLE_SIZE = 32


def detect_format(
    clip_format: ClipFormat, arrays: Sequence[np.ndarray], where: object, documented_axes: str = ""
) -> ClipFormat:
    """The format with its `usual_axes` and its `channels` filled in.

    Args:
        arrays: Some of the set's clips, as they are stored.
        where: Names the set in warnings.
        documented_axes: The axis order that the set's file format prescribes, if any.
    """
    open_shapes = [array.shape for array in arrays if array.ndim != len(clip_format.axes)]
    usual_axes = usual_order(open_shapes, clip_format.layout.joints, where, documented_axes)
    clip_format = dataclasses.replace(clip_format, usual_axes=usual_axes or clip_format.usual_axes)
    clips = []
    for array in arrays:
        with contextlib.suppress(UserError):  # It is reported, or skipped, when it is converted.
            clips.append(clip_format.to_tmvc(array, ""))
    return detect_channels(clip_format, clips, where)


def detect_channels(
    clip_format: ClipFormat, clips: Sequence[np.ndarray], where: object, *, has_scores: bool = False
) -> ClipFormat:
    """The format with its `channels` filled in. It warns if those are a guess.

    Args:
        clips: Some of the set's clips, as [T, M, V, C].
        where: Names the set in warnings.
        has_scores: The file says that their third channel is a confidence.
    """
    if clip_format.channels:
        if clip_format.channels_from_weights:
            warn_of_other_channels(clip_format, clips, where, has_scores=has_scores)
        return clip_format

    guess = Guess("xyc") if has_scores else guess_channels(clips, clip_format.from_pose_estimator)
    if guess.doubt:
        _log.warning("%s Taking %s; data.channels settles it.", guess.doubt, guess.channels)
    if guess.channels == "xyc" and clip_format.skeleton not in (*POSE_ESTIMATOR_LAYOUTS, "custom"):
        _log.warning(
            "These are 2-D joints, but skeleton.name=%s is a depth camera's. Pose estimators give %s.",
            clip_format.skeleton,
            ", ".join(POSE_ESTIMATOR_LAYOUTS),
        )
    return dataclasses.replace(clip_format, channels=guess.channels)


def warn_of_other_channels(
    clip_format: ClipFormat, clips: Sequence[np.ndarray], where: object, *, has_scores: bool = False
) -> None:
    """Warns if the third channel of clips [T, M, V, C] is clearly not what the weights were trained on."""
    with_third = [clip for clip in clips if clip.shape[3] == 3]
    if not with_third:
        return
    guess = Guess("xyc") if has_scores else guess_channels(with_third, clip_format.from_pose_estimator)
    if not guess.doubt and guess.channels != clip_format.channels:
        _log.warning(
            "The joints of %s look like %s, but are read as %s, as in training. See data.channels.",
            where,
            guess.channels,
            clip_format.channels,
        )
