"""Synthetic cartoon faces in two groups, written as InsightFace's sets are: RecordIO and .bin files.

In both groups the layout of eyes, nose and mouth identifies a person. In the majority, hair colour does too,
and is far easier to see. In the minority it changes between pictures, so a model that leans on it fails them.
"""

import pickle
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data.cache import cached_folder
from core.data.images import encode_png
from third_party import recordio

IMAGES_EACH = 10
MINORITY_SHARE = 0.2
_BACKDROPS = {"majority": (0.75, 0.85, 0.95), "minority": (0.35, 0.5, 0.3)}


def _draw(key: Tensor, people: int, group: str, size: int) -> list[bytes]:
    """PNG files of `IMAGES_EACH` pictures of each person in turn."""

    def trait(name: str, low: float, high: float, count: int = 1, wobble: float = 0.06) -> Tensor:
        """[N, count, 1, 1]: the person's own value, which moves by `wobble` of its range in each picture."""
        own = rng.uniform(rng.fold(key, name), (people, 1, count))
        noise = rng.uniform(rng.fold(key, name, "picture"), (people, IMAGES_EACH, count))
        return (low + (high - low) * torch.lerp(own, noise, wobble)).view(-1, count, 1, 1)

    axis = torch.linspace(-1, 1, size)
    x, y = axis - trait("x", -0.08, 0.08, wobble=1), axis[:, None] - trait("y", -0.08, 0.08, wobble=1)
    image = torch.tensor(_BACKDROPS[group]).view(3, 1, 1)

    def paint(
        colour: Tensor | float, dx: Tensor, dy: Tensor, width: Tensor | float, height: Tensor | float
    ) -> None:
        nonlocal image
        cover = torch.sigmoid(8 * (1 - torch.hypot(dx / width, dy / height)))
        image = image + cover * (colour - image)

    paint(trait("hair", 0, 1, 3, wobble=0.06 if group == "majority" else 1), x, y + 0.25, 0.85, 0.7)
    paint(torch.tensor((0.95, 0.85, 0.3)).view(3, 1, 1), x, y - 0.15, trait("face", 0.58, 0.75), 0.75)
    eye = trait("eye", 0.07, 0.16)
    paint(0.1, x.abs() - trait("eyes apart", 0.17, 0.42), y + trait("eyes up", 0.0, 0.3), eye, eye)
    paint(0.5, x, y - 0.2, trait("nose width", 0.04, 0.16), trait("nose length", 0.06, 0.2))
    paint(0.25, x, y - trait("mouth down", 0.45, 0.7), trait("mouth", 0.12, 0.42), trait("lips", 0.04, 0.12))
    image = image * trait("light", 0.8, 1.1, wobble=1) + 0.04 * rng.normal(
        rng.fold(key, "grain"), image.shape
    )
    return [encode_png(pixels) for pixels in (255 * image.clamp(0, 1)).byte().permute(0, 2, 3, 1).numpy()]


def _write(path: Path, people: int, size: int) -> None:
    minority = round(MINORITY_SHARE * people)
    images = _draw(rng.key(0, "train"), people - minority, "majority", size)
    images += _draw(rng.key(1, "train"), minority, "minority", size)
    header = (0, (len(images) + 1, len(images) + 1), b"")
    recordio.write(
        path / "train.rec", [header, *((i + 1, [i // IMAGES_EACH], x) for i, x in enumerate(images))]
    )

    strangers, count = people // 2, 15 * people
    same = torch.arange(count) % 2 == 0
    for group in _BACKDROPS:
        key = rng.key(0, "test", group)
        faces = _draw(key, strangers, group, size)
        person, picture = (rng.randint(rng.fold(key, n), n, (count,)) for n in (strangers, IMAGES_EACH))
        other = (
            person + ~same * (1 + rng.randint(rng.fold(key, "other"), strangers - 1, (count,)))
        ) % strangers
        retake = (picture + 1 + rng.randint(rng.fold(key, "retake"), IMAGES_EACH - 1, (count,))) % IMAGES_EACH
        order = torch.stack([person * IMAGES_EACH + picture, other * IMAGES_EACH + retake], 1).flatten()
        (path / f"synthetic_{group}.bin").write_bytes(
            pickle.dumps(([faces[i] for i in order], same.tolist()))
        )


def folder(config: ConfigDict) -> Path:
    """The data root for `data.synthetic_identities` people, of whom the last fifth are the minority."""
    people, size = config.data.synthetic_identities, config.data.image_size
    return cached_folder(
        config.data.cache_dir, f"synthetic-faces-v1-{people}-{size}", lambda path: _write(path, people, size)
    )


def groups(people: int) -> np.ndarray:
    """[people]: 0 for the majority, and 1 for the minority."""
    return (np.arange(people) >= people - round(MINORITY_SHARE * people)).astype(np.int64)
