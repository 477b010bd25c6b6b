"""Works out what the axes and channels of a clip's array are: frames T, bodies M, joints V and channels C."""

from collections.abc import Iterable

import numpy as np

from core.errors import UserError

ORDERS = ("TVC", "CTV", "VCT", "TMVC", "MTVC", "CTVM")
CHANNELS = ("xyz", "xyc")
_USUAL_BODIES, _HIGHEST_CONFIDENCE = 2, 1.5
_PIXELS = 20


def _fits(shape: tuple[int, ...], order: str, joints: int) -> bool:
    sizes = dict(zip(order, shape, strict=False))
    return len(order) == len(shape) and sizes["V"] == joints and sizes["C"] in (2, 3)


def _oddness(shape: tuple[int, ...], order: str) -> tuple[bool, bool]:
    """A clip has more frames than bodies, and seldom over two bodies."""
    sizes = {"M": 1} | dict(zip(order, shape, strict=True))
    return sizes["M"] > 1 and sizes["T"] <= sizes["M"], sizes["M"] > _USUAL_BODIES


def in_order(array: np.ndarray, joints: int, name: str, given: str = "") -> np.ndarray:
    """[T, M, V, C], from the order `given`, or else the one of `ORDERS` that fits, or [T, M · V · 3]."""
    shape = array.shape
    if not given and len(shape) == 2 and shape[1] and shape[1] % (3 * joints) == 0:
        return array.reshape(shape[0], shape[1] // (3 * joints), joints, 3)
    fitting = [order for order in ([given] if given else ORDERS) if _fits(shape, order, joints)]
    if not fitting:
        raise UserError(
            f"{name} has the shape {list(shape)}, but the skeleton has {joints} joints: expected "
            + (
                f"the axes {given}."
                if given
                else f"[T, {joints}, 3], [T, M, {joints}, 3] or [3, T, {joints}, M]."
            )
            + " Check skeleton.name (coco17 has 17 joints) and data.axes."
        )
    least = min(_oddness(shape, order) for order in fitting)
    likeliest = [order for order in fitting if _oddness(shape, order) == least]
    readings = [_transposed(array, order) for order in likeliest]
    if not all(np.array_equal(x, readings[0], equal_nan=True) for x in readings[1:]):
        raise UserError(
            f"{name} has the shape {list(shape)}, whose axes may be "
            f"{' or '.join(likeliest)}: frames T, bodies M, "
            "joints V and channels C. Say which with data.axes."
        )
    return readings[0]


def _transposed(array: np.ndarray, order: str) -> np.ndarray:
    if "M" not in order:
        array, order = array[..., None], order + "M"
    return array.transpose([order.index(axis) for axis in "TMVC"])


def guess_channels(clips: Iterable[np.ndarray], is_flat_skeleton: bool) -> tuple[str, bool]:
    """One of `CHANNELS` for clips [T, M, V, C], and whether that is beyond doubt."""
    bodies = [clip[clip.any((2, 3))] for clip in map(np.nan_to_num, clips)]
    if not any(map(len, bodies)):
        return "xyz", True
    if all(x.shape[2] == 2 for x in bodies):  # Unseen joints then need the care that confidences get.
        has_gaps = any(not x.any(2).all() for x in bodies)
        return "xyc" if is_flat_skeleton or has_gaps else "xyz", True
    joints = np.concatenate([x.reshape(-1, 3) for x in bodies if x.shape[2] == 3])
    last = joints[:, 2]
    if not (last.any() and last.min() >= 0 and last.max() <= _HIGHEST_CONFIDENCE):
        return "xyz", True
    if np.abs(joints[:, :2]).max() > _PIXELS:
        return "xyc", True
    return "xyc" if is_flat_skeleton else "xyz", last.max() > 1 and not is_flat_skeleton
