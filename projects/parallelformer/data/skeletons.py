"""Named skeleton layouts: which joints a data set has, and how they are connected."""

from typing import NamedTuple

from ml_collections import ConfigDict


class Layout(NamedTuple):
    """A skeleton's joints, counted from 1 as data sets document them.

    Attributes:
        parents: Each joint's parent, at the other end of its bone. A root is its own parent.
        left, right: The pairs of joints that a flip swaps, in the same order.
        centre: The joint whose first position becomes the origin.
    """

    parents: tuple[int, ...]
    left: tuple[int, ...]
    right: tuple[int, ...]
    centre: int

    @property
    def joints(self) -> int:
        """The number of joints, V."""
        return len(self.parents)

    @property
    def parent_indices(self) -> list[int]:
        """Each joint's parent, counted from 0."""
        return [parent - 1 for parent in self.parents]

    @property
    def flipped(self) -> list[int]:
        """For each joint, the one that takes its place in a flip, counted from 0."""
        partners = dict(zip(self.left + self.right, self.right + self.left, strict=True))
        return [partners.get(joint, joint) - 1 for joint in range(1, self.joints + 1)]


_KINECT_LEFT = (5, 6, 7, 8, 13, 14, 15, 16)
_KINECT_RIGHT = (9, 10, 11, 12, 17, 18, 19, 20)
_UCLA_PARENTS = (2, 3, 3, 3, 3, 5, 6, 7, 3, 9, 10, 11, 1, 13, 14, 15, 1, 17, 18, 19)
_UTD_PARENTS = (2, 2, 2, 3, 2, 5, 6, 7, 2, 9, 10, 11, 4, 13, 14, 15, 4, 17, 18, 19)
_MEDIAPIPE_FACE_PARENTS = (1, 1, 2, 3, 1, 5, 6, 4, 7, 1, 1)
_MEDIAPIPE_ARM_PARENTS = (1, 1, 12, 13, 14, 15, 16, 17, 16, 17, 16, 17)
_MEDIAPIPE_LEG_PARENTS = (12, 13, 24, 25, 26, 27, 28, 29, 28, 29)

LAYOUTS = {
    "ntu": Layout(
        parents=(2, 21, 21, 3, 21, 5, 6, 7, 21, 9, 10, 11, 1, 13, 14, 15, 1, 17, 18, 19, 21, 23, 8, 25, 12),
        left=(*_KINECT_LEFT, 22, 23),
        right=(*_KINECT_RIGHT, 24, 25),
        centre=2,
    ),
    "nw_ucla": Layout(_UCLA_PARENTS, _KINECT_LEFT, _KINECT_RIGHT, centre=2),
    "utd_mhad": Layout(_UTD_PARENTS, _KINECT_LEFT, _KINECT_RIGHT, centre=3),
    "coco17": Layout(
        parents=(1, 1, 1, 2, 3, 1, 1, 6, 7, 8, 9, 6, 7, 12, 13, 14, 15),
        left=tuple(range(2, 17, 2)),
        right=tuple(range(3, 18, 2)),
        centre=12,
    ),
    "openpose18": Layout(
        parents=(2, 2, 2, 3, 4, 2, 6, 7, 3, 9, 10, 6, 12, 13, 1, 1, 15, 16),
        left=(6, 7, 8, 12, 13, 14, 16, 18),
        right=(3, 4, 5, 9, 10, 11, 15, 17),
        centre=2,
    ),
    "openpose25": Layout(
        parents=(2, 2, 2, 3, 4, 2, 6, 7, 2, 9, 10, 11, 9, 13, 14, 1, 1, 16, 17, 15, 20, 15, 12, 23, 12),
        left=(6, 7, 8, 13, 14, 15, 17, 19, 20, 21, 22),
        right=(3, 4, 5, 10, 11, 12, 16, 18, 23, 24, 25),
        centre=9,
    ),
    "mediapipe33": Layout(
        parents=_MEDIAPIPE_FACE_PARENTS + _MEDIAPIPE_ARM_PARENTS + _MEDIAPIPE_LEG_PARENTS,
        left=(2, 3, 4, *range(8, 33, 2)),
        right=(5, 6, 7, *range(9, 34, 2)),
        centre=24,
    ),
}
POSE_ESTIMATOR_LAYOUTS = ("coco17", "openpose18", "openpose25", "mediapipe33")
"""The layouts of joints that are found in pictures. The others are a depth camera's."""


def layout_of(config: ConfigDict) -> Layout:
    """The layout that `skeleton.name` names or, for "custom", the one that the section's other keys give."""
    skeleton = config.skeleton
    if skeleton.name in LAYOUTS:
        return LAYOUTS[skeleton.name]
    return Layout(skeleton.parents, skeleton.left, skeleton.right, skeleton.centre)
