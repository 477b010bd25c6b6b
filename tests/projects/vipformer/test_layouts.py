"""Sets of shapes: what is read of them, what is said about it, and that prediction matches evaluation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.config import extended
from core.errors import UserError
from projects.vipformer import data
from projects.vipformer.configs import smoke_finetune
from projects.vipformer.main import PROJECT
from tests.helpers import read_json
from tests.projects.vipformer.writers import (
    CLOUD_FORMATS,
    balls_and_discs,
    rows_as_text,
    write_file,
    write_hdf5,
)

CLASSES = ("ball", "disc")
POINTS = 48
FINETUNE = ("--config=smoke_finetune", "--config.data.root=set", "--config.data.holdout=0", "--workdir=run")


def load(root, dataset="folder", **keys):
    keys = {"root": str(root), "dataset": dataset, "holdout": 0.0, "stored_points": POINTS} | keys
    return data.load(extended(smoke_finetune.get_config(), data=keys))


def write_folders(root, splits, pattern="{split}/{name}/{number:02d}", formats=tuple(CLOUD_FORMATS)):
    for split, (clouds, labels) in splits.items():
        for number, (cloud, label) in enumerate(zip(clouds, labels, strict=True)):
            stem = pattern.format(split=split, name=CLASSES[label], number=number)
            kind = formats[number % len(formats)]
            write_file(root / f"{stem}-{kind}", CLOUD_FORMATS[kind](cloud))


def write_resampled_modelnet(root, splits):
    for split, (clouds, labels) in splits.items():
        stems = [f"{CLASSES[label]}_{split}{number:04d}" for number, label in enumerate(labels)]
        for stem, cloud, label in zip(stems, clouds, labels, strict=True):
            write_file(root / CLASSES[label] / f"{stem}.txt", rows_as_text(cloud, ",").encode())
        (root / f"modelnet40_{split}.txt").write_text("\n".join(stems))
    (root / "modelnet40_shape_names.txt").write_text("\n".join(CLASSES))


def write_hdf5_set(root, splits):
    for split, (clouds, labels) in splits.items():
        write_hdf5(root / f"{split}.h5", data=clouds, label=labels)
    (root / "shape_names.txt").write_text("\n".join(CLASSES))


LAYOUTS = {
    "splits first": ("folder", write_folders),
    "classes first": ("folder", lambda root, splits: write_folders(root, splits, "{name}/{split}/{number}")),
    "lists": ("folder", write_resampled_modelnet),
    "resampled": ("modelnet40", write_resampled_modelnet),
    "hdf5": ("hdf5", write_hdf5_set),
}


def small_set(train=14, test=12, seed=0):
    return {"train": balls_and_discs(train, POINTS, seed), "test": balls_and_discs(test, POINTS, seed + 1)}


def as_set(clouds, labels):
    return {(np.asarray(cloud).tobytes(), int(label)) for cloud, label in zip(clouds, labels, strict=True)}


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=4)
@given(train=st.integers(2, 14), test=st.integers(2, 5), seed=st.integers(0, 99))
def test_a_generated_set_reads_back_the_same(tmp_path_factory, layout, train, test, seed):
    dataset, write = LAYOUTS[layout]
    root = tmp_path_factory.mktemp("set")
    splits = small_set(train, test, seed)
    write(root, splits)
    found = load(root, dataset, normalize=False)
    assert found.spec["classes"] == list(CLASSES) and found.splits.keys() == splits.keys()
    for split, source in found.splits.items():
        batch = source.read(np.arange(len(source)), None)
        assert as_set(batch["points"], batch["label"]) == as_set(*splits[split])


@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        ("splits first", ()),
        ("lists", ("--config.data.normalize=false",)),
        ("hdf5", ()),
        ("hdf5", ("--config.data.normalize_hdf5",)),
    ],
)
def test_predictions_reproduce_the_evaluation_in_a_scanners_units(cli, tmp_path, layout, flags):
    dataset, write = LAYOUTS[layout]
    in_millimetres = {
        split: (200 * clouds + np.float32([0, 0, 800]), labels)
        for split, (clouds, labels) in small_set().items()
    }
    write(tmp_path / "set", in_millimetres)
    write_folders(tmp_path / "again", {"test": in_millimetres["test"]})
    log = cli(PROJECT, *FINETUNE, f"--config.data.dataset={dataset}", *flags).err
    assert ("data.normalize_hdf5" in log) == (layout == "hdf5" and not flags)

    predicted = cli(PROJECT, "--workdir=run", "--mode=predict", "--input=again").lines
    losses = []
    for row in predicted:
        is_right = f"/{row['label']}/" in row["input"]
        losses.append(-np.log(row["probability"] if is_right else 1 - row["probability"]))
    assert np.ptp(losses) > 0.01
    metrics = read_json(tmp_path / "run/summary.json")["metrics"]
    assert np.mean(losses) == pytest.approx(metrics["test/loss"], abs=2e-5)


def test_what_is_passed_over_is_counted_and_named(cli, tmp_path):
    write_folders(tmp_path / "set", small_set())
    write_file(tmp_path / "set/train/ball/scan.e57", b"")
    write_file(tmp_path / "set/train/ball/notes.txt", b"Scanned twice.\n")
    with_colours = np.random.default_rng(0).random((POINTS, 6))
    write_file(tmp_path / "set/train/ball/coloured.xyz", rows_as_text(with_colours).encode())
    log = cli(PROJECT, *FINETUNE, "--config.data.dataset=folder").err
    assert "15 train, 12 test" in log and "data.channels" in log
    passed_over = read_json(tmp_path / "run/summary.json")["passed_over"]
    names = {
        what: sorted(x.rpartition("/")[2] for x in found["names"]) for what, found in passed_over.items()
    }
    assert names == {
        "files that are no shapes": ["notes.txt", "scan.e57"],
        "files' further channels, such as normals or colours": ["coloured.xyz"],
    }


@pytest.mark.parametrize("layout", ["splits first", "hdf5"])
def test_a_test_shape_that_is_trained_on_is_reported(cli, tmp_path, layout):
    dataset, write = LAYOUTS[layout]
    splits = small_set()
    splits["test"][0][1] = splits["train"][0][1]
    write(tmp_path / "set", splits)
    log = cli(PROJECT, *FINETUNE, f"--config.data.dataset={dataset}", "--mode=inspect").err
    assert "1 of the 12 test examples are also in the training split" in log


def test_modelnet10s_lists_choose_their_shapes_among_modelnet40s(tmp_path):
    write_resampled_modelnet(tmp_path, small_set())
    write_file(tmp_path / "cube/cube_0001.txt", rows_as_text(np.eye(POINTS, 3)).encode())
    (tmp_path / "modelnet10_train.txt").write_text("ball_train0000\ncube_0001\n")
    (tmp_path / "modelnet10_test.txt").write_text("ball_test0000\n")
    assert load(tmp_path).spec["classes"] == ["ball", "disc"]
    ten = load(tmp_path, split_lists="modelnet10")
    assert ten.spec["classes"] == ["ball", "cube"]
    assert {split: len(source) for split, source in ten.splits.items()} == {"train": 2, "test": 1}


def test_folders_named_like_splits_are_no_classes(tmp_path):
    write_folders(tmp_path, small_set(), "{split}_shapes/{number}")
    with pytest.raises(UserError, match=r"two or more classes|name splits"):
        load(tmp_path)


def test_hdf5_clouds_with_their_channels_first_are_not_read_as_three_points(tmp_path):
    splits = {split: (clouds.transpose(0, 2, 1), labels) for split, (clouds, labels) in small_set().items()}
    write_hdf5_set(tmp_path, splits)
    points = load(tmp_path, "hdf5").splits["test"].read(np.arange(12), None)["points"]
    np.testing.assert_array_equal(points, small_set()["test"][0])


@pytest.mark.parametrize(
    ("labels", "cause"), [([0, 1.5], "whole number"), ([0, -1], "-1"), ([0, 2], "no class")]
)
def test_an_hdf5_label_that_is_no_class_is_refused(tmp_path, labels, cause):
    splits = small_set(test=2)
    write_hdf5_set(tmp_path, splits | {"test": (splits["test"][0], np.array(labels))})
    with pytest.raises(UserError, match=cause):
        load(tmp_path, "hdf5")
