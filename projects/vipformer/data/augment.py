"""Augments batches of clouds [B, N, C] and of images [B, 3, H, W]. Each example has its own key, [B].

A point's first three channels are x, y and z, with y up.
"""

import math

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data import augment
from projects.vipformer.configs import has_normals
from projects.vipformer.model.geometry import take

_NOISE_CLIP = 5
"""In standard deviations."""


def to_unit_sphere(points: Tensor) -> Tensor:
    """Moves and scales coordinates [..., N, 3], so that the centroid is 0 and the farthest point is at 1."""
    centred = points - points.mean(-2, keepdim=True)
    radius = centred.norm(dim=-1, keepdim=True).amax(-2, keepdim=True)
    return centred / radius.clamp(min=1e-12)


def _rotate_about_y(vectors: Tensor, angle: Tensor) -> Tensor:
    """Rotates vectors [B, N, 3] by `angle` [B, 1], in radians."""
    x, y, z = vectors.unbind(2)
    return torch.stack([angle.cos() * x + angle.sin() * z, y, angle.cos() * z - angle.sin() * x], 2)


def random_pose(points: Tensor, keys: Tensor, config: ConfigDict) -> Tensor:
    """Normalises clouds [B, N, C], then scales them, rotates them about y, shifts them and adds noise.

    The points keep their order. Channels after x, y and z are unchanged, except that normals
    rotate with the cloud.
    """
    options = config.augment
    lowest, highest = options.scale
    scale = rng.uniform(rng.fold(keys, "scale"), (1, 1), lowest, highest)
    angle = rng.uniform(rng.fold(keys, "angle"), (1,), -math.pi, math.pi) * options.rotation
    xyz = _rotate_about_y(scale * to_unit_sphere(points[..., :3]), angle)

    extent = xyz.amax(1, keepdim=True) - xyz.amin(1, keepdim=True)
    xyz = xyz + extent * rng.uniform(rng.fold(keys, "shift"), (1, 3), -options.shift, options.shift)
    noise = rng.normal(rng.fold(keys, "noise"), (points.shape[1], 3))
    xyz = xyz + options.noise * noise.clamp(-_NOISE_CLIP, _NOISE_CLIP)

    if has_normals(config):
        return torch.cat([xyz, _rotate_about_y(points[..., 3:6], angle), points[..., 6:]], 2)
    return torch.cat([xyz, points[..., 3:]], 2)


def view(points: Tensor, keys: Tensor, count: int, config: ConfigDict) -> Tensor:
    """A random view [B, count, C] of clouds [B, N, C]: a subset, in a `random_pose`, with point dropout.

    Dropped points are overwritten with the first one, so that every cloud keeps its size.
    """
    if count < points.shape[1]:
        order = rng.permutation(rng.fold(keys, "subset"), points.shape[1])
        points = take(points, order[:, :count])
    points = random_pose(points, keys, config)
    drop_rate = rng.uniform(rng.fold(keys, "share"), (1, 1), 0, config.augment.thinning)
    is_dropped = rng.uniform(rng.fold(keys, "thin"), (count, 1)) < drop_rate
    return torch.where(is_dropped, points[:, :1], points)


def image_view(images: Tensor, keys: Tensor, config: ConfigDict) -> Tensor:
    """Flips uint8 images [B, 3, H, W] at random, jitters their colours, and normalises them as ImageNet's."""
    images = augment.flip(images, keys, config.augment.flip).float()
    return augment.normalize(augment.color_jitter(images, keys, config.augment.color_jitter))
