"""Works out what the axes and channels of a clip's array are: frames T, bodies M, joints V and channels C."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from core.errors import UserError

_log = logging.getLogger(__name__)
ORDERS = ("TVC", "CTV", "VCT", "TMVC", "MTVC", "CTVM")
CHANNELS = ("xyz", "xyc")
Shape = tuple[int, ...]
_USUAL_BODIES = 2
_LETTERS = "frames T, bodies M, joints V and channels C"
# A heat map's peak, which is what many estimators call a confidence, can lie a little outside 0 … 1.
_LOWEST_CONFIDENCE, _HIGHEST_CONFIDENCE = -0.1, 1.5
_LEAST_PIXELS = 20
"""Coordinates beyond this are not in metres, nor shares of a picture's size."""


def _sizes(shape: Shape, order: str) -> dict[str, int]:
    return {"M": 1} | dict(zip(order, shape, strict=True))


def _fits(shape: Shape, order: str, joints: int) -> bool:
    if len(order) != len(shape):
        return False
    sizes = _sizes(shape, order)
    channels = (2, 3, 4) if order.endswith("C") else (2, 3)
    return sizes["V"] == joints and sizes["C"] in channels


def _oddness(shape: Shape, order: str) -> tuple[bool, bool, bool]:
    """A clip has more frames than bodies, seldom over two bodies, and seldom four channels."""
    sizes = _sizes(shape, order)
    return sizes["M"] > 1 and sizes["T"] <= sizes["M"], sizes["M"] > _USUAL_BODIES, sizes["C"] == 4


def _possible(shape: Shape, joints: int) -> list[str]:
    """The orders that fit, less any that would give a crowd of bodies with no more frames than that."""
    fitting = [order for order in ORDERS if _fits(shape, order, joints)]
    return [order for order in fitting if not all(_oddness(shape, order)[:2])] or fitting


def _likeliest(shapes: Sequence[Shape], orders: Sequence[str]) -> list[str]:
    oddness = {order: max(_oddness(shape, order) for shape in shapes) for order in orders}
    return [order for order in orders if oddness[order] == min(oddness.values())]


def usual_order(shapes: Iterable[Shape], joints: int, where: object, documented: str = "") -> str:
    """The order that some clips of one set point to together, or "". It warns if another could be meant.

    Args:
        documented: The order that the set's format prescribes, which is taken unless another is likelier.
    """
    readable = sorted({shape for shape in shapes if _possible(shape, joints)}, key=len)
    fullest = [shape for shape in readable if len(shape) == len(readable[-1])]
    if not fullest:
        return ""
    shared = [order for order in ORDERS if all(order in _possible(shape, joints) for shape in fullest)]
    # The number of people may change from clip to clip, but that of the channels does not.
    steady = [order for order in shared if len({shape[order.index("C")] for shape in fullest}) == 1]
    likeliest = _likeliest(fullest, steady)
    if documented in likeliest:
        return documented
    if len(likeliest) != 1:
        return ""
    if len(steady) > 1:
        _log.warning(
            "The clips of %s have shapes such as %s, whose axes may be %s: %s. Taking %s; data.axes settles it.",
            *(where, list(fullest[0]), " or ".join(steady), _LETTERS, likeliest[0]),
        )
    return likeliest[0]


def in_order(array: np.ndarray, joints: int, name: str, given: str = "", usual: str = "") -> np.ndarray:
    """[T, M, V, C], from an array in any of `ORDERS`, or with a row of joints for each frame.

    Args:
        given: The order of every array that has so many axes.
        usual: The order to take where several are possible: see `usual_order`.
    """
    shape = array.shape
    if len(shape) == 2 and shape[1] and shape[1] % (3 * joints) == 0:
        return array.reshape(shape[0], shape[1] // (3 * joints), joints, 3)
    if len(shape) == 2 and shape[1] == 2 * joints:
        return array.reshape(shape[0], 1, joints, 2)
    if len(given) == len(shape):
        possible = [given] if _fits(shape, given, joints) else []
        expected = f"the axes {given}"
    else:
        possible = _possible(shape, joints)
        expected = f"[T, {joints}, 3], [T, M, {joints}, 3], [M, T, {joints}, 3] or [3, T, {joints}, M]"
    if not possible:
        raise UserError(
            f"{name} has the shape {list(shape)}, but the skeleton has {joints} joints: expected {expected}. "
            "Check skeleton.name (coco17 has 17 joints) and data.axes."
        )
    likeliest = [usual] if usual in possible else _likeliest([shape], possible)
    readings = [_transposed(array, order) for order in likeliest]
    if not all(np.array_equal(x, readings[0], equal_nan=True) for x in readings[1:]):
        raise UserError(
            f"{name} has the shape {list(shape)}, whose axes may be {' or '.join(likeliest)}: {_LETTERS}. "
            "Say which with data.axes."
        )
    return readings[0]


def _transposed(array: np.ndarray, order: str) -> np.ndarray:
    if "M" not in order:
        array = array[..., None]
        order += "M"
    return array.transpose([order.index(axis) for axis in "TMVC"])


def guess_channels(clips: Iterable[np.ndarray], is_flat_skeleton: bool) -> tuple[str, str]:
    """One of `CHANNELS` for clips [T, M, V, C], and a sentence that says why it is in doubt, if it is."""
    finite = (np.nan_to_num(clip, posinf=0, neginf=0) for clip in clips if clip.size)
    poses = [clip[clip.any((2, 3))] for clip in finite]
    by_channels = {
        count: np.concatenate(
            [np.zeros((0, count)), *(x.reshape(-1, count) for x in poses if x.shape[2] == count)]
        )
        for count in (2, 3)
    }
    if len(by_channels[3]):
        return _guess_third(by_channels[3], is_flat_skeleton)
    if len(by_channels[2]):
        return _guess_gaps(by_channels[2], is_flat_skeleton)
    return "xyz", ""


def _guess_gaps(joints: np.ndarray, is_flat_skeleton: bool) -> tuple[str, str]:
    """For joints [n, 2], where 0, 0 is an estimator's mark for an unseen one, or the root of a centred pose."""
    has_zeros = not joints.any(1).all()
    in_picture = (joints < 0).mean() < 0.05
    if not has_zeros or (in_picture and is_flat_skeleton):
        return "xyc" if is_flat_skeleton else "xyz", ""
    doubt = "Some joints are at 0, 0, which may be their place (xyz) or mean that they were not seen (xyc)."
    return "xyc" if in_picture or is_flat_skeleton else "xyz", doubt


def _guess_third(joints: np.ndarray, is_flat_skeleton: bool) -> tuple[str, str]:
    """For joints [n, 3]."""
    third = joints[:, 2]
    in_pixels = np.abs(joints[:, :2]).max() > _LEAST_PIXELS
    if not third.any() or third.min() < (_LOWEST_CONFIDENCE if in_pixels else 0):
        return "xyz", ""
    is_cocos_visibility = np.isin(third, (0, 1, 2)).all()
    doubt = f"The third channel, of {third.min():.3g} … {third.max():.3g}, may be a depth (xyz) or a confidence (xyc)."
    if third.max() <= _HIGHEST_CONFIDENCE or is_cocos_visibility:
        if in_pixels:
            return "xyc", ""
        return "xyc" if is_flat_skeleton else "xyz", doubt
    if in_pixels and third.max() <= 100:  # Percentages, or scores without a bound.
        return "xyc" if is_flat_skeleton else "xyz", doubt
    return "xyz", doubt if is_flat_skeleton else ""
