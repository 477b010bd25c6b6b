"""Works out which axes of a clip's array are its frames T, bodies M, joints V and channels C.

An axis order is a string of those letters, such as "MTVC". Every clip is brought to "TMVC".
"""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from core.errors import UserError

_log = logging.getLogger(__name__)
Shape: TypeAlias = tuple[int, ...]
ORDERS = ("TVC", "CTV", "VCT", "TMVC", "MTVC", "CTVM")
"""The orders that are recognised from a shape. `data.axes` may give any other."""
_USUAL_BODIES = 2
_LEGEND = "frames T, bodies M, joints V and channels C"


class _Oddities(NamedTuple):
    """What would be unusual about a clip in some axis order. The worst comes first, for comparing."""

    fewer_frames_than_bodies: bool
    many_bodies: bool
    four_channels: bool


def _sizes(shape: Shape, order: str) -> dict[str, int]:
    """Each axis's length by its letter. An order without M has one body."""
    return {"M": 1} | dict(zip(order, shape, strict=True))


def _fits(shape: Shape, order: str, joints: int) -> bool:
    if len(order) != len(shape):
        return False
    sizes = _sizes(shape, order)
    # A fourth channel, such as MediaPipe's visibility, occurs only where the channels come last.
    channel_counts = (2, 3, 4) if order.endswith("C") else (2, 3)
    return sizes["V"] == joints and sizes["C"] in channel_counts


def _oddities(shape: Shape, order: str) -> _Oddities:
    sizes = _sizes(shape, order)
    return _Oddities(
        fewer_frames_than_bodies=sizes["M"] > 1 and sizes["T"] <= sizes["M"],
        many_bodies=sizes["M"] > _USUAL_BODIES,
        four_channels=sizes["C"] == 4,
    )


def _is_short_crowd(shape: Shape, order: str) -> bool:
    """Whether the order gives many bodies in few frames, which means that it has swapped the two."""
    oddities = _oddities(shape, order)
    return oddities.many_bodies and oddities.fewer_frames_than_bodies


def _possible_orders(shape: Shape, joints: int) -> list[str]:
    fitting = [order for order in ORDERS if _fits(shape, order, joints)]
    plausible = [order for order in fitting if not _is_short_crowd(shape, order)]
    return plausible or fitting


def _likeliest_orders(shapes: Sequence[Shape], orders: Sequence[str]) -> list[str]:
    """The orders under which even the oddest of the clips is the least odd."""
    worst = {}
    for order in orders:
        worst[order] = max(_oddities(shape, order) for shape in shapes)
    return [order for order in orders if worst[order] == min(worst.values())]


def _fits_all(shapes: Sequence[Shape], order: str, joints: int) -> bool:
    if not all(order in _possible_orders(shape, joints) for shape in shapes):
        return False
    # The number of people may change from clip to clip, but the number of channels does not.
    return len({_sizes(shape, order)["C"] for shape in shapes}) == 1


def usual_order(shapes: Iterable[Shape], joints: int, where: object, documented: str = "") -> str:
    """The axis order that some clips of one data set point to together, or "" if there is no single one.

    It warns if another order could be meant.

    Args:
        joints: The skeleton's number of joints.
        where: Names the data set in that warning.
        documented: The order that the set's format prescribes, which is taken unless another is likelier.
    """
    readable = sorted({shape for shape in shapes if _possible_orders(shape, joints)})
    if not readable:
        return ""
    most_axes = max(len(shape) for shape in readable)
    evidence = [shape for shape in readable if len(shape) == most_axes]
    possible = [order for order in ORDERS if _fits_all(evidence, order, joints)]
    likeliest = _likeliest_orders(evidence, possible)
    if documented in likeliest:
        return documented
    if len(likeliest) != 1:
        return ""
    if len(possible) > 1:
        _log.warning(
            "The clips of %s have shapes such as %s, whose axes may be %s: %s. "
            "Taking %s; data.axes settles it.",
            where,
            list(evidence[0]),
            " or ".join(possible),
            _LEGEND,
            likeliest[0],
        )
    return likeliest[0]


def to_tmvc(array: np.ndarray, joints: int, name: str, given: str = "", usual: str = "") -> np.ndarray:
    """The clip as [T, M, V, C]. A shape that does not fit, or that has two readings, is refused.

    Args:
        array: In any of `ORDERS`, or with a row for each frame: [T, M · V · 3] or [T, V · 2].
        joints: The skeleton's number of joints, V.
        name: Names the clip in errors.
        given: The order that is known to hold, if the array has that many axes.
        usual: The order to take where several are possible. See `usual_order`.
    """
    shape = array.shape
    if array.ndim == 2:
        frames, columns = shape
        if columns > 0 and columns % (3 * joints) == 0:
            return array.reshape(frames, columns // (3 * joints), joints, 3)
        if columns == 2 * joints:
            return array.reshape(frames, 1, joints, 2)

    if len(given) == array.ndim:
        possible = [given] if _fits(shape, given, joints) else []
        expected = f"the axes {given}"
    else:
        possible = _possible_orders(shape, joints)
        expected = f"[T, {joints}, 3], [T, M, {joints}, 3], [M, T, {joints}, 3] or [3, T, {joints}, M]"
    if not possible:
        raise UserError(
            f"{name} has the shape {list(shape)}, but the skeleton has {joints} joints: expected {expected}. "
            "Check skeleton.name (coco17 has 17 joints) and data.axes."
        )

    likeliest = [usual] if usual in possible else _likeliest_orders([shape], possible)
    clip, *other_readings = [_transposed(array, order) for order in likeliest]
    if not all(np.array_equal(other, clip, equal_nan=True) for other in other_readings):
        raise UserError(
            f"{name} has the shape {list(shape)}, whose axes may be {' or '.join(likeliest)}: {_LEGEND}. "
            "Say which with data.axes."
        )
    return clip


def _transposed(array: np.ndarray, order: str) -> np.ndarray:
    if "M" not in order:
        array = array[..., None]
        order += "M"
    return array.transpose([order.index(axis) for axis in "TMVC"])
