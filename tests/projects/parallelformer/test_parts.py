"""Masking, augmentation and cropping, and the readers of the two real data sets."""

import numpy as np
import pytest
import torch

from core import rng
from core.config import extended
from projects.parallelformer import configs, data, losses
from projects.parallelformer.configs import nw_ucla, utd_mhad
from projects.parallelformer.data import transforms
from projects.parallelformer.data.skeletons import LAYOUTS
from projects.parallelformer.data.source import Cropping
from projects.parallelformer.data.transforms import Preprocessing


def test_masking_keeps_nine_of_thirty_and_is_uniform_at_temperature_zero():
    accelerating = (torch.arange(30.0) ** 3).view(1, 30, 1, 1).expand(400, -1, 5, 12)
    draws = rng.uniform(rng.key(0), (400, 30, 5))
    uniform = losses.choose_visible(losses.motion_scores(accelerating, 0), draws, 0.7)
    motion_aware = losses.choose_visible(losses.motion_scores(accelerating, 0.2), draws, 0.7)
    assert uniform.shape == (400, 9, 5)
    assert (uniform.diff(dim=1) > 0).all()
    assert uniform.float().mean() == pytest.approx(14.5, abs=0.3)
    assert motion_aware.float().mean() < 10  # Fast motion, which comes late, is hidden.


@pytest.mark.parametrize("stream", transforms.STREAMS)
def test_an_absent_body_stays_zero_and_does_not_count_towards_the_variance(stream):
    clips = 5 * rng.normal(rng.key(0), (6, 2, 8, 25, 3))
    clips[:, 1] = 0
    config = configs.defaults(
        data={"stream": stream, "unit_variance": True},
        augment={"move": 1.0, "flip": 0.5, "rotate": 1.0, "turn_degrees": 60.0},
    )
    clips = Preprocessing(config)(clips, rng.key(1, torch.arange(6)))
    assert not clips[:, 1].any()
    torch.testing.assert_close(clips[:, 0].square().mean((1, 2, 3)), torch.ones(6))


def test_turns_are_about_the_vertical_and_within_the_limit():
    clips = torch.tensor([1.0, 2, 0]).expand(200, 1, 1, 25, 3)
    turning = Preprocessing(configs.defaults(augment={"turn_degrees": 60.0}))
    x, y, z = turning(clips, rng.key(0, torch.arange(200))).unbind(4)
    assert (y == 2).all()
    assert 55 < torch.atan2(z, x).rad2deg().abs().max() <= 60


def test_training_crops_cover_the_allowed_windows():
    cropping = Cropping(frames=8, least_share=0.5, least_frames=64, eval_share=0.95)
    starts, stops = cropping.windows(np.full(4000, 100), rng.key(0, torch.arange(4000)))
    lengths = stops - starts
    assert (starts.min(), stops.max()) == (0, 100)
    assert (lengths.min(), lengths.max()) == (64, 99)


@pytest.mark.parametrize(
    ("config", "name", "sizes"), [(utd_mhad, "utd_mhad", (323, 323)), (nw_ucla, "nw_ucla", (829, 368))]
)
def test_the_real_sets_have_the_documented_splits_and_fit_their_skeletons(
    real_data, warned, config, name, sizes
):
    changes = {"root": str(real_data(name)), "unit_variance": False, "stream": "bone"}
    config = extended(config.get_config(), data=changes)
    found = data.load(config)
    assert (len(found.splits["train"]), len(found.splits["test"])) == sizes
    assert 1.2 < found.spec["pose_size"] < 2
    assert "data.unit_variance" not in warned()

    clips = found.splits["train"].read(np.arange(300), None)["clip"]
    bone_metres = Preprocessing(config)(clips).norm(dim=4).mean((0, 1, 2))
    assert bone_metres.max() < 0.55
    torch.testing.assert_close(bone_metres[LAYOUTS[name].flipped], bone_metres, atol=0.05, rtol=0)
