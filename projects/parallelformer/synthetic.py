"""Synthetic stick figures that move their limbs, written as NTU's raw .skeleton files."""

import math
from pathlib import Path

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data.cache import cached_folder
from projects.parallelformer.skeletons import LAYOUTS
from projects.parallelformer.transforms import rotate
from third_party import ntu

_TRUNK = {1: 0.0, 2: 0.25, 21: 0.5, 3: 0.58, 4: 0.72}
_LEFT_SIDE = {
    5: (0.18, 0.48),
    6: (0.22, 0.22),
    7: (0.24, 0.0),
    8: (0.24, -0.06),
    22: (0.24, -0.12),
    23: (0.2, -0.08),
}
_LEFT_SIDE |= {13: (0.09, -0.03), 14: (0.1, -0.45), 15: (0.1, -0.85), 16: (0.12, -0.9)}
_LEFT_ARM, _RIGHT_ARM = (5, 6, 7, 8, 22, 23), (9, 10, 11, 12, 24, 25)
_ACTIONS: dict[str, list[tuple[tuple[int, ...], int, float, float]]] = {
    "raise left arm": [(_LEFT_ARM, 2, -2.2, 0.5)],
    "raise right arm": [(_RIGHT_ARM, 2, 2.2, 0.5)],
    "flap": [(_LEFT_ARM, 2, -1.3, 2), (_RIGHT_ARM, 2, 1.3, 2)],
    "reach forward": [(_LEFT_ARM, 0, -1.5, 0.5), (_RIGHT_ARM, 0, -1.5, 0.5)],
    "kick": [((17, 18, 19, 20), 0, -1.1, 1)],
    "bow": [((1, 2, 21, 3, 4, *_LEFT_ARM, *_RIGHT_ARM), 0, 0.9, 1)],
}
"""Each action's swings: the joints, which turn about the first of them; the axis; radians; and cycles."""


def _standing() -> Tensor:
    pose, opposite = torch.zeros(25, 3), LAYOUTS["ntu"].flipped
    for joint, y in _TRUNK.items():
        pose[joint - 1, 1] = y
    for joint, (x, y) in _LEFT_SIDE.items():
        pose[joint - 1, :2], pose[opposite[joint - 1], :2] = torch.tensor([x, y]), torch.tensor([-x, y])
    return pose


def _clip(key: Tensor, action: str) -> Tensor:
    """[T, 1, 25, 3], in metres from the camera, with its own length, size, vigour and direction."""
    frames = 20 + int(rng.randint(rng.fold(key, "frames"), 20))
    size, vigour, pace = rng.uniform(rng.fold(key, "manner"), (3,), 0.75, 1.25)
    # Frames stand in for clips here, so that each gets its own angle.
    poses = _standing().repeat(frames, 1, 1, 1, 1)
    for joints, axis, radians, cycles in _ACTIONS[action]:
        rows, swing = [joint - 1 for joint in joints], torch.zeros(frames, 3)
        swing[:, axis] = (
            vigour * radians * (1 - torch.cos(2 * math.pi * pace * cycles * torch.linspace(0, 1, frames))) / 2
        )
        pivot = poses[..., rows[:1], :]
        poses[..., rows, :] = pivot + rotate(poses[..., rows, :] - pivot, swing)
    facing = torch.tensor([0, 1, 0]) * rng.uniform(rng.fold(key, "facing"), (), -0.8, 0.8)
    poses = size * rotate(poses, facing.expand(frames, 3))[:, 0] + torch.tensor([0, 0, 3])
    return poses + 0.02 * rng.normal(rng.fold(key, "noise"), poses.shape)


def _write(root: Path, count: int) -> None:
    (root / "classes.txt").write_text("\n".join(_ACTIONS))
    for number in range(count):
        take, action = divmod(number, len(_ACTIONS))
        # Performers 1 and 2 are of the training split, and 3 of the test split.
        name = f"S001C001P{take % 3 + 1:03d}R{take // 3 + 1:03d}A{action + 1:03d}.skeleton"
        ntu.write_skeleton(root / name, _clip(rng.key(0, "clip", number), [*_ACTIONS][action]).numpy())


def folder(config: ConfigDict) -> Path:
    """A data root with `data.synthetic_clips` recordings."""
    count = config.data.synthetic_clips
    return cached_folder(
        config.data.cache_dir, f"synthetic-motions-v1-{count}", lambda root: _write(root, count)
    )
