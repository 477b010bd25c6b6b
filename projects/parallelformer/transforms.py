"""Augmentation and input streams, for whole batches of clips [N, M, T, V, 3]. Absent bodies stay zero."""

import math

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data.augment import where_rows
from projects.parallelformer.masking import motion
from projects.parallelformer.skeletons import Layout, layout_of

STREAMS = ("joint", "bone", "velocity", "bone_velocity")


def _joints(clips: Tensor, order: list[int]) -> Tensor:
    return clips.index_select(3, torch.tensor(order).to(clips.device, non_blocking=True))


def _turn(clips: Tensor, angle: Tensor, axis: int) -> Tensor:
    """A right-handed rotation about an axis, by radians that broadcast against [N, M, T, V]."""
    xyz, first, second = list(clips.unbind(4)), (axis + 1) % 3, (axis + 2) % 3
    cos, sin = angle.cos(), angle.sin()
    xyz[first], xyz[second] = cos * xyz[first] - sin * xyz[second], sin * xyz[first] + cos * xyz[second]
    return torch.stack(xyz, 4)


def rotate(clips: Tensor, angles: Tensor) -> Tensor:
    """Rz(−c) · Ry(−b) · Rx(−a), for each clip's `angles` [N, 3] = (a, b, c) in radians."""
    for axis in range(3):
        clips = _turn(clips, -angles[:, axis, None, None, None], axis)
    return clips


def move(clips: Tensor, ends: Tensor) -> Tensor:
    """Turns, scales and shifts x and y, by amounts that change linearly over the clip.

    Args:
        ends: [N, 4, 2]: degrees, scale, x shift and y shift, each at the first and the last frame.
    """
    progress = torch.linspace(0, 1, clips.shape[2], device=clips.device)
    path = ends[..., :1] + progress * (ends[..., 1:] - ends[..., :1])
    degrees, scale, dx, dy = path[:, :, None, :, None].unbind(1)
    x, y, z = _turn(clips, degrees.deg2rad(), 2).unbind(4)
    present = clips.flatten(3).any(3)[..., None, None]
    return torch.stack([scale * x + dx, scale * y + dy, z], 4) * present


def flip(clips: Tensor, layout: Layout) -> Tensor:
    """Swaps left and right joints. As in upstream, no coordinate is negated."""
    return _joints(clips, layout.flipped)


def augment(clips: Tensor, keys: Tensor, layout: Layout, options: ConfigDict) -> Tensor:
    """`move`, `flip` and `rotate`, each with its probability; then a turn about the vertical, y."""

    def sometimes(name: str, changed: Tensor) -> Tensor:
        return where_rows(rng.bernoulli(rng.fold(keys, name), options[name]), changed, clips)

    if options.move:
        degrees, scale, dx, dy = (
            rng.randint(rng.fold(keys, "ends", i), n, (2,)) - n // 2 for i, n in enumerate((5, 3, 5, 5))
        )
        clips = sometimes(
            "move", move(clips, torch.stack([5.0 * degrees, 1 + 0.1 * scale, 0.1 * dx, 0.1 * dy], 1))
        )
    if options.flip:
        clips = sometimes("flip", flip(clips, layout))
    if options.rotate:
        angles = rng.uniform(rng.fold(keys, "angles"), (3,), -options.rotate_radians, options.rotate_radians)
        clips = sometimes("rotate", rotate(clips, angles))
    if limit := math.radians(options.turn_degrees):
        clips = _turn(clips, rng.uniform(rng.fold(keys, "turn"), (1, 1, 1), -limit, limit), 1)
    return clips


def model_input(config: ConfigDict, clips: Tensor, keys: Tensor | None = None) -> Tensor:
    """The config's stream, from joints as the source read them; augmented if there are keys."""
    if config.data.channels == "xyc":
        return _flat_input(config, clips, keys)
    if keys is not None:
        clips = augment(clips, keys, layout_of(config), config.augment)
    return to_input(clips, layout_of(config), config.data.stream, config.data.unit_variance)


def _flat_input(config: ConfigDict, clips: Tensor, keys: Tensor | None) -> Tensor:
    """For x, y and a confidence. Joints turn only in the picture's plane, and unseen ones stay zero."""
    layout, options, stream = layout_of(config), config.augment, config.data.stream
    if keys is not None:
        # Neither of these mixes the third channel into the others.
        clips = augment(
            clips, keys, layout, ConfigDict(options.to_dict() | {"rotate": 0.0, "turn_degrees": 0.0})
        )
        angle = rng.uniform(
            rng.fold(keys, "angles"), (1, 1, 1), -options.rotate_radians, options.rotate_radians
        )
        clips = where_rows(
            rng.bernoulli(rng.fold(keys, "rotate"), options.rotate), _turn(clips, angle, 2), clips
        )
    points, confidence = clips[..., :2], clips[..., 2:]
    if "bone" in stream:
        parents = [parent - 1 for parent in layout.parents]
        points, confidence = (
            points - _joints(points, parents),
            confidence.minimum(_joints(confidence, parents)),
        )
    if "velocity" in stream:
        following = torch.cat([confidence[:, :, 1:], confidence[:, :, -1:]], 2)
        points, confidence = motion(points), confidence.minimum(following)
    seen = confidence > 0
    points = points * seen
    if config.data.unit_variance:
        power = points.flatten(1).square().sum(1) / (2 * seen.flatten(1).sum(1).clamp(min=1))
        points = points * torch.rsqrt(power + 1e-12).view(-1, 1, 1, 1, 1)
    return torch.cat([points, confidence], 4)


def to_input(clips: Tensor, layout: Layout, stream: str, unit_variance: bool = False) -> Tensor:
    """One of `STREAMS`: a bone is a joint less its parent, and a velocity the change to the next frame.

    Args:
        unit_variance: Then divides each clip by the root mean square of its present bodies' values.
    """
    present = clips.flatten(3).ne(0).any(3).sum((1, 2))
    if "bone" in stream:
        clips = clips - _joints(clips, [parent - 1 for parent in layout.parents])
    if "velocity" in stream:
        clips = motion(clips)
    if not unit_variance:
        return clips
    power = clips.flatten(1).square().sum(1) / (3 * layout.joints * present.clamp(min=1))
    return clips * torch.rsqrt(power + 1e-12).view(-1, 1, 1, 1, 1)
