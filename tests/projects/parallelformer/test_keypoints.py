"""2-D joints with confidences, as pose estimators give them."""

import functools

import numpy as np
import pytest
import torch

from core import rng
from core.errors import UserError
from projects.parallelformer import configs
from projects.parallelformer.data import pictures
from projects.parallelformer.data.conversion import centred, standardise
from projects.parallelformer.data.detection import channels_of
from projects.parallelformer.data.skeletons import LAYOUTS
from projects.parallelformer.data.source import Cropping
from projects.parallelformer.data.transforms import STREAMS, Preprocessing
from tests.projects.parallelformer import sets

COCO = LAYOUTS["coco17"]
LEFT_HIP = 11
ANKLES = slice(15, 17)


@pytest.mark.parametrize(
    "write",
    [
        functools.partial(sets.write_folders, axes="TVC"),
        sets.write_stgcn,
        functools.partial(sets.write_pyskl, scores=True),
    ],
    ids=["folders", "stgcn", "pyskl"],
)
@pytest.mark.parametrize(
    "skeleton", [{"name": "coco17"}, {"name": "custom", "parents": COCO.parents, "centre": 12}]
)
def test_confidences_are_kept_and_unseen_joints_stay_absent(tmp_path, warned, write, skeleton):
    splits = sets.keypoint_set()
    written = splits["test"][0].joints
    written[0, 0, LEFT_HIP] = 0  # The centre joint is first seen in the second frame.
    found = sets.load(write(tmp_path, splits), skeleton=skeleton)
    assert found.spec["channels"] == "xyc"
    assert not warned()

    expected = written.copy()
    expected[..., :2] -= written[1, 0, LEFT_HIP, :2]
    expected[written[..., 2] == 0] = 0
    np.testing.assert_array_equal(sets.stored_clips(found.splits["test"])[0], expected)


def test_each_estimators_mark_for_an_unseen_joint():
    joints = [
        [10, 20, 0.9],
        [0, 0, 0],  # OpenPose.
        [0, 0, 0.3],  # Ultralytics' YOLO.
        [np.nan, np.nan, 0.8],
        [30, 40, 0],  # COCO's "not labelled".
        [0, 0, 0.9],  # The root of a pose that has been centred, which is seen.
    ]
    clip = standardise(np.array([[joints]]), 1, "x", confidences=True).frames
    assert clip[0, 0].any(1).tolist() == [True, False, False, False, False, True]


def test_a_clip_whose_centre_joint_is_never_seen_is_centred_on_its_first_pose():
    clip = sets.keypoint_set()["train"][0].joints
    clip[:, :, LEFT_HIP:] = 0
    result = centred(clip, COCO, confidences=True)
    np.testing.assert_allclose(result[0, 0, :LEFT_HIP, :2].mean(0), 0, atol=1e-3)
    assert not result[:, :, LEFT_HIP:].any()


@pytest.mark.parametrize(
    ("ranges", "from_pose_estimator", "channels"),
    [
        pytest.param([(0, 640), (0, 480), (0, 1)], False, "xyc", id="pixels"),
        pytest.param([(0, 640), (0, 480), (0, 100)], True, "", id="percentages"),
        pytest.param([(0, 1), (0, 1), (0, 1)], True, "", id="fractions of the picture"),
        pytest.param([(0, 1), (0, 1), (0, 1)], False, "", id="a unit cube"),
        pytest.param([(-1, 1), (-1, 1), (2, 4)], False, "xyz", id="metres from a camera"),
        pytest.param([(-900, 900), (-900, 900), (2000, 4000)], False, "xyz", id="millimetres"),
        pytest.param([(-1, 1), (-1, 1), (-1, 1)], True, "xyz", id="lifted to 3-D"),
        pytest.param([(1, 640), (1, 480)], True, "xyc", id="no confidence"),
    ],
)
def test_the_third_channel_is_told_from_its_values(ranges, from_pose_estimator, channels):
    low, high = np.transpose(ranges)
    clip = np.random.default_rng(0).uniform(low, high, (9, 1, 17, len(ranges)))
    assert channels_of([clip], from_pose_estimator) == channels


def test_doubtful_channels_and_a_depth_cameras_skeleton_are_refused(tmp_path, warned):
    splits = sets.random_set()
    for example in sets.examples_of(splits):
        example.joints[:] = np.abs(np.tanh(example.joints))
    sets.write_folders(tmp_path / "fractions", splits)
    with pytest.raises(UserError, match=r"Set data.channels"):
        sets.load(tmp_path / "fractions")
    assert sets.load(tmp_path / "fractions", channels="xyc").spec["channels"] == "xyc"
    assert not warned()
    with pytest.raises(UserError, match=r"skeleton.name=ntu is a depth camera's"):
        sets.load(sets.write_pyskl(tmp_path / "openpose", splits, scores=True))


@pytest.mark.parametrize("stream", STREAMS)
def test_augmentation_never_turns_a_confidence_or_moves_an_unseen_joint(stream):
    config = configs.defaults(
        data={"channels": "xyc", "stream": stream, "unit_variance": True},
        skeleton={"name": "coco17"},
        augment={"move": 1.0, "rotate": 1.0, "turn_degrees": 60.0},
    )
    clips = torch.tensor(np.stack([x.joints for x in sets.keypoint_set()["train"]])).transpose(1, 2)
    preprocessing = Preprocessing(config, confidences=True)
    plain = preprocessing(clips)
    augmented = preprocessing(clips, rng.key(0, torch.arange(len(clips))))
    assert torch.equal(augmented[..., 2], plain[..., 2])
    assert not torch.equal(augmented[..., :2], plain[..., :2])
    assert not augmented[:, :, :, ANKLES].any()
    torch.testing.assert_close(augmented[:, :, :, :15, :2].square().mean((1, 2, 3, 4)), torch.ones(4))


def test_resizing_does_not_glide_a_joint_to_the_origin():
    clip = np.array([[100, 50, 1], [0, 0, 0]], np.float32).reshape(2, 1, 1, 3)
    resized = Cropping(8, 1.0, 1, 1.0, confidences=True).resize([clip])
    assert resized[0, 0, :, 0, 0].tolist() == [100] * 4 + [0] * 4


def test_a_picture_leaves_out_unseen_joints_and_has_y_down():
    clip = torch.zeros(1, 1, 17, 3)
    clip[0, 0, 0] = torch.tensor([500, 100, 1])
    clip[0, 0, 15] = torch.tensor([500, 400, 1])
    hidden = torch.arange(17).view(1, 1, 17) == 0
    preprocessing = Preprocessing(configs.defaults(skeleton={"name": "coco17"}), confidences=True)
    pixels = pictures.strip(preprocessing, clip, 1, hidden).astype(int)
    rows_with_orange = np.flatnonzero((pixels[..., 0] > pixels[..., 2]).any(1))
    rows_with_ink = np.flatnonzero((pixels < 255).any((1, 2)))
    assert rows_with_orange.max() < 10
    assert len(rows_with_ink) == 10  # Two dots, each five pixels high.


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_flip_maps_each_skeletons_bones_onto_bones(name):
    layout = LAYOUTS[name]
    flipped = np.array(layout.flipped)
    parents = np.array(layout.parent_indices)
    assert sorted(flipped) == list(range(layout.joints))
    assert parents[flipped].tolist() == flipped[parents].tolist()
