"""Synthetic stick figures that move their limbs, written as NTU's raw .skeleton files."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from core import rng
from core.data.cache import cached_folder
from projects.parallelformer.data.skeletons import LAYOUTS
from projects.parallelformer.data.transforms import rotate
from third_party import ntu

# A standing figure, in metres, by NTU's joint numbers. The right side mirrors the left.
_TRUNK_HEIGHTS = {1: 0.0, 2: 0.25, 21: 0.5, 3: 0.58, 4: 0.72}
_LEFT_ARM_XY = {5: (0.18, 0.48), 6: (0.22, 0.22), 7: (0.24, 0.0)}
_LEFT_HAND_XY = {8: (0.24, -0.06), 22: (0.24, -0.12), 23: (0.2, -0.08)}
_LEFT_LEG_XY = {13: (0.09, -0.03), 14: (0.1, -0.45), 15: (0.1, -0.85), 16: (0.12, -0.9)}
_LEFT_ARM = (*_LEFT_ARM_XY, *_LEFT_HAND_XY)
_RIGHT_ARM = (9, 10, 11, 12, 24, 25)
_RIGHT_LEG = (17, 18, 19, 20)
_UPPER_BODY = (1, 2, 21, 3, 4, *_LEFT_ARM, *_RIGHT_ARM)
_X_AXIS = 0
_Z_AXIS = 2

_SHORTEST_CLIP = 20
_LARGEST_FACING_RADIANS = 0.8
_METRES_FROM_CAMERA = 3
_NOISE_METRES = 0.02
# Performers 1 and 2 are in NTU's cross-subject training split, and 3 is in its test split.
_PERFORMERS = 3


class _Swing(NamedTuple):
    """Some joints swing about the first of them, out to `radians` and back, `cycles` times in a clip."""

    joints: tuple[int, ...]
    axis: int
    radians: float
    cycles: float


_ACTIONS = {
    "raise left arm": [_Swing(_LEFT_ARM, _Z_AXIS, -2.2, 0.5)],
    "raise right arm": [_Swing(_RIGHT_ARM, _Z_AXIS, 2.2, 0.5)],
    "flap": [_Swing(_LEFT_ARM, _Z_AXIS, -1.3, 2), _Swing(_RIGHT_ARM, _Z_AXIS, 1.3, 2)],
    "reach forward": [_Swing(_LEFT_ARM, _X_AXIS, -1.5, 0.5), _Swing(_RIGHT_ARM, _X_AXIS, -1.5, 0.5)],
    "kick": [_Swing(_RIGHT_LEG, _X_AXIS, -1.1, 1)],
    "bow": [_Swing(_UPPER_BODY, _X_AXIS, 0.9, 1)],
}


def _standing_pose() -> Tensor:
    """[25, 3]."""
    layout = LAYOUTS["ntu"]
    pose = torch.zeros(layout.joints, 3)
    for joint, y in _TRUNK_HEIGHTS.items():
        pose[joint - 1, 1] = y
    for joint, (x, y) in (_LEFT_ARM_XY | _LEFT_HAND_XY | _LEFT_LEG_XY).items():
        pose[joint - 1, :2] = torch.tensor([x, y])
        pose[layout.flipped[joint - 1], :2] = torch.tensor([-x, y])
    return pose


def _clip(key: Tensor, action: str) -> Tensor:
    """[T, 1, 25, 3], in metres from the camera, with its own length, size, vigour, pace and direction."""
    frames = _SHORTEST_CLIP + int(rng.randint(rng.fold(key, "frames"), _SHORTEST_CLIP))
    size, vigour, pace = rng.uniform(rng.fold(key, "manner"), (3,), 0.75, 1.25)
    # `rotate` takes an angle for each clip, so each frame poses as a clip of its own: [T, 1, 1, 25, 3].
    poses = _standing_pose().repeat(frames, 1, 1, 1, 1)
    for swing in _ACTIONS[action]:
        phase = 2 * math.pi * pace * swing.cycles * torch.linspace(0, 1, frames)
        angles = torch.zeros(frames, 3)
        angles[:, swing.axis] = vigour * swing.radians * (1 - torch.cos(phase)) / 2
        limb = [joint - 1 for joint in swing.joints]
        pivot = poses[..., limb[:1], :]
        poses[..., limb, :] = pivot + rotate(poses[..., limb, :] - pivot, angles)

    facing = rng.uniform(rng.fold(key, "facing"), (), -_LARGEST_FACING_RADIANS, _LARGEST_FACING_RADIANS)
    about_vertical = torch.tensor([0, 1, 0]) * facing
    turned = rotate(poses, about_vertical.expand(frames, 3))[:, 0]
    clip = size * turned + torch.tensor([0, 0, _METRES_FROM_CAMERA])
    return clip + _NOISE_METRES * rng.normal(rng.fold(key, "noise"), clip.shape)


def _write(root: Path, count: int) -> None:
    actions = list(_ACTIONS)
    (root / "classes.txt").write_text("\n".join(actions))
    for number in range(count):
        take, label = divmod(number, len(actions))
        replication, performer = divmod(take, _PERFORMERS)
        name = f"S001C001P{performer + 1:03d}R{replication + 1:03d}A{label + 1:03d}.skeleton"
        ntu.write_skeleton(root / name, _clip(rng.key(0, "clip", number), actions[label]).numpy())


def folder(count: int, cache_dir: str) -> Path:
    """A data root with so many recordings, which is written into the cache on first use."""
    write = functools.partial(_write, count=count)
    return cached_folder(cache_dir, f"synthetic-motions-v1-{count}", write)
