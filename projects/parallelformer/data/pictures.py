"""Draws clips as stick figures, for the report and for --mode=inspect."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from core.data import Batch
from core.reporting import Tile
from projects.parallelformer.data.transforms import Preprocessing

# In pixels.
_FRAME_WIDTH = 84
_FRAME_HEIGHT = 128
_MARGIN = 4
_JOINT_RADIUS = 2

_GREY = "#999"
_BLUE = "#0072b2"
_ORANGE = "#d55e00"
_FRAMES_PER_EXAMPLE = 4


def show(preprocessing: Preprocessing, classes: Sequence[str], batch: Batch) -> list[Tile]:
    """A few frames of each of a batch's clips, captioned with its class."""
    return [
        Tile(strip(preprocessing, clip, _FRAMES_PER_EXAMPLE), classes[label] if label >= 0 else "")
        for clip, label in zip(batch["clip"], batch["label"].tolist(), strict=True)
    ]


def strip(preprocessing: Preprocessing, clip: Tensor, count: int, hidden: Tensor | None = None) -> np.ndarray:
    """Evenly spaced frames of a clip, side by side and seen from the front, as uint8 pixels [H, W, 3].

    Args:
        clip: [M, T, V, 3], with y up. 2-D joints have y down, and the unseen ones are left out.
        count: The number of frames to draw.
        hidden: [M, T, V], true for the joints to draw in orange.
    """
    from PIL import Image, ImageDraw

    joints = clip.numpy()
    if preprocessing.confidences:
        is_drawn = joints[..., 2] > 0
        points = joints[..., :2]
    else:
        is_drawn = np.broadcast_to(joints.any((2, 3), keepdims=True), joints.shape)[..., 0]
        points = joints[..., :2] * [1, -1]
    points = _fitted_to_frame(points, is_drawn)

    canvas = Image.new("RGB", (count * _FRAME_WIDTH, _FRAME_HEIGHT), "white")
    pen = ImageDraw.Draw(canvas)
    frames = np.linspace(0, clip.shape[1] - 1, count).round().astype(int)
    for column, frame in enumerate(frames):
        for body in range(len(clip)):
            pose = (points[body, frame] + [column * _FRAME_WIDTH, 0]).tolist()
            drawn = np.flatnonzero(is_drawn[body, frame]).tolist()
            for joint, parent in enumerate(preprocessing.layout.parent_indices):
                if joint in drawn and parent in drawn:
                    pen.line([*pose[joint], *pose[parent]], _GREY)
            for joint in drawn:
                is_hidden = hidden is not None and hidden[body, frame, joint]
                pen.circle(pose[joint], _JOINT_RADIUS, _ORANGE if is_hidden else _BLUE)
    return np.asarray(canvas)


def _fitted_to_frame(points: np.ndarray, is_drawn: np.ndarray) -> np.ndarray:
    """Points [..., 2] in pixels, scaled and shifted so that all the drawn ones fit one frame."""
    drawn = points[is_drawn] if is_drawn.any() else np.zeros((1, 2))
    size = np.array([_FRAME_WIDTH, _FRAME_HEIGHT])
    zoom = ((size - 2 * _MARGIN) / (np.ptp(drawn, axis=0) + 1e-9)).min()
    middle = (drawn.max(0) + drawn.min(0)) / 2
    return (points - middle) * zoom + size / 2
