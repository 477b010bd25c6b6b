"""The layouts in which training faces are released, and what is said of whatever is left unread."""

import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.data.images import encode_png
from core.errors import UserError
from projects.invreg import data
from projects.invreg.faces import labels_of
from projects.invreg.main import PROJECT
from tests.projects.invreg.synthetic_sets import NO_PAIRS, config_for, write_face, write_people, write_rfw
from third_party import recordio

SIX = [f"p{person}" for person in range(6)]
PNG = encode_png(np.zeros((16, 16, 3), np.uint8))


def save_folders(root, images, labels, pattern="p{}"):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        path = root / pattern.format(label) / f"{number:03d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_png(image))
    return config_for(root)


def save_wrapped(root, images, labels):
    return save_folders(root, images, labels, "release/images/p{}")


def save_by_group(root, images, labels):
    save_folders(root, images, labels, "race_per_7000/group{0}/p{0}")
    return config_for(root, label_level=2)


def save_tar(root, images, labels):
    save_folders(root / "loose", images, labels)
    with tarfile.open(root / "faces.tar", "w") as archive:
        archive.add(root / "loose", "faces")
    return config_for(root / "faces.tar")


def save_records(root, images, labels):
    records = [(key, [labels[key]], encode_png(image)) for key, image in enumerate(images)]
    recordio.write(root / "train.rec", records)
    return config_for(root)


def save_shuffled_records_with_a_header(root, images, labels):
    end = len(images) + 1
    records = [(key + 1, [labels[key]], encode_png(image)) for key, image in enumerate(images)]
    recordio.write(root / "train.rec", [*reversed(records), (0, [end, end + 1], b""), (end, [1, end], b"")])
    return config_for(root)


def save_records_without_an_index(root, images, labels):
    config = save_shuffled_records_with_a_header(root, images, labels)
    (root / "train.idx").unlink()
    return config


@pytest.mark.parametrize(
    "save",
    [
        save_folders,
        save_wrapped,
        save_by_group,
        save_tar,
        save_records,
        save_shuffled_records_with_a_header,
        save_records_without_an_index,
    ],
)
@settings(max_examples=4)
@given(image_counts=st.lists(st.integers(1, 4), min_size=2, max_size=5))
def test_a_set_reads_back_the_same_from_every_layout(save, image_counts):
    labels = np.repeat(np.arange(len(image_counts)), image_counts)
    images = np.random.default_rng(image_counts).integers(0, 256, (len(labels), 16, 16, 3), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        found = data.load(save(Path(folder), images, labels))
        source = found.splits["train"]
        read = source.read(np.arange(len(source)), None)["image"]
    np.testing.assert_array_equal(read.permute(0, 2, 3, 1), images)
    np.testing.assert_array_equal(labels_of(source), labels)
    assert found.spec["identities"] == len(image_counts)
    assert not found.passed_over


def log_of_inspect(cli, root, *settings):
    flags = [f"--config.data.{setting}" for setting in (f"root={root}", *settings)]
    return cli(PROJECT, *NO_PAIRS, *flags, "--mode=inspect").err


def test_groups_of_identities_are_not_taken_for_identities_in_silence(cli, tmp_path):
    names = [f"{group}/m.{group}{person}" for group in "AB" for person in range(5)]
    root = write_people(tmp_path / "bupt", names)
    log = log_of_inspect(cli, root)
    assert "The 2 folders" in log and "hold 10" in log and "data.label_level=2" in log
    assert "Warning" not in log_of_inspect(cli, root, "label_level=2")


@pytest.mark.parametrize(
    ("names", "settings", "warning"),
    [
        (["day1/ann", "day1/bo", "day2/ann"], ["label_level=2"], "1 names in more than one folder: ann"),
        (["test/ann", "test/bo"], [], "named like a split to be scored"),
        (["ann/train", "ann/test", "bo/train"], [], "3 images in an identity's own val or test folder"),
        (["images/ann", "images/bo", "more/cy"], [], "1 folders of images beside the training faces"),
        (["ann", "bo", "cy"], ["holdout=0.1"], "too few to hold some out"),
        (["train/ann", "train/bo", "test/cy"], ["holdout=0.1"], "There is no test score"),
        (["train/ann", "train/bo", "test/ann", "test/cy"], ["holdout=0.1"], "are trained on too: ann"),
    ],
)
def test_a_doubtful_layout_is_warned_of(cli, tmp_path, names, settings, warning):
    assert warning in log_of_inspect(cli, write_people(tmp_path / "faces", names), *settings)


def test_photographs_are_not_taken_for_aligned_faces_in_silence(cli, tmp_path):
    for seed, name in enumerate(("ann", "bo")):
        write_face(tmp_path / f"lfw/{name}/1.jpg", seed, shape=(250, 250))
    assert "is 250×250, so it may be a photograph" in log_of_inspect(cli, tmp_path / "lfw")


@pytest.mark.parametrize(
    ("names", "level"), [(["train_images", "test_images"], 1), (["a/train", "a/test", "b/train"], 2)]
)
def test_split_folders_are_no_identities(tmp_path, names, level):
    with pytest.raises(UserError, match="in place of identities"):
        data.load(config_for(write_people(tmp_path, names), label_level=level))


def test_folders_without_images_are_no_people(tmp_path):
    (tmp_path / "Anno").mkdir()
    write_people(tmp_path, ["img_align"])
    with pytest.raises(UserError, match="fewer than two people"):
        data.load(config_for(tmp_path))
    write_people(tmp_path, ["someone"])
    assert data.load(config_for(tmp_path)).passed_over == {"folders without a usable image": ["Anno"]}


def test_bupt_is_trained_on_and_rfw_beside_it_is_scored(tmp_path):
    write_people(tmp_path / "train", [f"{group}/{name}{group}" for group in "AB" for name in SIX], seed=9)
    found = data.load(config_for(write_rfw(tmp_path), label_level=2, holdout=0.1))
    assert (found.spec["identities"], found.spec["examples"]) == (12, 36)
    assert list(found.splits["test"].groups) == ["African", "Asian"]
    assert not found.passed_over


def test_whatever_a_record_file_leaves_unread_is_named(tmp_path):
    recordio.write(tmp_path / "train.rec", [(key, [key], PNG) for key in range(4)])
    recordio.write(tmp_path / "val.rec", [(0, [0], PNG)])
    (tmp_path / "lfw.bin").touch()
    index = tmp_path / "train.idx"
    index.write_text("\n".join(index.read_text().splitlines()[:3]))
    found = data.load(config_for(tmp_path))
    assert found.spec["examples"] == 3
    assert found.passed_over == {
        "files' records that the index or the header does not list": [str(tmp_path / "train.rec")],
        "record files": [str(tmp_path / "val.rec")],
        "pair files": [str(tmp_path / "lfw.bin")],
    }
    with pytest.raises(UserError, match=r"data\.train_folds picks people by name"):
        data.load(config_for(tmp_path, train_folds=(1,)))


@pytest.mark.parametrize(
    ("label", "message"), [(0.5, "0.5, which is not a whole"), (np.nan, "nan, which"), (-1, "-1, outside")]
)
def test_a_records_label_is_a_whole_number_from_zero(tmp_path, label, message):
    recordio.write(tmp_path / "train.rec", [(0, [0], PNG), (1, [1], PNG), (2, [label], PNG)])
    with pytest.raises(UserError, match=message):
        data.load(config_for(tmp_path))
