"""Augmentation and input streams, for whole batches of clips [N, M, T, V, 3]. Absent bodies stay zero."""

import math
from types import SimpleNamespace

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data.augment import where_rows
from projects.parallelformer.data.skeletons import Layout, layout_of

STREAMS = ("joint", "bone", "velocity", "bone_velocity")
_X, _Y, _Z = range(3)
_POWER_EPS = 1e-12


class Preprocessing:
    """Turns joints, as the source read them, into the model's input.

    Args:
        confidences: The joints are 2-D, and the third channel is a confidence, which is never scaled.
    """

    def __init__(self, config: ConfigDict, confidences: bool = False) -> None:
        self.layout = layout_of(config)
        self.confidences = confidences
        self.stream = config.data.stream
        self.unit_variance = config.data.unit_variance
        self.options = SimpleNamespace(**config.augment)  # Plain attributes, which torch.compile can trace.

    def __call__(self, clips: Tensor, keys: Tensor | None = None) -> Tensor:
        """The input [N, M, T, V, 3]. It is augmented if there are random `keys` [N], as in training."""
        if keys is not None:
            clips = self.augment(clips, keys)
        return self._stream_2d(clips) if self.confidences else self._stream(clips)

    def _stream(self, clips: Tensor) -> Tensor:
        """A bone is a joint minus its parent, and a velocity is x[t + 1] − x[t]."""
        present_poses = clips.flatten(3).ne(0).any(3).sum((1, 2))
        return self._scaled(self._differences(clips), 3 * self.layout.joints * present_poses.clamp(min=1))

    def _stream_2d(self, clips: Tensor) -> Tensor:
        """A bone or a velocity takes the lower confidence of its two ends, and is zero if one is unseen."""
        confidence = clips[..., 2:]
        if "bone" in self.stream:
            confidence = confidence.minimum(_select_joints(confidence, self.layout.parent_indices))
        if "velocity" in self.stream:
            confidence = confidence.minimum(torch.cat([confidence[:, :, 1:], confidence[:, :, -1:]], 2))
        seen = confidence > 0
        points = self._differences(clips[..., :2]) * seen
        return torch.cat([self._scaled(points, 2 * seen.flatten(1).sum(1).clamp(min=1)), confidence], 4)

    def _differences(self, points: Tensor) -> Tensor:
        if "bone" in self.stream:
            points = points - _select_joints(points, self.layout.parent_indices)
        return motion(points) if "velocity" in self.stream else points

    def _scaled(self, points: Tensor, value_count: Tensor) -> Tensor:
        """Under `data.unit_variance`, each clip over the root mean square of its `value_count` [N] values."""
        if not self.unit_variance:
            return points
        mean_square = points.flatten(1).square().sum(1) / value_count
        return points * torch.rsqrt(mean_square + _POWER_EPS).view(-1, 1, 1, 1, 1)

    def augment(self, clips: Tensor, keys: Tensor) -> Tensor:
        """Applies `move`, `flip` and `rotate`, each with its probability, and then turns about the vertical.

        2-D joints rotate only in the picture's plane, and do not turn. An unseen one may be shifted, and
        `_stream_2d` sets it back to zero.
        """
        options = self.options

        def chosen(name: str, probability: float) -> Tensor:
            return rng.bernoulli(rng.fold(keys, name), probability)

        if options.move:
            clips = where_rows(chosen("move", options.move), move(clips, _random_move_ends(keys)), clips)
        if options.flip:
            clips = where_rows(chosen("flip", options.flip), flip(clips, self.layout), clips)
        if options.rotate:
            shape = (1, 1, 1) if self.confidences else (3,)
            limit = options.rotate_radians
            angles = rng.uniform(rng.fold(keys, "angles"), shape, -limit, limit)
            rotated = _rotate_about(clips, _Z, angles) if self.confidences else rotate(clips, angles)
            clips = where_rows(chosen("rotate", options.rotate), rotated, clips)
        if options.turn_degrees and not self.confidences:
            limit = math.radians(options.turn_degrees)
            clips = _rotate_about(clips, _Y, rng.uniform(rng.fold(keys, "turn"), (1, 1, 1), -limit, limit))
        return clips


def _select_joints(clips: Tensor, order: list[int]) -> Tensor:
    return clips.index_select(3, torch.tensor(order).to(clips.device, non_blocking=True))


def _rotate_about(clips: Tensor, axis: int, radians: Tensor) -> Tensor:
    """A right-handed rotation about one axis, by angles that broadcast against [N, M, T, V]."""
    coordinates = list(clips.unbind(4))
    first, second = (axis + 1) % 3, (axis + 2) % 3
    a, b = coordinates[first], coordinates[second]
    cos, sin = radians.cos(), radians.sin()
    coordinates[first] = cos * a - sin * b
    coordinates[second] = sin * a + cos * b
    return torch.stack(coordinates, 4)


def rotate(clips: Tensor, angles: Tensor) -> Tensor:
    """Applies Rz(−c) · Ry(−b) · Rx(−a) to each clip, for its `angles` [N, 3] = (a, b, c) in radians."""
    for axis in (_X, _Y, _Z):
        clips = _rotate_about(clips, axis, -angles[:, axis, None, None, None])
    return clips


def move(clips: Tensor, ends: Tensor) -> Tensor:
    """Rotates, scales and shifts x and y, by amounts that change linearly over each clip.

    Args:
        ends: [N, 4, 2]: the degrees, the scale, the x shift and the y shift, at the first and the last frame.
    """
    progress = torch.linspace(0, 1, clips.shape[2], device=clips.device)
    per_frame = ends[..., :1] + progress * (ends[..., 1:] - ends[..., :1])
    degrees, scale, shift_x, shift_y = per_frame[:, :, None, :, None].unbind(1)
    x, y, z = _rotate_about(clips, _Z, degrees.deg2rad()).unbind(4)
    moved = torch.stack([scale * x + shift_x, scale * y + shift_y, z], 4)
    present = clips.flatten(3).any(3)[..., None, None]
    return moved * present


def _random_move_ends(keys: Tensor) -> Tensor:
    """Upstream's choices for `move`: 0°, ±5° or ±10°; a scale of 1 or 1 ± 0.1; shifts of 0, ±0.1 or ±0.2."""

    def steps(stream: int, most: int) -> Tensor:
        """[N, 2] whole numbers from −most to most."""
        return rng.randint(rng.fold(keys, "ends", stream), 2 * most + 1, (2,)) - most

    degrees = 5.0 * steps(0, most=2)
    scale = 1 + 0.1 * steps(1, most=1)
    shift_x = 0.1 * steps(2, most=2)
    shift_y = 0.1 * steps(3, most=2)
    return torch.stack([degrees, scale, shift_x, shift_y], 1)


def flip(clips: Tensor, layout: Layout) -> Tensor:
    """Swaps left and right joints. As in upstream, no coordinate is negated."""
    return _select_joints(clips, layout.flipped)


def motion(clips: Tensor, stride: int = 1) -> Tensor:
    """x[t + stride] − x[t] for clips [N, M, T, V, C], and zero in the last `stride` frames."""
    differences = clips[:, :, stride:] - clips[:, :, :-stride]
    return torch.cat([differences, torch.zeros_like(clips[:, :, :stride])], 2)
