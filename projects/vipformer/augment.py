"""Augmentation of batches of clouds [B, N, 3] and images [B, 3, H, W], each from its own key [B]."""

import math

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data import augment
from projects.vipformer.geometry import take


def to_unit_sphere(points: Tensor) -> Tensor:
    """Clouds [..., N, 3] with their centroid at 0 and their farthest point at distance 1."""
    centred = points - points.mean(-2, keepdim=True)
    return centred / centred.norm(dim=-1, keepdim=True).amax(-2, keepdim=True).clamp(min=1e-12)


def has_normals(config: ConfigDict) -> bool:
    """Whether the channels after x, y and z start with a normal."""
    return config.data.normals and config.data.channels >= 6


def _turned(vectors: Tensor, angle: Tensor) -> Tensor:
    x, y, z = vectors.unbind(2)
    return torch.stack([angle.cos() * x + angle.sin() * z, y, angle.cos() * z - angle.sin() * x], 2)


def moved(points: Tensor, keys: Tensor, options: ConfigDict, *, has_normals: bool = False) -> Tensor:
    """Normalised, scaled, turned about y, shifted and jittered. Further channels stay, but normals turn."""
    scale = rng.uniform(rng.fold(keys, "scale"), (1, 1), *options.scale)
    angle = rng.uniform(rng.fold(keys, "angle"), (1,), -math.pi, math.pi) * options.rotation
    places = _turned(scale * to_unit_sphere(points[..., :3]), angle)
    extent = places.amax(1, keepdim=True) - places.amin(1, keepdim=True)
    places = places + extent * rng.uniform(rng.fold(keys, "shift"), (1, 3), -options.shift, options.shift)
    places = places + options.noise * rng.normal(rng.fold(keys, "noise"), (points.shape[1], 3)).clamp(-5, 5)
    if has_normals:
        return torch.cat([places, _turned(points[..., 3:6], angle), points[..., 6:]], 2)
    return places if points.shape[2] == 3 else torch.cat([places, points[..., 3:]], 2)


def view(
    points: Tensor, keys: Tensor, count: int, options: ConfigDict, *, has_normals: bool = False
) -> Tensor:
    """A random view of `count` points: `moved`, and then thinned."""
    if count < points.shape[1]:
        points = take(points, rng.permutation(rng.fold(keys, "subset"), points.shape[1])[:, :count])
    points = moved(points, keys, options, has_normals=has_normals)
    share = rng.uniform(rng.fold(keys, "share"), (1, 1), 0, options.thinning)
    return torch.where(rng.uniform(rng.fold(keys, "thin"), (count, 1)) < share, points[:, :1], points)


def image_view(images: Tensor, keys: Tensor, options: ConfigDict) -> Tensor:
    """uint8 images, colour-jittered, mirrored at random and normalised."""
    images = augment.flip(images, keys, options.flip).float()
    return augment.normalize(augment.color_jitter(images, keys, options.color_jitter))
