"""The layouts in which training faces are released, and what is said of whatever is left unread."""

import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.data.images import encode_png
from core.data.sampling import labels_of
from core.errors import UserError
from projects.invreg import data
from projects.invreg.main import PROJECT
from tests.projects.invreg.synthetic_sets import (
    NO_PAIRS,
    config_for,
    files_of,
    write_face,
    write_people,
    write_rfw,
)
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


@pytest.mark.parametrize("pattern", ["{0}/m.{0}{1}", "{0}/person_{1}{0}"])
def test_groups_of_identities_are_not_taken_for_identities(tmp_path, pattern):
    write_people(tmp_path, [pattern.format(group, person) for group in "AB" for person in range(5)])
    with pytest.raises(UserError, match=r"data\.label_level=2"):
        data.load(config_for(tmp_path))
    assert data.load(config_for(tmp_path, label_level=2)).spec["identities"] == 10


def test_one_name_in_two_folders_needs_a_key(tmp_path):
    write_people(tmp_path, ["day1/ann", "day1/bo", "day2/Ann"], images=1)
    with pytest.raises(UserError, match=r"day1/ann and day2/Ann.\nSet data\.namesakes"):
        data.load(config_for(tmp_path, label_level=2))
    for namesakes, labels in (("same", [0, 1, 0]), ("different", [0, 1, 2])):
        found = data.load(config_for(tmp_path, label_level=2, namesakes=namesakes))
        assert labels_of(found.splits["train"]).tolist() == labels


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test/ann", "test/bo"], "no training faces"),
        (["ann/train", "ann/test", "bo/train", "bo/test"], "share 2 people"),
        (["images/ann", "images/bo", "more/cy"], "data.label_level"),
        (["train/ann", "train/bo", "test/ann", "test/cy"], "share 1 people: ann"),
    ],
)
def test_a_doubtful_layout_is_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        data.load(config_for(write_people(tmp_path, names), holdout=0.1))


def test_a_set_that_cannot_spare_anyone_has_no_score(cli, tmp_path):
    root = write_people(tmp_path / "faces", ["ann", "bo", "cy"])
    assert "too few to hold some out" in log_of_inspect(cli, root, "holdout=0.1")


def test_the_person_column_of_a_table_has_the_identities(tmp_path):
    for number in range(4):
        write_face(tmp_path / f"{number}.png", number)
    rows = [f"{number}.png,{name},f" for number, name in enumerate(["Zoë Li", "Al", "Zoë Li", "Cy"])]
    (tmp_path / "faces.csv").write_text("\n".join(["file,person,gender", *rows]), "cp1252")
    with pytest.raises(UserError, match=r"data\.label_columns"):
        data.load(config_for(tmp_path))
    found = data.load(config_for(tmp_path, label_columns=("person",)))
    assert labels_of(found.splits["train"]).tolist() == [0, 1, 0, 2]


def run_script(name, folder):
    manual = (Path(data.__file__).parents[1] / "README.md").read_text()
    [script] = re.findall(rf"```python\n# {name}\n(.*?)```", manual, re.DOTALL)
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)


def test_the_manuals_script_for_a_list_of_identities(tmp_path):
    for number in range(6):
        write_face(tmp_path / f"img_align_celeba/{number:06}.jpg", number)
    (tmp_path / "identity_CelebA.txt").write_text("".join(f"{n:06}.jpg {n % 3 + 9}\n" for n in range(6)))
    with pytest.raises(UserError, match=r"(?s)identity_CelebA\.txt.*Other layouts"):
        data.load(config_for(tmp_path))
    run_script("identities.py", tmp_path)
    found = data.load(config_for(tmp_path, table="labels.csv"))
    assert labels_of(found.splits["train"]).tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize(
    ("script", "lists"),
    [
        ("numbered.py", {"pairs.txt": "0 1 1\n0 2 0\n"}),
        (
            "cfp.py",
            {
                "Protocol/Split/FP/01/same.txt": "1,1\n",
                "Protocol/Split/FP/01/diff.txt": "1,2\n",
                "Protocol/Pair_list_F.txt": "1 ../0.jpg\n",
                "Protocol/Pair_list_P.txt": "1 ../1.jpg\n2 ../2.jpg\n",
            },
        ),
    ],
)
def test_the_manuals_scripts_for_other_pair_lists(tmp_path, script, lists):
    for number in range(3):
        write_face(tmp_path / f"{number}.jpg", number)
    for name, text in lists.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in lists:
        with pytest.raises(UserError, match=f"(?s){name}.*Other layouts"):
            data.load(config_for(tmp_path, test_pairs=(name,)), {})
    run_script(script, tmp_path)
    source = data.load(config_for(tmp_path, test_pairs=("converted_pairs",)), {}).splits["test"]
    pairs, same = source.pairs["converted_pairs"]
    stems = np.array([file.stem for file in files_of(source)])
    assert (stems[pairs].tolist(), same.tolist()) == ([["0", "1"], ["0", "2"]], [1, 0])


@pytest.mark.parametrize(
    ("names", "level"), [(["train_images", "test_images"], 1), (["a/train", "a/test", "b/train"], 2)]
)
def test_split_folders_are_no_identities(tmp_path, names, level):
    with pytest.raises(UserError, match="no training faces"):
        data.load(config_for(write_people(tmp_path, names), label_level=level))


def test_folders_without_images_are_no_people(tmp_path):
    (tmp_path / "Anno").mkdir()
    write_people(tmp_path, ["img_align"])
    with pytest.raises(UserError, match="no training faces"):
        data.load(config_for(tmp_path))
    write_people(tmp_path, ["someone"])
    assert data.load(config_for(tmp_path)).spec["identities"] == 2


def test_bupt_is_trained_on_and_rfw_beside_it_is_scored(tmp_path):
    write_people(tmp_path / "train", [f"{group}/{name}{group}" for group in "AB" for name in SIX], seed=9)
    found = data.load(config_for(write_rfw(tmp_path), label_level=2, holdout=0.1))
    assert (found.spec["identities"], found.spec["examples"]) == (12, 36)
    assert list(found.splits["test"].pairs) == ["African", "Asian"]
    assert not found.passed_over


def test_whatever_a_record_file_leaves_unread_is_named(tmp_path):
    recordio.write(tmp_path / "train.rec", [(key, [key], PNG) for key in range(4)])
    recordio.write(tmp_path / "val.rec", [(0, [0], PNG)])
    (tmp_path / "lfw.bin").touch()
    found = data.load(config_for(tmp_path))
    assert found.spec["examples"] == 4
    assert found.passed_over == {
        "record files": [str(tmp_path / "val.rec")],
        "pair files": [str(tmp_path / "lfw.bin")],
    }
    with pytest.raises(UserError, match=r"data\.train_folds and data\.min_images"):
        data.load(config_for(tmp_path, train_folds=(1,)))
    index = tmp_path / "train.idx"
    index.write_text("\n".join(index.read_text().splitlines()[:3]))
    with pytest.raises(UserError, match="more images than its index"):
        data.load(config_for(tmp_path))


def test_of_many_labels_a_key_picks_the_identity(tmp_path):
    recordio.write(tmp_path / "train.rec", [(key, [key % 2, 30, key], PNG) for key in range(4)])
    with pytest.raises(UserError, match=r"data\.record_label"):
        data.load(config_for(tmp_path))
    assert labels_of(data.load(config_for(tmp_path, record_label=3)).splits["train"]).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("label", "message"),
    [(0.5, "0.5, which is not a whole"), (np.nan, "nan, which"), (-1, "-1, outside"), (2**25, "above 2²⁴")],
)
def test_a_records_label_is_a_whole_number_from_zero(tmp_path, label, message):
    recordio.write(tmp_path / "train.rec", [(0, [0], PNG), (1, [1], PNG), (2, [label], PNG)])
    with pytest.raises(UserError, match=message):
        data.load(config_for(tmp_path))
