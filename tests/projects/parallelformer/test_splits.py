"""Hold-outs, leaks, the manifest, and the manual's script for other layouts."""

import csv
import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from core.errors import UserError
from core.testing import assert_identical
from projects.parallelformer import main
from projects.parallelformer.data.source import sample_ids
from projects.parallelformer.data.splits import subject_in
from projects.parallelformer.main import PROJECT
from tests.helpers import read_json
from tests.projects.parallelformer import sets
from tests.projects.parallelformer.sets import load, random_set
from tests.projects.parallelformer.test_prediction import kinect_flags, write_recordings, write_utd

PRETRAIN = ("--config.train.stage=pretrain", "--config.data.frames=8", "--config.pretrain.mask_ratio=0.5")


def by_subjects(seed=0):
    """Six subjects of four clips each."""
    examples = random_set(seed, sizes=(24, 0))["train"]
    return [example._replace(name=f"subject{row // 4}_take{row}") for row, example in enumerate(examples)]


def write_unsplit(root, examples):
    return sets.write_folders(root, {"": examples})


def write_one_list(root, examples):
    return sets.write_pickle(root / "all.pkl", [sets.annotation(example) for example in examples])


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("x/S001C002P013R002A007.npy", "subject 13"),
        ("a1_s8_t2_skeleton.npy", "subject 8"),
        ("wave/Subject_03-take2.npy", "subject 3"),
        ("tractor7.npy", ""),
        ("wave/12.npy", ""),
    ],
)
def test_the_subject_in_a_name(name, subject):
    assert subject_in(name) == subject


@pytest.mark.parametrize("write", [write_unsplit, write_one_list])
def test_a_hold_out_keeps_subjects_together(tmp_path, write):
    def shared_subjects(**keys):
        splits = load(root, holdout=0.3, **keys).splits
        train, val = ({re.search(r"subject\d", x)[0] for x in sample_ids(y)} for y in splits.values())
        return train & val

    root = write(tmp_path, by_subjects())
    assert not shared_subjects()
    assert shared_subjects(group_column="none")


def test_the_clips_of_one_subject_can_be_held_out(tmp_path):
    assert "val" in load(write_unsplit(tmp_path, by_subjects()[:4])).splits


@pytest.mark.parametrize("write", [sets.write_folders, sets.write_stgcn, sets.write_pyskl])
def test_a_subject_in_both_given_splits_is_refused(tmp_path, write):
    examples = by_subjects()
    write(tmp_path, {"train": examples[:18], "test": examples[18:]})
    with pytest.raises(UserError, match=r"(?s)subject 4.*data.overlap=groups"):
        load(tmp_path)
    assert len(load(tmp_path, overlap="groups").splits["test"]) == 6


@pytest.mark.parametrize("write", [sets.write_folders, sets.write_stgcn, sets.write_pyskl, sets.write_npz])
def test_a_training_copy_of_a_test_clip_is_left_out(tmp_path, write):
    splits = random_set()
    splits["train"][2].joints[:] = splits["test"][0].joints
    found = load(write(tmp_path, splits))
    assert (len(found.splits["train"]), len(found.splits["test"])) == (3, 2)
    assert len(found.passed_over["training copies of scored examples"]) == 1


@pytest.mark.parametrize("write", [write_unsplit, write_one_list])
def test_weights_are_scored_on_their_hold_out_or_on_all_of_a_new_set(cli, tmp_path, write):
    def scored(root, split):
        cli(PROJECT, "--workdir=run", "--mode=eval", f"--config.data.root={root}")
        return set(np.load(f"run/eval_outputs/{split}.npz")["id"])

    examples = random_set(sizes=(21, 0))["train"]
    root = write(tmp_path / "set", examples[1:])
    cli(PROJECT, *sets.TINY_RUN, f"--config.data.root={root}", "--workdir=run")
    held_out = set(np.load("run/outputs/val.npz")["id"])
    assert {x for x in scored(write(tmp_path / "set", examples), "val") if "clip0" not in x} <= held_out
    assert len(scored(write(tmp_path / "new", random_set(1)["train"]), "test")) == 4


def test_a_classifier_of_one_ntu_protocol_is_refused_on_another(cli, tmp_path):
    write_recordings(tmp_path / "set", random_set())
    flags = (*sets.TINY_RUN, "--config.data.dataset=ntu", "--config.data.root=set")
    cli(PROJECT, *flags, "--workdir=run")
    for more in (("--workdir=run", "--mode=eval"), (*flags, "--config.init.weights=run")):
        assert "trained on NTU's xsub" in cli(PROJECT, *more, "--config.data.split=60_xview", code=2).err


MANIFESTS = {
    "hold-out by subject": (write_unsplit, by_subjects(), ()),
    "pretraining": (sets.write_folders, random_set(), PRETRAIN),
    "pretraining without labels": (
        write_unsplit,
        [example._replace(label=f"batch_{example.label}") for example in by_subjects()],
        PRETRAIN,
    ),
    "ntu": (
        write_recordings,
        random_set(sizes=(8, 2)),
        ("--config.data.dataset=ntu", "--config.data.folds=2"),
    ),
    "utd_mhad": (write_utd, random_set(joints=20), (*kinect_flags("utd_mhad"), "--config.data.holdout=0.3")),
}


@pytest.mark.parametrize("case", MANIFESTS)
def test_an_unedited_manifest_trains_to_the_same_bits(cli, tmp_path, case):
    write, examples, more = MANIFESTS[case]
    write(tmp_path / "set", examples)
    flags = (*(x for x in sets.TINY_RUN if "frames" not in x or more != PRETRAIN), *more)
    flags += ("--config.data.root=set",)
    cli(PROJECT, *flags, "--mode=inspect", "--workdir=seen")
    cli(PROJECT, *flags, "--workdir=first")
    cli(PROJECT, *flags, "--config.data.table=seen/manifest.csv", "--workdir=second")
    assert_identical(load_file("first/last.safetensors"), load_file("second/last.safetensors"))
    assert (
        read_json(tmp_path / "first/summary.json")["metrics"]
        == read_json(tmp_path / "second/summary.json")["metrics"]
    )


def test_an_edited_manifest_is_followed(cli, tmp_path):
    sets.write_folders(tmp_path / "set", random_set(sizes=(6, 2)))
    cli(PROJECT, *sets.TINY_RUN, "--config.data.root=set", "--mode=inspect", "--workdir=seen")
    path = tmp_path / "seen/manifest.csv"
    header, _, moved, *rest = csv.reader(path.read_text().splitlines())
    moved[1:3] = "1", "test"
    path.write_text("\n".join(map(",".join, [header, moved, *rest])))
    splits = load(tmp_path / "set", table=str(path)).splits
    assert len(splits["train"]) == 4
    assert dict(zip(sample_ids(splits["test"]), splits["test"].class_labels(), strict=True))[moved[0]] == 1


def write_openpose(path, clip):
    path.mkdir()
    for time, pose in enumerate(clip):
        people = [{"pose_keypoints_2d": pose.ravel().tolist()}]
        (path / f"{time:012d}_keypoints.json").write_text(json.dumps({"people": people}))


def write_alphapose(path, clip):
    found = [
        {"image_id": f"{time}.jpg", "keypoints": pose.ravel().tolist()} for time, pose in enumerate(clip)
    ]
    path.with_suffix(".json").write_text(json.dumps(found[::-1]))


def write_mediapipe(path, clip):
    np.save(path, clip.reshape(len(clip), -1))


@pytest.mark.parametrize(
    ("write", "skeleton", "shape", "named"),
    [
        (write_openpose, "openpose25", (25, 3), "keypoints.json"),
        (write_alphapose, "coco17", (17, 3), "0.json"),
        (write_mediapipe, "mediapipe33", (33, 4), "0.npy"),
    ],
)
def test_the_manuals_script_converts_a_pose_estimators_files(
    tmp_path, monkeypatch, write, skeleton, shape, named
):
    clips = np.random.default_rng(0).uniform(0.5, 1, (6, 12, *shape)).astype(np.float32)
    clips[..., :2] *= 500
    for number, clip in enumerate(clips):
        folder = tmp_path / "source" / ("jump", "wave")[number // 3]
        folder.mkdir(parents=True, exist_ok=True)
        write(folder / str(number), clip)
    with pytest.raises(UserError, match=rf"(?s){named}.*Other layouts"):
        load(tmp_path / "source", skeleton={"name": skeleton})

    manual = Path(main.__file__).with_name("README.md").read_text()
    script = tmp_path / "convert.py"
    script.write_text(re.search(r"### Other layouts.*?```python\n(.*?)```", manual, re.DOTALL)[1])
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path / "source"), str(tmp_path / "target")])
    runpy.run_path(str(script))
    np.testing.assert_array_equal([np.load(x) for x in sorted(tmp_path.glob("target/*/*"))], clips)
    found = load(tmp_path / "target", skeleton={"name": skeleton})
    assert (sum(map(len, found.splits.values())), found.spec["classes"]) == (6, ["jump", "wave"])
