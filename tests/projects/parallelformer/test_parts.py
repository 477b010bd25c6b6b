import numpy as np
import pytest
import torch

from core import rng
from core.config import extended
from core.errors import UserError
from projects.parallelformer import configs, data, masking, recipe, transforms
from projects.parallelformer.clip_files import arrange
from projects.parallelformer.clips import Cropping
from projects.parallelformer.configs import nw_ucla, utd_mhad
from projects.parallelformer.skeletons import LAYOUTS


def test_masking_keeps_nine_of_thirty_and_is_uniform_at_temperature_zero():
    patches = (torch.arange(30.0) ** 3).view(1, 30, 1, 1).expand(400, -1, 5, 12)
    draws = rng.uniform(rng.key(0), (400, 30, 5))
    flat, keen = (masking.choose_visible(masking.motion_scores(patches, t), draws, 0.7) for t in (0, 0.2))
    assert flat.shape == (400, 9, 5) and (flat.diff(dim=1) > 0).all()
    assert flat.float().mean() == pytest.approx(14.5, abs=0.3)
    assert keen.float().mean() < 10  # The motion grows with time, and fast motion is hidden.


@pytest.mark.parametrize("stream", transforms.STREAMS)
def test_an_absent_body_stays_zero_and_does_not_count_towards_the_variance(stream):
    clips = rng.normal(rng.key(0), (6, 2, 8, 25, 3)) * torch.tensor([5.0, 0]).view(2, 1, 1, 1)
    options = configs.defaults(
        augment={"move": 1.0, "flip": 0.5, "rotate": 1.0, "turn_degrees": 60.0}
    ).augment
    clips = transforms.augment(clips, rng.key(1, torch.arange(6)), LAYOUTS["ntu"], options)
    clips = transforms.to_input(clips, LAYOUTS["ntu"], stream, unit_variance=True)
    assert not clips[:, 1].any()
    torch.testing.assert_close(clips[:, 0].square().mean((1, 2, 3)), torch.ones(6))


def test_turns_are_about_the_vertical_and_within_the_limit():
    clips = torch.tensor([1.0, 2, 0]).expand(200, 1, 1, 25, 3)
    options = configs.defaults(augment={"turn_degrees": 60.0}).augment
    x, y, z = transforms.augment(clips, rng.key(0, torch.arange(200)), LAYOUTS["ntu"], options).unbind(4)
    assert (y == 2).all() and 55 < torch.atan2(z, x).rad2deg().abs().max() <= 60


def test_training_crops_cover_the_allowed_windows():
    starts, stops = Cropping(8, 0.5, 64, 0.95).windows(np.full(4000, 100), rng.key(0, torch.arange(4000)))
    assert (starts.min(), stops.max(), (stops - starts).min(), (stops - starts).max()) == (0, 100, 64, 99)


def test_a_base_rate_scales_with_the_examples_in_an_update():
    assert (
        recipe.peak_rate(configs.defaults(optim={"base_lr": 0.1}, train={"batch_size": 64, "accumulate": 2}))
        == 0.05
    )


def test_every_array_layout_gives_the_same_clip():
    clip = np.random.default_rng(0).normal(size=(7, 2, 20, 3)).astype(np.float32)
    padded = np.concatenate([clip, np.zeros_like(clip)])
    for array in (clip, padded.reshape(14, -1), clip.transpose(3, 0, 2, 1)):
        np.testing.assert_array_equal(arrange(array, 20, 2, "x"), clip)
    np.testing.assert_array_equal(arrange(clip[:, 0, :, :2], 20, 2, "x"), clip * [1, 1, 0] * [[[1]], [[0]]])
    for array, message in (
        (clip[:, :, :17], "20 joints"),
        (clip * np.nan, "not finite"),
        (clip * 0, "no body"),
    ):
        with pytest.raises(UserError, match=message):
            arrange(array, 20, 2, "x")


@pytest.mark.parametrize(
    ("config", "name", "sizes"), [(utd_mhad, "utd_mhad", (323, 323)), (nw_ucla, "nw_ucla", (829, 368))]
)
def test_the_real_sets_have_the_documented_splits_and_fit_their_skeletons(real_data, config, name, sizes):
    splits = data.load(extended(config.get_config(), data={"root": str(real_data(name))})).splits
    assert (len(splits["train"]), len(splits["test"])) == sizes
    bones = transforms.to_input(splits["train"].read(np.arange(300), None)["clip"], LAYOUTS[name], "bone")
    metres = bones.norm(dim=4).mean((0, 1, 2))
    assert metres.max() < 0.55
    torch.testing.assert_close(metres[LAYOUTS[name].flipped], metres, atol=0.05, rtol=0)
