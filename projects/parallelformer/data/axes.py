"""Works out which axes of a clip's array are its frames T, bodies M, joints V and channels C.

An axis order is a string of those letters, such as "MTVC". Every clip is brought to "TMVC".
"""

from collections.abc import Iterable, Sequence

import numpy as np

from core.errors import CorruptFile

ORDERS = ("TVC", "CTV", "VCT", "TMVC", "MTVC", "CTVM")
"""The orders that are recognised from a shape. `data.axes` may give any other."""
USUAL_BODIES = 2
OTHER_LAYOUTS = 'For other files, see the script under "Other layouts" in projects/parallelformer/README.md.'


def sizes(shape: tuple[int, ...], order: str) -> dict[str, int]:
    """Each axis's length by its letter. An order without M has one body."""
    return {"M": 1} | dict(zip(order, shape, strict=True))


def _fits(shape: tuple[int, ...], order: str, joints: int) -> bool:
    if len(order) != len(shape):
        return False
    size = sizes(shape, order)
    # A fourth channel, such as MediaPipe's visibility, occurs only where the channels come last.
    channel_counts = (2, 3, 4) if order.endswith("C") else (2, 3)
    return size["V"] == joints and size["C"] in channel_counts


def _possible_orders(shape: tuple[int, ...], joints: int) -> list[str]:
    fitting = {order: sizes(shape, order) for order in ORDERS if _fits(shape, order, joints)}
    # An order that gives many bodies in few frames has swapped the two.
    plausible = [order for order, size in fitting.items() if size["M"] <= max(USUAL_BODIES, size["T"] - 1)]
    return plausible or list(fitting)


def common_orders(shapes: Iterable[tuple[int, ...]], joints: int) -> list[str]:
    """The axis orders that fit all these clips of one data set, or those of them with the most axes."""
    readable = {shape for shape in shapes if _possible_orders(shape, joints)}
    evidence = [shape for shape in readable if len(shape) == max(map(len, readable))]
    orders = [order for order in ORDERS if all(order in _possible_orders(x, joints) for x in evidence)]
    # The number of people may change from clip to clip, but the number of channels does not.
    return [order for order in orders if len({sizes(shape, order)["C"] for shape in evidence}) == 1]


def two_readings(name: object, shape: tuple[int, ...], orders: Sequence[str]) -> str:
    """The message that refuses a shape which several orders fit."""
    return (
        f"{name} has the shape {list(shape)}, whose axes may be {' or '.join(orders)}: frames T, bodies M, "
        "joints V and channels C. Say which with data.axes."
    )


def to_tmvc(array: np.ndarray, joints: int, name: str, given: str, usual: str) -> np.ndarray:
    """The clip `name` as [T, M, V, C], where V = `joints`. A shape with no reading, or two, is refused.

    Args:
        array: In any of `ORDERS`, or with a row for each frame: [T, M · V · 3] or [T, V · 2].
        given: The order that is known to hold, if the array has that many axes.
        usual: The data set's order, which is taken where several are possible.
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
        raise CorruptFile(
            f"{name} has the shape {list(shape)}, but the skeleton has {joints} joints: expected {expected}. "
            f"Check skeleton.name (coco17 has 17 joints) and data.axes.\n{OTHER_LAYOUTS}"
        )

    if "M" not in possible[0]:
        array = array[..., None]
    orders = [usual] if usual in possible else possible
    clip, *others = [array.transpose([f"{order}M".index(axis) for axis in "TMVC"]) for order in orders]
    if not all(np.array_equal(other, clip, equal_nan=True) for other in others):
        raise CorruptFile(two_readings(name, shape, possible))
    return clip
