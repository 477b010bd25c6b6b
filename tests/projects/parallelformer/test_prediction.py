"""For every reader, predictions on the test files reproduce the evaluation's."""

import functools
import json
import re

import numpy as np
import pytest
import scipy.io
import torch

from projects.parallelformer.main import PROJECT
from tests.helpers import read_json
from tests.projects.parallelformer import sets
from third_party import ntu


def write_ucla(root, splits):
    root.mkdir()
    for view, split in ((1, "train"), (3, "test")):
        for row, (_, label, joints) in enumerate(splits[split]):
            text = json.dumps({"skeletons": joints[:, 0].tolist()})
            (root / f"a{label + 1:02d}_s{row:02d}_e00_v{view:02d}.json").write_text(text)


def write_utd(root, splits):
    root.mkdir()
    for subject, split in ((1, "train"), (2, "test")):
        for row, (_, label, joints) in enumerate(splits[split]):
            path = root / f"a{label + 1}_s{subject}_t{row}_skeleton.mat"
            scipy.io.savemat(path, {"d_skel": joints[:, 0].transpose(1, 2, 0)})


def write_recordings(root, splits):
    root.mkdir()
    for performer, split in ((1, "train"), (3, "test")):
        for row, (_, label, joints) in enumerate(splits[split]):
            ntu.write_skeleton(root / f"S001C001P{performer:03d}R{row:03d}A{label + 1:03d}.skeleton", joints)


def kinect_flags(name):
    return f"--config.data.dataset={name}", f"--config.skeleton.name={name}"


COCO = ("--config.skeleton.name=coco17",)
MTVC = ("--config.data.axes=MTVC",)
READERS = {
    "skeleton": (write_recordings, sets.random_set(), ("--config.data.dataset=ntu",)),
    "json": (write_ucla, sets.random_set(joints=20), kinect_flags("nw_ucla")),
    "mat": (write_utd, sets.random_set(joints=20), kinect_flags("utd_mhad")),
    "npy": (functools.partial(sets.write_folders, axes="MTVC"), sets.random_set(bodies=2), MTVC),
    "npy keypoints": (functools.partial(sets.write_folders, axes="TVC"), sets.keypoint_set(), COCO),
    "npz": (sets.write_npz, sets.random_set(), ()),
    "stgcn": (sets.write_stgcn, sets.random_set(bodies=2, channels=2), ()),
    "pyskl": (functools.partial(sets.write_pyskl, scores=True), sets.keypoint_set(bodies=2), COCO),
}


def train(cli, *flags):
    cli(PROJECT, *sets.TINY_RUN, "--config.data.root=set", "--workdir=run", *flags)


def predict(cli, path, *flags, code=0):
    return cli(PROJECT, "--workdir=run", "--mode=predict", f"--input={path}", *flags, code=code)


def assert_matches(row, logits, classes):
    probabilities = torch.tensor(logits).softmax(0)
    assert row["label"] == classes[logits.argmax()]
    assert row["probability"] == pytest.approx(float(probabilities.max()), abs=1e-6)


def row_of(rows, sample_id):
    """The prediction for an evaluated sample, whose id is its file's relative path, or split/name."""
    for row in rows:
        if "clip" in row and row["clip"] in (sample_id, sample_id.removeprefix("test/")):
            return row
        if row["input"].endswith(sample_id):
            return row
    raise AssertionError(f"{sample_id} has no prediction")


@pytest.mark.parametrize("reader", READERS)
def test_predictions_reproduce_the_evaluation(cli, tmp_path, reader):
    write, splits, flags = READERS[reader]
    write(tmp_path / "set", splits)
    train(cli, *flags)
    scores = np.load("run/outputs/test.npz")
    rows = predict(cli, "set").lines
    assert (len(rows), len(scores["id"])) == (6, 2)
    assert not np.allclose(*scores["logits"], atol=1e-4)
    for sample_id, logits in zip(scores["id"], scores["logits"], strict=True):
        assert_matches(row_of(rows, sample_id), logits, scores["classes"])


def test_arrays_are_not_centred_for_a_run_whose_npz_was_not(cli, tmp_path):
    splits = sets.random_set()
    sets.write_npz(tmp_path / "set", splits)
    train(cli)
    scores = np.load("run/outputs/test.npz")
    np.save("clip.npy", splits["test"][1].joints)
    sets.write_pickle(tmp_path / "video.pkl", sets.annotation(splits["test"][1]))
    for file in ("clip.npy", "video.pkl"):
        [row] = predict(cli, file).lines
        assert_matches(row, scores["logits"][1], scores["classes"])


def test_inputs_unlike_the_training_data_are_refused(cli, tmp_path):
    splits = sets.random_set(joints=17)
    sets.write_folders(tmp_path / "set", splits)
    train(cli, *COCO, "--config.data.unit_variance=false")
    assert "arning" not in predict(cli, "set").err

    clip = splits["test"][0].joints
    for array, message, flag in (
        (sets.keypoint_set()["test"][0].joints, "look like xyc", "data.channels=xyz"),
        (1000 * clip, "in another unit", "data.any_geometry"),
        (np.concatenate([clip, clip], 1), "skeleton.bodies=2", "skeleton.drop_bodies"),
    ):
        np.save("clip.npy", array)
        assert message in predict(cli, "clip.npy", code=2).err
        assert len(predict(cli, "clip.npy", f"--config.{flag}", "--config.data.any_geometry").lines) == 1
    sets.write_npz(tmp_path / "off_centre", splits)
    assert "of an .npz file are not centred" in predict(cli, "off_centre/set.npz", code=2).err


def test_inspect_says_what_was_read_and_draws_it_before_and_after_augmentation(cli, tmp_path):
    sets.write_pyskl(tmp_path / "set", sets.keypoint_set(), scores=True)
    flags = (*sets.TINY_RUN, *COCO, "--config.data.root=set", "--config.augment.move=1")
    result = cli(PROJECT, *flags, "--mode=inspect", "--workdir=run")
    assert "2-D joints with confidences" in result.out
    pictures = re.findall(r'src="(data:image[^"]+)"', (tmp_path / "run/inspect.html").read_text())
    assert len(set(pictures)) == 8


@pytest.mark.parametrize("balance", ["weights", "sampling"])
def test_an_imbalanced_set_can_be_balanced_and_judged_by_balanced_metrics(cli, tmp_path, balance):
    splits = sets.random_set(sizes=(12, 4))
    for examples in splits.values():
        examples[:] = [example._replace(label=int(row % 4 == 0)) for row, example in enumerate(examples)]
    sets.write_stgcn(tmp_path / "set", splits)
    flags = ("--config.data.holdout=0.3", "--config.eval.best=macro_f1", "--config.eval.every=1")
    train(cli, *flags, f"--config.train.balance={balance}")
    scores = np.load("run/outputs/test.npz")
    correct = scores["logits"].argmax(1) == scores["label"]
    recalls = [correct[scores["label"] == label].mean() for label in (0, 1)]
    metrics = read_json(tmp_path / "run/summary.json")["metrics"]
    assert metrics["test/balanced_top1"] == pytest.approx(100 * np.mean(recalls))
    assert set(np.load("run/outputs/val.npz")["label"]) == {0, 1}
