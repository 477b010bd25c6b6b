import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from core import rng
from core.data import augment
from core.data.mixing import Mixing

KEYS = rng.key(0, torch.arange(600))


def test_flip():
    rows = augment.flip(torch.arange(3).expand(600, 1, 1, 3), KEYS, 0.25).flatten(1)
    assert rows.unique(dim=0).tolist() == [[0, 1, 2], [2, 1, 0]]
    assert float((rows[:, 0] == 2).float().mean()) == pytest.approx(0.25, abs=0.05)


def test_pad_and_crop_gives_every_window_of_the_padded_image():
    image = torch.arange(1, 49).view(2, 4, 6)
    # Only the short side is padded, from 4 to 5, with the odd pixel last.
    padded = torch.nn.functional.pad(image, (0, 0, 0, 1))
    windows = torch.stack([padded[:, y : y + 4, x : x + 4] for y in range(2) for x in range(3)])
    crops = augment.pad_and_crop(image.expand(600, -1, -1, -1), KEYS, 5, 4)
    assert torch.equal(crops.unique(dim=0), windows.unique(dim=0))


def test_area_crops_respect_area_and_ratio():
    crops = augment.AreaCrops(KEYS, 0.3)
    sides = torch.tensor([crops.box(row, 200, 220)[2:] for row in range(600)]).float()
    areas = sides.prod(1) / (200 * 220)
    ratios = sides[:, 1] / sides[:, 0]
    assert 0.29 < areas.min() < 0.32 and areas.max() > 0.9
    assert 0.74 < ratios.min() < 0.77 and 1.3 < ratios.max() < 1.35
    strip = torch.arange(300).expand(1, 9, 300)
    assert crops.box(0, 9, 300).of(strip)[0, 0].tolist() == list(range(144, 156))


def test_normalize():
    images = torch.tensor([0, 255], dtype=torch.uint8).view(1, 2, 1, 1)
    assert augment.normalize(images, (0.5, 0.2), (0.25, 0.4)).flatten().tolist() == pytest.approx([-2, 2])


def test_erase():
    erased = (augment.erase(torch.ones(600, 1, 10, 10), KEYS, 0.5) == 0).sum((1, 2, 3))
    assert erased.max() == 16
    assert float((erased > 0).float().mean()) == pytest.approx(0.5, abs=0.06)


def mix(mixing, size=8, seed=0, weight=None):
    """Example i is an image full of i, in class i."""
    images = torch.arange(size).float().view(-1, 1, 1, 1).expand(-1, 2, 16, 12)
    return mixing(images, torch.eye(size), torch.ones(size) if weight is None else weight, rng.key(seed))


@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
@pytest.mark.parametrize(
    "kinds", [{"mixup": 0.8}, {"cutmix": 1.0}, {"mixup": 0.8, "cutmix": 1.0}, {"cutmix_range": (0.2, 0.8)}]
)
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32))
def test_targets_say_how_much_of_the_input_is_whose(kinds, mode, seed):
    images, targets = mix(Mixing(mode=mode, **kinds), seed=seed)
    own = targets.diagonal()
    torch.testing.assert_close(targets.flip(1).diagonal(), 1 - own)
    torch.testing.assert_close(images.mean((1, 2, 3)), targets @ torch.arange(8.0))
    assert torch.equal(own, own.flip(0)) == (mode != "elem")
    assert (len(own.unique()) == 1) == (mode == "batch")


def test_cutmix_pastes_one_box_of_the_partner():
    images, _ = mix(Mixing(cutmix_range=(0.25, 0.5), mode="elem"))
    for own, image in enumerate(images):
        box = image[0] != own
        assert set(image.unique().tolist()) == {own, 7 - own}
        assert torch.equal(box, box.any(1, keepdim=True) & box.any(0, keepdim=True))
        assert 4 <= box.any(1).sum() < 8 and 3 <= box.any(0).sum() < 6


def test_mixing_probability():
    _, targets = mix(Mixing(mixup=4.0, probability=0.3, mode="elem"), size=600)
    assert float((targets.diagonal() < 1).float().mean()) == pytest.approx(0.3, abs=0.05)


def test_padding_is_no_ones_partner():
    padded, _ = mix(Mixing(mixup=1.0, mode="elem"), weight=torch.tensor([1.0] * 6 + [0] * 2))
    assert torch.equal(padded[:6], mix(Mixing(mixup=1.0, mode="elem"), size=6)[0])
