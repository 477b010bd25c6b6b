import itertools

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance

from core import rng
from core.data import augment


def test_colour_jitter_is_pillows_three_enhancements_in_varying_order():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    keys = rng.key(0, torch.arange(24))
    images = augment.color_jitter(
        torch.tensor(pixels).permute(2, 0, 1).float().expand(24, -1, -1, -1), keys, 0.9
    )
    orders = set()
    for image, factors in zip(
        images, rng.uniform(rng.fold(keys, "color"), (3,), 0.1, 1.9).tolist(), strict=True
    ):
        errors = {}
        for order in itertools.permutations(
            [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color]
        ):
            expected = Image.fromarray(pixels)
            for enhancer, factor in zip(order, factors, strict=True):
                expected = enhancer(expected).enhance(factor)
            errors[order] = np.abs(np.asarray(expected) - image.permute(1, 2, 0).numpy()).mean()
        assert min(errors.values()) < 2.5  # Pillow rounds down after each of the three.
        orders.add(min(errors, key=errors.get))
    assert len(orders) == 6


def test_a_warp_keeps_angles_and_stays_within_its_strength():
    y, x = torch.meshgrid(torch.arange(20.0), torch.arange(40.0), indexing="ij")
    ramps = torch.stack([x, y]).expand(16, -1, -1, -1)
    keys = rng.key(0, torch.arange(16))
    torch.testing.assert_close(augment.warp(ramps, keys, 0), ramps, atol=1e-4, rtol=0)
    warped = augment.warp(ramps, keys, 0.1)
    across = warped[:, :, 10, 21] - warped[:, :, 10, 20]
    down = warped[:, :, 11, 20] - warped[:, :, 10, 20]
    torch.testing.assert_close(down, torch.stack([-across[:, 1], across[:, 0]], 1), atol=1e-4, rtol=0)
    assert (across.norm(dim=1) - 1).abs().max() == pytest.approx(0.08, abs=0.02)
