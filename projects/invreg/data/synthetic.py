"""Synthetic cartoon faces in two groups, written as InsightFace's sets are: RecordIO and .bin files.

In both groups the layout of eyes, nose and mouth identifies a person. In the majority, hair colour does too,
and is far easier to see. In the minority it changes between pictures, so a model that leans on it fails them.
"""

import functools
import pickle
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from core import rng
from core.data.cache import cached_folder
from core.data.images import encode_png
from third_party import recordio

IMAGES_EACH = 10
MINORITY_SHARE = 0.2
_TEST_PAIRS_PER_IDENTITY = 15
_BACKDROPS = {"majority": (0.75, 0.85, 0.95), "minority": (0.35, 0.5, 0.3)}
_SKIN = (0.95, 0.85, 0.3)
_EDGE_SHARPNESS = 8
_GRAIN = 0.04
# How much of a trait is drawn anew for each picture: a little of what identifies a person, or all of it.
_STEADY = 0.06
_RANDOM = 1


def folder(people: int, size: int, cache_dir: str) -> Path:
    """A data root with faces of this side for so many people, of whom the last fifth are the minority."""
    write = functools.partial(_write, people=people, size=size)
    return cached_folder(cache_dir, f"synthetic-faces-v1-{people}-{size}", write)


def groups(people: int) -> np.ndarray:
    """Each identity's group [people]: 0 for the majority, and 1 for the minority."""
    majority = people - round(MINORITY_SHARE * people)
    return (np.arange(people) >= majority).astype(np.int64)


def shown(people: int, group: str) -> np.ndarray:
    """The person in each image of a group's .bin file, which does not name them itself."""
    pairs, _ = _test_pairs(rng.key(0, "test", group), people // 2, _TEST_PAIRS_PER_IDENTITY * people)
    return pairs.flatten().numpy() // IMAGES_EACH


def _write(path: Path, people: int, size: int) -> None:
    minority = int(groups(people).sum())
    images = _draw(rng.key(0, "train"), people - minority, "majority", size)
    images += _draw(rng.key(1, "train"), minority, "minority", size)
    end = len(images) + 1
    records = [(0, [end, end], b"")]  # InsightFace's header.
    records += [(index + 1, [index // IMAGES_EACH], image) for index, image in enumerate(images)]
    recordio.write(path / "train.rec", records)

    for group in _BACKDROPS:
        key = rng.key(0, "test", group)
        strangers = people // 2
        images = _draw(key, strangers, group, size)
        pairs, same = _test_pairs(key, strangers, _TEST_PAIRS_PER_IDENTITY * people)
        content = ([images[index] for index in pairs.flatten()], same.tolist())
        (path / f"synthetic_{group}.bin").write_bytes(pickle.dumps(content))


def _test_pairs(key: Tensor, people: int, count: int) -> tuple[Tensor, Tensor]:
    """Pairs [count, 2] of `_draw`'s pictures, genuine and impostor in turn; and whether each is genuine."""

    def draw_below(end: int, purpose: str | int) -> Tensor:
        return rng.randint(rng.fold(key, purpose), end, (count,))

    same = torch.arange(count) % 2 == 0
    person = draw_below(people, people)
    picture = draw_below(IMAGES_EACH, IMAGES_EACH)
    other_person = (person + 1 + draw_below(people - 1, "other")) % people
    other_picture = (picture + 1 + draw_below(IMAGES_EACH - 1, "retake")) % IMAGES_EACH
    first = person * IMAGES_EACH + picture
    second = torch.where(same, person, other_person) * IMAGES_EACH + other_picture
    return torch.stack([first, second], 1), same


def _draw(key: Tensor, people: int, group: str, size: int) -> list[bytes]:
    """PNG files of `IMAGES_EACH` pictures of each person in turn. Coordinates run from −1 to 1."""

    def trait(name: str, low: float, high: float, channels: int = 1, variation: float = _STEADY) -> Tensor:
        """[pictures, channels, 1, 1]: a mix of the person's own value and one for the picture."""
        own = rng.uniform(rng.fold(key, name), (people, 1, channels))
        noise = rng.uniform(rng.fold(key, name, "picture"), (people, IMAGES_EACH, channels))
        return (low + (high - low) * torch.lerp(own, noise, variation)).view(-1, channels, 1, 1)

    axis = torch.linspace(-1, 1, size)
    x = axis - trait("x", -0.08, 0.08, variation=_RANDOM)
    y = axis[:, None] - trait("y", -0.08, 0.08, variation=_RANDOM)
    image = torch.tensor(_BACKDROPS[group]).view(3, 1, 1)

    hair = trait("hair", 0, 1, channels=3, variation=_STEADY if group == "majority" else _RANDOM)
    image = _paint(image, hair, x, y + 0.25, 0.85, 0.7)

    skin = torch.tensor(_SKIN).view(3, 1, 1)
    image = _paint(image, skin, x, y - 0.15, trait("face", 0.58, 0.75), 0.75)

    eye_radius = trait("eye", 0.07, 0.16)
    eyes_x = x.abs() - trait("eyes apart", 0.17, 0.42)
    eyes_y = y + trait("eyes up", 0.0, 0.3)
    image = _paint(image, 0.1, eyes_x, eyes_y, eye_radius, eye_radius)

    image = _paint(image, 0.5, x, y - 0.2, trait("nose width", 0.04, 0.16), trait("nose length", 0.06, 0.2))

    mouth_y = y - trait("mouth down", 0.45, 0.7)
    image = _paint(image, 0.25, x, mouth_y, trait("mouth", 0.12, 0.42), trait("lips", 0.04, 0.12))

    image = image * trait("light", 0.8, 1.1, variation=_RANDOM)
    image = image + _GRAIN * rng.normal(rng.fold(key, "grain"), image.shape)
    pictures = (255 * image.clamp(0, 1)).byte().permute(0, 2, 3, 1)
    return [encode_png(pixels) for pixels in pictures.numpy()]


def _paint(
    image: Tensor, colour: Tensor | float, x: Tensor, y: Tensor, width: Tensor | float, height: Tensor | float
) -> Tensor:
    """Lays a soft ellipse over the image, centred where x and y are 0, with these half-axes."""
    cover = torch.sigmoid(_EDGE_SHARPNESS * (1 - torch.hypot(x / width, y / height)))
    return image + cover * (colour - image)
