"""Sets of shapes: what is read of them, what is said about it, and that prediction matches evaluation."""

import re
import shutil
from pathlib import Path

import laspy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

from core.config import extended
from core.errors import UserError
from core.testing import assert_identical
from projects.vipformer import data
from projects.vipformer.configs import smoke, smoke_finetune
from projects.vipformer.data import synthetic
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


def shapes_in(source):
    batch = source.read(np.arange(len(source)), None)
    return as_set(batch["points"], batch["label"])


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
        assert shapes_in(source) == as_set(*splits[split])


@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        ("splits first", ()),
        pytest.param("lists", ("--config.data.normalize=false",), marks=pytest.mark.thorough),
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
    cli(PROJECT, *FINETUNE, f"--config.data.dataset={dataset}", *flags)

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
    write_file(tmp_path / "set/train/ball/scan.log", b"")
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
        "files of other kinds": ["notes.txt", "scan.log"],
        "files' further channels, such as normals or colours": ["coloured.xyz"],
    }


@pytest.mark.parametrize("layout", ["splits first", "hdf5"])
def test_a_training_copy_of_a_test_shape_is_left_out(tmp_path, layout):
    dataset, write = LAYOUTS[layout]
    splits = small_set()
    splits["test"][0][1] = splits["train"][0][1]
    write(tmp_path / "set", splits)
    found = load(tmp_path / "set", dataset, normalize=False).splits
    assert len(found["test"]) == 12
    assert shapes_in(found["train"]) == as_set(*splits["train"]) - as_set(*splits["test"])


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


def write_unsplit(root, count=24, seed=0):
    """Class folders whose order as text is not that as numbers, with a picture for each shape."""
    for number, (cloud, label) in enumerate(zip(*balls_and_discs(count, POINTS, seed), strict=True)):
        path = root / ("9", "10")[label] / f"{seed}-{number:02d}.xyz"
        write_file(path, rows_as_text(cloud).encode())
        Image.new("RGB", (8, 8), (9 * number, 0, 0)).save(path.with_suffix(".png"))


@pytest.mark.parametrize(
    ("config", "dataset"),
    [
        ("smoke_finetune", "folder"),
        ("smoke", "folder"),
        pytest.param("smoke", "shapenet", marks=pytest.mark.thorough),
    ],
)
def test_an_unedited_manifest_trains_to_the_same_bits(cli, tmp_path, config, dataset):
    if dataset == "folder":
        write_unsplit(tmp_path / "set")
    else:
        shutil.copytree(synthetic.folder(60, 64, cache_dir=""), tmp_path / "set")
    keys = [
        f"data.dataset={dataset}",
        "data.root=set",
        "train.epochs=1",
        *["data.probe=own"] * (dataset == "folder"),
    ]
    flags = [f"--config={config}", *(f"--config.{key}" for key in keys)]
    cli(PROJECT, *flags, "--mode=inspect", "--workdir=look")
    cli(PROJECT, *flags, "--workdir=a")
    cli(PROJECT, *flags, "--config.data.table=look/manifest.csv", "--workdir=b")
    assert_identical(*(load_file(tmp_path / run / "last.safetensors") for run in "ab"))
    first, second = (read_json(tmp_path / run / "summary.json")["metrics"] for run in "ab")
    assert first == second and "val/top1" in first


def test_a_table_gives_labels_and_keeps_a_patients_shapes_together(tmp_path):
    write_unsplit(tmp_path)
    rows = [f"0-{number:02d},{CLASSES[number % 2]},p{number // 4}" for number in range(24)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))
    found = load(tmp_path, holdout=0.4)
    held = found.splits["val"].indices
    patients = [int(found.splits["val"].source.name(index)[-6:-4]) // 4 for index in held]
    assert found.spec["classes"] == list(CLASSES) and set(np.bincount(patients)) == {0, 4}


def test_weights_are_scored_only_on_shapes_that_they_have_not_seen(cli, tmp_path):
    write_unsplit(tmp_path / "set")
    write_unsplit(tmp_path / "other", count=10, seed=1)
    before = load(tmp_path / "set", holdout=0.3).splits
    cli(PROJECT, *FINETUNE[:2], "--config.data.dataset=folder", "--config.train.epochs=1", "--workdir=run")
    cli(PROJECT, "--config.init.weights=run", "--mode=eval", "--config.data.root=other", "--workdir=out")
    assert read_json(tmp_path / "out/eval.json")["metrics"]["test/count"] == 10
    write_unsplit(tmp_path / "set", count=10, seed=1)
    after = load(tmp_path / "set", holdout=0.3).splits
    assert all(shapes_in(before[split]) <= shapes_in(after[split]) for split in ("train", "val"))


def test_pretraining_retrieves_test_shapes_that_have_no_class(tmp_path):
    write_unsplit(tmp_path / "train")
    write_unsplit(tmp_path / "spare", count=6, seed=1)
    (tmp_path / "spare/9").rename(tmp_path / "test")
    shutil.rmtree(tmp_path / "spare")
    keys = {"root": str(tmp_path), "dataset": "folder", "probe": "own"}
    splits = data.load(extended(smoke.get_config(), data=keys)).splits
    assert (len(splits["train"]), len(splits["test_pairs"])) == (24, 3) and "test" not in splits


def copy(source, target):
    return lambda root: shutil.copy(root / source, root / target)


def text(name, content):
    return lambda root: (root / name).write_text(content)


@pytest.mark.parametrize(
    ("layout", "change", "cause", "keys"),
    [
        ("lists", text("modelnet40_test.txt", "gone"), "no shape gone", {"split_lists": "none"}),
        ("splits first", text("test.txt", "00-spaces"), "real labels or splits", {"ignore": ("test.txt",)}),
        ("splits first", text("train/ball/a.las", ""), "a.las", {"ignore": ("*.las",)}),
        ("splits first", text("train/disc/09-binary.off", ""), "another format", {"ignore": ("*.off",)}),
        ("resampled", text("notes.md", ""), "is not modelnet40", {"unofficial": True}),
        ("hdf5", copy("train.h5", "train_rotated.h5"), "variant", {"ignore": ("*_rotated.h5",)}),
        ("hdf5", copy("train.h5", "extra.h5"), "in no split", {"ignore": ("extra.h5",)}),
    ],
)
def test_data_with_two_readings_is_refused_until_a_key_settles_it(tmp_path, layout, change, cause, keys):
    dataset, write = LAYOUTS[layout]
    write(tmp_path, small_set())
    change(tmp_path)
    with pytest.raises(UserError, match=f"(?s){cause}.*data.{next(iter(keys))}"):
        load(tmp_path, dataset, unofficial=False)
    assert load(tmp_path, dataset, **{"unofficial": False} | keys).spec["classes"] == list(CLASSES)


@pytest.mark.parametrize(
    ("scale", "channels", "key", "value"), [(200, 3, "normalize_hdf5", True), (1, 6, "normals", False)]
)
def test_pretraining_refuses_other_units_and_colours_as_normals(tmp_path, scale, channels, key, value):
    clouds, labels = balls_and_discs(24, POINTS)
    coloured = np.concatenate(
        [scale * clouds / np.linalg.norm(clouds, axis=2, keepdims=True), 99 + clouds], 2
    )
    write_hdf5_set(tmp_path, {"train": (coloured[:16], labels[:16]), "test": (coloured[16:], labels[16:])})
    keys = {"root": str(tmp_path), "dataset": "hdf5", "probe": "own", "channels": channels}
    config = extended(smoke.get_config(), data=keys, loss={"mode": "imc-only"})
    with pytest.raises(UserError, match=f"data.{key}"):
        data.load(config)
    settled = extended(config, data={"normalize_hdf5": True, key: value})
    assert len(data.load(settled).splits["train"]) == 16


def test_the_readmes_script_keeps_the_millimetres_of_laser_scans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    millimetres = np.random.default_rng(0).integers(-900, 900, (8, POINTS, 3))
    for number, points in enumerate(millimetres):
        header = laspy.LasHeader()
        header.scales = [0.001] * 3
        header.offsets = [500_000, 4_400_000, 300]
        scan = laspy.LasData(header)
        scan.X, scan.Y, scan.Z = points.T
        scan.write(write_file(tmp_path / f"scans/{CLASSES[number // 4]}/{number}.las", b""))
    with pytest.raises(UserError, match=r"(?s)ball/0\.las.*Other layouts"):
        load("scans")

    readme = (Path(data.__file__).parents[1] / "README.md").read_text()
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], {})
    found = load("clouds")
    centred = (millimetres - millimetres.mean(1, keepdims=True))[..., [0, 2, 1]] * (1, 1, -1)
    expected = centred / np.linalg.norm(centred, axis=2).max(1)[:, None, None]
    np.testing.assert_allclose(found.splits["train"].source.points, expected, atol=1e-6)
    assert found.spec["classes"] == list(CLASSES)
