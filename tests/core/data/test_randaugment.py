"""Each operation against Pillow's."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

from core import rng
from core.data.randaugment import OPERATIONS, apply_operations, rand_augment

STRENGTH = 0.4
WIDTH = 41
HEIGHT = 33


def affine(image, *matrix):
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


def by_pillow(image, name, amount):
    enhancers = {
        "brightness": "Brightness",
        "color": "Color",
        "contrast": "Contrast",
        "sharpness": "Sharpness",
    }
    if name in enhancers:
        return getattr(ImageEnhance, enhancers[name])(image).enhance(1 + 0.9 * amount)
    shear = 0.3 * amount
    return {
        "identity": image,
        "shear_x": affine(image, 1, shear, -shear * HEIGHT / 2, 0, 1, 0),
        "shear_y": affine(image, 1, 0, 0, shear, 1, -shear * WIDTH / 2),
        "translate_x": affine(image, 1, 0, -int(150 / 331 * WIDTH * amount), 0, 1, 0),
        "translate_y": affine(image, 1, 0, 0, 0, 1, -int(150 / 331 * HEIGHT * amount)),
        "rotate": image.rotate(30 * amount),
        "posterize": ImageOps.posterize(image, 8 - round(4 * STRENGTH)),
        "solarize": ImageOps.solarize(image, 255 * (1 - STRENGTH)),
        "autocontrast": ImageOps.autocontrast(image),
        "equalize": ImageOps.equalize(image),
    }[name]


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_a_batch_with_every_operation_is_pillows(mode, sign):
    noise = np.random.default_rng(0).integers(30, 200, (HEIGHT, WIDTH, 3), dtype=np.uint8)
    image = Image.fromarray(noise).convert(mode)
    count = len(OPERATIONS)
    batch = torch.tensor(np.atleast_3d(image)).permute(2, 0, 1).expand(count, -1, -1, -1).float()
    found = apply_operations(batch, torch.arange(count), torch.full((count,), sign), STRENGTH)
    for name, ours in zip(OPERATIONS, found.permute(0, 2, 3, 1).numpy(), strict=True):
        errors = np.abs(ours - np.atleast_3d(by_pillow(image, name, sign * STRENGTH)))
        # Pillow truncates where we round, and works out places in fixed point.
        assert (errors > 1).mean() <= (0.002 if name.startswith(("shear", "rotate")) else 0), name


def test_an_examples_result_follows_from_its_own_key():
    images = rng.randint(rng.key(0), 256, (40, 3, 9, 9)).byte()
    keys = rng.key(1, torch.arange(40))
    whole = rand_augment(images, keys)
    assert torch.equal(whole[5:9], rand_augment(images[5:9], keys[5:9]))
    assert 30 < (whole != images).flatten(1).any(1).sum() <= 40
    assert not torch.equal(whole, rand_augment(images, keys + 1))
