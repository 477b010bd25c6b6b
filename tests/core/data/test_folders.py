import unicodedata

import pytest

from core import datasets
from core.config import base_config, extended
from core.data import Screen
from core.data.folders import descend, find_splits, subfolders, unwrapped, walk
from core.data.images import IMAGE_SUFFIXES
from core.errors import UserError


def read(root, known=()):
    config = extended(base_config(), **datasets.options())
    return datasets.read_manifest(config.data, root, IMAGE_SUFFIXES, Screen(config), known)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_walk_is_sorted_follows_links_and_skips_clutter(tmp_path):
    touch(
        tmp_path,
        "in/b/é 1.JPG",
        "in/a.png",
        "in/._a.png",
        "in/Thumbs.db",
        "in/.cache/c.png",
        "in/__MACOSX/a.png",
        "out/z.tif",
    )
    (tmp_path / "in/link").symlink_to(tmp_path / "out")
    (tmp_path / "in/b/loop").symlink_to(tmp_path / "in")
    assert list(walk(tmp_path / "in", IMAGE_SUFFIXES)) == ["a.png", "b/é 1.JPG", "link/z.tif"]


def test_links_that_lead_in_a_circle_end_every_descent(tmp_path):
    touch(tmp_path, "a/1.png", "b/2.png")
    (tmp_path / "a/to b").symlink_to("../b")
    (tmp_path / "b/to a").symlink_to("../a")
    (tmp_path / "here").symlink_to(".")
    assert subfolders(tmp_path) == ["a", "b"]
    assert list(walk(tmp_path / "a", IMAGE_SUFFIXES)) == ["1.png", "to b/2.png"]
    assert unwrapped(tmp_path / "a", bool) == [tmp_path / "a", tmp_path / "a/to b"]


def test_splits_by_their_usual_names_even_one_level_down(tmp_path):
    touch(tmp_path, "set/Train/a/1.png", "set/valid/a/1.png", "notes/todo.txt")
    assert find_splits(descend(tmp_path, find_splits)) == {
        "train": tmp_path / "set/Train",
        "val": tmp_path / "set/valid",
    }


def test_a_missing_class_shifts_no_label_and_an_unknown_one_is_refused(tmp_path):
    touch(tmp_path, "a/1.png", "c/1.png", "c/2.png")
    manifest = read(tmp_path, ["a", "b", "c"])
    assert manifest.labels.tolist() == [0, 2, 2]
    assert manifest.files[2] == tmp_path / "c/2.png"
    with pytest.raises(UserError, match="'c' is not among the training classes"):
        read(tmp_path, ["a", "b"])


def test_two_data_sets_under_one_root_are_not_taken_for_classes(tmp_path):
    touch(tmp_path, "one/train/a/1.png", "two/train/a/1.png")
    with pytest.raises(UserError, match="several data sets: one, two"):
        descend(tmp_path, find_splits)


def test_a_class_is_the_same_however_its_accents_are_stored(tmp_path):
    touch(tmp_path, unicodedata.normalize("NFD", "café/1.png"))
    assert read(tmp_path, ["bar", "café"]).labels.tolist() == [1]


def test_a_class_may_be_called_train(tmp_path):
    touch(tmp_path, "train/bus/1.png", "train/train/1.png", "test/train/1.png")
    parts = read(tmp_path).by_split()
    assert {name: part.labels.tolist() for name, part in parts.items()} == {"train": [0, 1], "test": [1]}


@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        ("training_set", "test_set", "test"),
        ("seg_train/seg_train", "seg_test/seg_test", "test"),
        ("trainset", "eval", "val"),
    ],
)
def test_splits_as_downloads_name_them(tmp_path, train, other, split):
    names = [f"{folder}/{label}/1.png" for folder in (train, other) for label in "ab"]
    touch(tmp_path, *(names))
    assert find_splits(tmp_path) == {"train": tmp_path / train, split: tmp_path / other}
    manifest = read(tmp_path)
    assert (list(manifest.by_split()), manifest.classes) == (["train", split], ["a", "b"])


def test_classes_that_only_mention_a_split_stay_classes(tmp_path):
    names = ["bullet_train/1.png", "test_tube/1.png", "tiger/1.png"]
    touch(tmp_path, *(names))
    assert find_splits(tmp_path) == {}
    assert read(tmp_path).classes == ["bullet_train", "test_tube", "tiger"]
