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


def view(points: Tensor, keys: Tensor, count: int, options: ConfigDict) -> Tensor:
    """A random view of `count` points: normalised, scaled, turned about y, shifted, jittered and thinned."""
    if count < points.shape[1]:
        points = take(points, rng.permutation(rng.fold(keys, "subset"), points.shape[1])[:, :count])
    scale = rng.uniform(rng.fold(keys, "scale"), (1, 1), *options.scale)
    x, y, z = (scale * to_unit_sphere(points)).unbind(2)
    angle = rng.uniform(rng.fold(keys, "angle"), (1,), -math.pi, math.pi) * options.rotation
    points = torch.stack([angle.cos() * x + angle.sin() * z, y, angle.cos() * z - angle.sin() * x], 2)
    extent = points.amax(1, keepdim=True) - points.amin(1, keepdim=True)
    points = points + extent * rng.uniform(rng.fold(keys, "shift"), (1, 3), -options.shift, options.shift)
    points = points + options.noise * rng.normal(rng.fold(keys, "noise"), (count, 3)).clamp(-5, 5)
    share = rng.uniform(rng.fold(keys, "share"), (1, 1), 0, options.thinning)
    return torch.where(rng.uniform(rng.fold(keys, "thin"), (count, 1)) < share, points[:, :1], points)


def image_view(images: Tensor, keys: Tensor, options: ConfigDict) -> Tensor:
    """uint8 images, colour-jittered, mirrored at random and normalised."""
    images = augment.flip(images, keys, options.flip).float()
    return augment.normalize(augment.color_jitter(images, keys, options.color_jitter))
