"""Draws clips for the report."""

import numpy as np
from torch import Tensor

from projects.parallelformer.skeletons import Layout

_HEIGHT, _WIDTH = 128, 84


def strip(
    clip: Tensor, layout: Layout, count: int, hidden: Tensor | None = None, *, confidences: bool = False
) -> np.ndarray:
    """`count` frames of a clip [M, T, V, 3], from the front. `hidden` [M, T, V] joints are orange.

    Args:
        confidences: The joints are in a picture's coordinates, with y down. Unseen ones are not drawn.
    """
    from PIL import Image, ImageDraw

    flat, present = clip[..., :2].numpy() * [1, 1 if confidences else -1], clip.flatten(2).any(2).numpy()
    drawn = clip[..., 2].numpy() > 0 if confidences else present[..., None].repeat(clip.shape[2], 2)
    seen = flat[drawn] if drawn.any() else np.zeros((1, 2))
    size = np.array([_WIDTH, _HEIGHT])
    zoom = ((size - 8) / (np.ptp(seen, axis=0) + 1e-9)).min()
    flat = (flat - (seen.max(0) + seen.min(0)) / 2) * zoom + size / 2
    pen = ImageDraw.Draw(canvas := Image.new("RGB", (count * _WIDTH, _HEIGHT), "white"))
    for place, frame in enumerate(np.linspace(0, clip.shape[1] - 1, count).round().astype(int)):
        for body in np.flatnonzero(present[:, frame]):
            joints = (flat[body, frame] + [place * _WIDTH, 0]).tolist()
            numbers = np.flatnonzero(drawn[body, frame]).tolist()
            for number in numbers:
                if (parent := layout.parents[number] - 1) in numbers:
                    pen.line([*joints[number], *joints[parent]], "#999")
            for number in numbers:
                pen.circle(
                    joints[number],
                    2,
                    "#d55e00" if hidden is not None and hidden[body, frame, number] else "#0072b2",
                )
    return np.asarray(canvas)
