"""Augmentation and input streams, for whole batches of clips [N, M, T, V, 3]. Absent bodies stay zero."""

import dataclasses
import math

import torch
from torch import Tensor

from core import rng
from core.data.augment import where_rows
from projects.parallelformer.data.skeletons import Layout
from projects.parallelformer.masking import motion

STREAMS = ("joint", "bone", "velocity", "bone_velocity")
_X, _Y, _Z = range(3)
_POWER_EPS = 1e-12


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The geometric augmentation. Each field is the `augment` key of its name.

    Attributes:
        move, flip, rotate: The probability of applying the function of that name to a clip.
        rotate_radians: The largest angle of `rotate`, about each axis.
        turn_degrees: Every clip is turned about the vertical axis, y, by up to this either way.
    """

    move: float
    flip: float
    rotate: float
    rotate_radians: float
    turn_degrees: float


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Turns joints, as the source read them, into the model's input.

    Attributes:
        stream: One of `STREAMS`.
        unit_variance: Scales each clip to a mean square of 1.
        confidences: The joints are 2-D, and the third channel is a confidence.
    """

    layout: Layout
    stream: str
    unit_variance: bool
    confidences: bool
    augmentation: Augmentation

    def __call__(self, clips: Tensor, keys: Tensor | None = None) -> Tensor:
        """The input [N, M, T, V, 3]. It is augmented if there are random `keys` [N], as in training."""
        augment_clips = augment_2d if self.confidences else augment
        derive_stream = to_input_2d if self.confidences else to_input
        if keys is not None:
            clips = augment_clips(clips, keys, self.layout, self.augmentation)
        return derive_stream(clips, self.layout, self.stream, self.unit_variance)


def _select_joints(clips: Tensor, order: list[int]) -> Tensor:
    return clips.index_select(3, torch.tensor(order).to(clips.device, non_blocking=True))


def _rotate_about(clips: Tensor, axis: int, radians: Tensor) -> Tensor:
    """A right-handed rotation about one axis, by angles that broadcast against [N, M, T, V]."""
    coordinates = list(clips.unbind(4))
    first_axis = (axis + 1) % 3
    second_axis = (axis + 2) % 3
    first = coordinates[first_axis]
    second = coordinates[second_axis]
    cos = radians.cos()
    sin = radians.sin()
    coordinates[first_axis] = cos * first - sin * second
    coordinates[second_axis] = sin * first + cos * second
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


def _sometimes(keys: Tensor, name: str, probability: float, changed: Tensor, unchanged: Tensor) -> Tensor:
    return where_rows(rng.bernoulli(rng.fold(keys, name), probability), changed, unchanged)


def _move_and_flip(clips: Tensor, keys: Tensor, layout: Layout, options: Augmentation) -> Tensor:
    if options.move:
        clips = _sometimes(keys, "move", options.move, move(clips, _random_move_ends(keys)), clips)
    if options.flip:
        clips = _sometimes(keys, "flip", options.flip, flip(clips, layout), clips)
    return clips


def augment(clips: Tensor, keys: Tensor, layout: Layout, options: Augmentation) -> Tensor:
    """Applies `move`, `flip` and `rotate`, each with its probability, and then turns about the vertical.

    Args:
        keys: [N], each clip's random key.
    """
    clips = _move_and_flip(clips, keys, layout, options)
    if options.rotate:
        angles = rng.uniform(rng.fold(keys, "angles"), (3,), -options.rotate_radians, options.rotate_radians)
        clips = _sometimes(keys, "rotate", options.rotate, rotate(clips, angles), clips)
    if options.turn_degrees:
        limit = math.radians(options.turn_degrees)
        clips = _rotate_about(clips, _Y, rng.uniform(rng.fold(keys, "turn"), (1, 1, 1), -limit, limit))
    return clips


def augment_2d(clips: Tensor, keys: Tensor, layout: Layout, options: Augmentation) -> Tensor:
    """`augment` for x, y and a confidence: it rotates only in the picture's plane, and does not turn.

    It may shift an unseen joint, which `to_input_2d` sets back to zero.
    """
    clips = _move_and_flip(clips, keys, layout, options)
    if options.rotate:
        limit = options.rotate_radians
        angles = rng.uniform(rng.fold(keys, "angles"), (1, 1, 1), -limit, limit)
        clips = _sometimes(keys, "rotate", options.rotate, _rotate_about(clips, _Z, angles), clips)
    return clips


def to_input(clips: Tensor, layout: Layout, stream: str, unit_variance: bool = False) -> Tensor:
    """Derives one of `STREAMS`. A bone is a joint minus its parent; a velocity is x[t + 1] − x[t].

    Args:
        unit_variance: Then divides each clip by the root mean square of its present bodies' values.
    """
    present_poses = clips.flatten(3).ne(0).any(3).sum((1, 2))
    if "bone" in stream:
        clips = clips - _select_joints(clips, layout.parent_indices)
    if "velocity" in stream:
        clips = motion(clips)
    if unit_variance:
        clips = _to_unit_power(clips, value_count=3 * layout.joints * present_poses.clamp(min=1))
    return clips


def to_input_2d(clips: Tensor, layout: Layout, stream: str, unit_variance: bool = False) -> Tensor:
    """`to_input` for x, y and a confidence.

    A bone or a velocity takes the lower confidence of its two ends, and is zero if either was not seen. The
    confidence is never scaled.
    """
    points = clips[..., :2]
    confidence = clips[..., 2:]
    if "bone" in stream:
        points = points - _select_joints(points, layout.parent_indices)
        confidence = confidence.minimum(_select_joints(confidence, layout.parent_indices))
    if "velocity" in stream:
        points = motion(points)
        next_confidence = torch.cat([confidence[:, :, 1:], confidence[:, :, -1:]], 2)
        confidence = confidence.minimum(next_confidence)
    seen = confidence > 0
    points = points * seen
    if unit_variance:
        points = _to_unit_power(points, value_count=2 * seen.flatten(1).sum(1).clamp(min=1))
    return torch.cat([points, confidence], 4)


def _to_unit_power(clips: Tensor, value_count: Tensor) -> Tensor:
    """Scales each clip so that its sum of squares is its `value_count` [N]."""
    mean_square = clips.flatten(1).square().sum(1) / value_count
    return clips * torch.rsqrt(mean_square + _POWER_EPS).view(-1, 1, 1, 1, 1)
