"""Draws clips as stick figures, for the report and for --mode=inspect."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from core import rng
from core.data import Batch, Source, name_of
from core.reporting import Html, Tile, gallery
from projects.parallelformer import masking
from projects.parallelformer.data.skeletons import Layout
from projects.parallelformer.data.transforms import Preprocessing
from projects.parallelformer.losses import MaskedPrediction

# In pixels.
_FRAME_WIDTH = 84
_FRAME_HEIGHT = 128
_MARGIN = 4
_JOINT_RADIUS = 2

_GREY = "#999"
_BLUE = "#0072b2"
_ORANGE = "#d55e00"
_FRAMES_PER_EXAMPLE = 4
_MASKED_EXAMPLES = 3
_FRAMES_PER_MASKED_EXAMPLE = 10


def show(preprocessing: Preprocessing, classes: Sequence[str], batch: Batch) -> list[Tile]:
    """A few frames of each of a batch's clips, captioned with its class."""
    tiles = []
    for clip, label in zip(batch["clip"], batch["label"].tolist(), strict=True):
        pixels = strip(clip, preprocessing.layout, _FRAMES_PER_EXAMPLE, confidences=preprocessing.confidences)
        tiles.append(Tile(pixels, classes[label] if label >= 0 else ""))
    return tiles


def masked_examples(preprocessing: Preprocessing, objective: MaskedPrediction, source: Source) -> Html:
    """A gallery of a few evenly spaced clips, each with a mask that pretraining could draw for it."""
    patch_frames, patch_joints = objective.patch
    tiles = []
    for index in range(0, len(source), math.ceil(len(source) / _MASKED_EXAMPLES)):
        clips = source.read(np.array([index]), None)["clip"]
        steps = clips.shape[2] // patch_frames
        visible = objective.sample_visible(preprocessing(clips), rng.key(index)[None])
        hidden_tokens = masking.hidden_mask(visible, steps)
        hidden_joints = hidden_tokens.repeat_interleave(patch_frames, 1).repeat_interleave(patch_joints, 2)
        count = min(_FRAMES_PER_MASKED_EXAMPLE, steps)
        pixels = strip(
            clips[0], preprocessing.layout, count, hidden_joints, confidences=preprocessing.confidences
        )
        tiles.append(Tile(pixels, name_of(source, index)))
    return gallery("Training clips, with the masked joints in orange", tiles)


def strip(
    clip: Tensor, layout: Layout, count: int, hidden: Tensor | None = None, *, confidences: bool = False
) -> np.ndarray:
    """Evenly spaced frames of a clip, side by side and seen from the front, as uint8 pixels [H, W, 3].

    Args:
        clip: [M, T, V, 3], with y up.
        count: The number of frames to draw.
        hidden: [M, T, V], true for the joints to draw in orange.
        confidences: The joints are x, y (downwards) and a confidence. Unseen ones are left out.
    """
    from PIL import Image, ImageDraw

    joints = clip.numpy()
    if confidences:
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
            for joint, parent in enumerate(layout.parent_indices):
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
