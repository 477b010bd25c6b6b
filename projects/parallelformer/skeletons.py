"""Named skeleton layouts."""

from typing import NamedTuple

from ml_collections import ConfigDict


class Layout(NamedTuple):
    """Joints are counted from 1, as data sets document them.

    Attributes:
        parents: Each joint's parent, at the other end of its bone.
        left: Joints that a flip swaps with those of `right`, in order.
        centre: The joint whose first position becomes the origin.
    """

    parents: tuple[int, ...]
    left: tuple[int, ...]
    right: tuple[int, ...]
    centre: int

    @property
    def joints(self) -> int:
        return len(self.parents)

    @property
    def flipped(self) -> list[int]:
        """For each joint, the 0-based joint that takes its place in a flip."""
        swaps = dict(zip(self.left + self.right, self.right + self.left, strict=True))
        return [swaps.get(joint, joint) - 1 for joint in range(1, self.joints + 1)]


_LEFT, _RIGHT = (5, 6, 7, 8, 13, 14, 15, 16), (9, 10, 11, 12, 17, 18, 19, 20)
LAYOUTS = {
    "ntu": Layout(
        (2, 21, 21, 3, 21, 5, 6, 7, 21, 9, 10, 11, 1, 13, 14, 15, 1, 17, 18, 19, 21, 23, 8, 25, 12),
        (*_LEFT, 22, 23),
        (*_RIGHT, 24, 25),
        centre=2,
    ),
    "nw_ucla": Layout(
        (2, 3, 3, 3, 3, 5, 6, 7, 3, 9, 10, 11, 1, 13, 14, 15, 1, 17, 18, 19), _LEFT, _RIGHT, centre=2
    ),
    "utd_mhad": Layout(
        (2, 2, 2, 3, 2, 5, 6, 7, 2, 9, 10, 11, 4, 13, 14, 15, 4, 17, 18, 19), _LEFT, _RIGHT, centre=3
    ),
    "coco17": Layout(
        (1, 1, 1, 2, 3, 1, 1, 6, 7, 8, 9, 6, 7, 12, 13, 14, 15),
        tuple(range(2, 17, 2)),
        tuple(range(3, 18, 2)),
        centre=12,
    ),
    "openpose18": Layout(
        (2, 2, 2, 3, 4, 2, 6, 7, 3, 9, 10, 6, 12, 13, 1, 1, 15, 16),
        (6, 7, 8, 12, 13, 14, 16, 18),
        (3, 4, 5, 9, 10, 11, 15, 17),
        centre=2,
    ),
    "openpose25": Layout(
        (2, 2, 2, 3, 4, 2, 6, 7, 2, 9, 10, 11, 9, 13, 14, 1, 1, 16, 17, 15, 20, 15, 12, 23, 12),
        (6, 7, 8, 13, 14, 15, 17, 19, 20, 21, 22),
        (3, 4, 5, 10, 11, 12, 16, 18, 23, 24, 25),
        centre=9,
    ),
}
FLAT_LAYOUTS = ("coco17", "openpose18", "openpose25")
"""Those of 2-D pose estimators."""


def layout_of(config: ConfigDict) -> Layout:
    """The layout that `skeleton.name` names, or for "custom" the one that the section's other keys give."""
    return LAYOUTS.get(config.skeleton.name) or Layout(*(config.skeleton[key] for key in Layout._fields))
