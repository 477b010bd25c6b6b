"""Draws clips for the report."""

import numpy as np
from torch import Tensor

from projects.parallelformer.skeletons import Layout

_HEIGHT, _WIDTH = 128, 84


def strip(clip: Tensor, layout: Layout, count: int, hidden: Tensor | None = None) -> np.ndarray:
    """`count` frames of a clip [M, T, V, 3], from the front. `hidden` [M, T, V] joints are orange."""
    from PIL import Image, ImageDraw

    flat, present = clip[..., :2].numpy() * [1, -1], clip.flatten(2).any(2).numpy()
    seen = flat[present].reshape(-1, 2) if present.any() else np.zeros((1, 2))
    size = np.array([_WIDTH, _HEIGHT])
    zoom = ((size - 8) / (np.ptp(seen, axis=0) + 1e-9)).min()
    flat = (flat - (seen.max(0) + seen.min(0)) / 2) * zoom + size / 2
    pen = ImageDraw.Draw(canvas := Image.new("RGB", (count * _WIDTH, _HEIGHT), "white"))
    for place, frame in enumerate(np.linspace(0, clip.shape[1] - 1, count).round().astype(int)):
        for body in np.flatnonzero(present[:, frame]):
            joints = (flat[body, frame] + [place * _WIDTH, 0]).tolist()
            for joint, parent in zip(joints, layout.parents, strict=True):
                pen.line([*joint, *joints[parent - 1]], "#999")
            for number, joint in enumerate(joints):
                pen.circle(
                    joint, 2, "#d55e00" if hidden is not None and hidden[body, frame, number] else "#0072b2"
                )
    return np.asarray(canvas)
