"""Works out whether a data set's joints are x, y and a depth ("xyz"), or x, y and a confidence ("xyc")."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

CHANNELS = ("xyz", "xyc")
MOST_METRES = 20
"""A coordinate beyond this is in pixels or millimetres: not in metres, nor a fraction of a picture's size."""
# A heat map's peak, which is what many estimators call a confidence, can lie a little outside 0 … 1.
_LOWEST_CONFIDENCE = -0.1
_HIGHEST_CONFIDENCE = 1.5
_HIGHEST_PERCENTAGE = 100
_COCO_VISIBILITY_FLAGS = (0, 1, 2)
# An estimator puts few joints above or to the left of its picture. Half of a centred pose is negative.
_MOST_NEGATIVE_IN_PICTURE = 0.05


class Guess(NamedTuple):
    """One of `CHANNELS`, and a sentence that says why it may be wrong; "" if the evidence is clear."""

    channels: str
    doubt: str = ""


def guess_channels(clips: Iterable[np.ndarray], from_pose_estimator: bool) -> Guess:
    """The likelier reading of some clips of one data set.

    Args:
        clips: [T, M, V, C] each, as stored.
        from_pose_estimator: The skeleton is a pose estimator's, which makes a confidence likelier.
    """
    joints_by_width: dict[int, list[np.ndarray]] = {}
    for clip in clips:
        if clip.size == 0:
            continue
        finite = np.nan_to_num(clip, posinf=0, neginf=0)
        poses = finite[finite.any((2, 3))]
        width = clip.shape[3]
        if len(poses) > 0:
            joints_by_width.setdefault(width, []).append(poses.reshape(-1, width))
    if 3 in joints_by_width:
        return _guess_from_third_channel(np.concatenate(joints_by_width[3]), from_pose_estimator)
    if 2 in joints_by_width:
        return _guess_from_zeros(np.concatenate(joints_by_width[2]), from_pose_estimator)
    return Guess("xyz")


def _guess_from_zeros(joints: np.ndarray, from_pose_estimator: bool) -> Guess:
    """For joints [n, 2], where 0, 0 is an estimator's mark for an unseen joint, or a centred pose's root."""
    has_zeros = not joints.any(1).all()
    if not has_zeros:
        return Guess("xyc" if from_pose_estimator else "xyz")
    in_picture = (joints < 0).mean() < _MOST_NEGATIVE_IN_PICTURE
    if in_picture and from_pose_estimator:
        return Guess("xyc")
    doubt = "Some joints are at 0, 0, which may be their place (xyz) or mean that they were not seen (xyc)."
    return Guess("xyc" if in_picture or from_pose_estimator else "xyz", doubt)


def _guess_from_third_channel(joints: np.ndarray, from_pose_estimator: bool) -> Guess:
    """For joints [n, 3]."""
    third = joints[:, 2]
    in_pixels = np.abs(joints[:, :2]).max() > MOST_METRES
    lowest_confidence = _LOWEST_CONFIDENCE if in_pixels else 0
    if not third.any() or third.min() < lowest_confidence:
        return Guess("xyz")

    like_confidence = third.max() <= _HIGHEST_CONFIDENCE or np.isin(third, _COCO_VISIBILITY_FLAGS).all()
    if in_pixels and like_confidence:
        return Guess("xyc")
    doubt = (
        f"The third channel, of {third.min():.3g} … {third.max():.3g}, "
        "may be a depth (xyz) or a confidence (xyc)."
    )
    like_percentage = in_pixels and third.max() <= _HIGHEST_PERCENTAGE
    if like_confidence or like_percentage:
        return Guess("xyc" if from_pose_estimator else "xyz", doubt)
    return Guess("xyz", doubt if from_pose_estimator else "")
