"""One synthetic set, saved in each layout that people have, is read as itself or refused with a reason."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from core.data.images import decode_image
from core.errors import UserError
from projects.classification.main import PROJECT
from tests.helpers import read_json
from tests.projects.classification.writers import (
    EXAMPLES,
    LAYOUTS,
    QUICK,
    examples_of,
    flat_imagenet,
    in_archives,
    load,
    numbered_examples,
    only,
    read_back,
    tiny_imagenet,
    write_images,
    write_picture,
    write_table,
)


def dataset_of(layout):
    return "imagenet" if "imagenet" in layout else "folder"


NAMES = ["ant", "Bee", "n01", "grün", "7", "10", "x.y", "=sum", "<b>", "猫", "train", "bullet_train"]


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=6)
@given(st.lists(st.sampled_from(NAMES), min_size=2, max_size=4, unique=True), st.data())
def test_a_generated_set_reads_back_the_same(layout, classes, data):
    if "train" in classes:  # A class that is named like a split needs others beside it.
        classes = ["owl", "yak", *classes]
        if "class, split" in layout:
            classes.remove("train")
    more_labels = st.lists(st.sampled_from(classes), max_size=3)
    examples = numbered_examples(classes + data.draw(more_labels), classes[:2] + data.draw(more_labels))
    with tempfile.TemporaryDirectory() as folder:
        LAYOUTS[layout](Path(folder), examples)
        assert read_back(load(folder, dataset=dataset_of(layout))) == examples


@pytest.mark.parametrize("layout", LAYOUTS)
def test_predictions_on_the_test_files_reproduce_the_evaluation(cli, tmp_path, layout):
    LAYOUTS[layout](tmp_path / "data", EXAMPLES)
    flags = (f"--config.data.dataset={dataset_of(layout)}", "--config.data.eval_zoom=1.3")
    cli(PROJECT, *QUICK, *flags, "--config.train.epochs=1", "--workdir=run")
    write_images(tmp_path / "files", only("test", EXAMPLES), "{label}.png")
    given_as = next((tmp_path / "data").glob("test.[zt]*"), "files")
    lines = cli(PROJECT, "--workdir=run", "--mode=predict", f"--input={given_as}").lines
    losses = []
    for line, example in zip(lines, only("test", EXAMPLES), strict=True):
        probabilities = {entry["label"]: entry["probability"] for entry in line["top5"]}
        losses.append(-np.log(probabilities[example.label]))
    loss = np.mean(losses)
    assert loss == pytest.approx(read_json(tmp_path / "run/summary.json")["metrics"]["test/loss"], rel=1e-6)


def test_a_competitions_unlabelled_test_images_are_passed_over(tmp_path):
    examples = examples_of(["0", "1", "2"], train=4)
    write_images(tmp_path, examples, "{split}_images/{number}.jpg")
    write_table(tmp_path / "train.csv", only("train", examples), "id,age,label\n", "{number}.jpg,3,{label}")
    for header, row in (("id\n", "{number}.jpg"), ("id,age\n", "{number}.jpg,1")):
        write_table(tmp_path / "test.csv", only("test", examples), header, row)
        data = load(tmp_path)
        assert data.spec["classes"] == ["0", "1", "2"] and list(data.splits) == ["train", "val"]
        assert [x._replace(split="train") for x in read_back(data)] == only("train", examples)
        assert [len(names) for names in data.passed_over.values()] == [3]


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "test1"),
        ("train", "test"),
        ("train_images", "test_images", "extra"),
        ("set/Training", "set/Validation"),
        ("images/train2017", "images/val2017"),
        ("train/cat", "train/dog", "train/val"),
        ("train/cat", "train/dog/test", "val/cat"),
        ("cat/camera/train", "cat/camera/test", "cat/web", "dog/web"),
    ],
)
def test_folders_named_like_splits_are_never_taken_for_classes(tmp_path, folders):
    for folder in folders:
        write_picture(tmp_path / folder / "cat.1.jpg")
    with pytest.raises(UserError, match="labels are missing"):
        load(tmp_path)


@pytest.mark.parametrize("classes", [["bus", "train"], ["bullet_train", "test_tube", "tiger"]])
def test_classes_that_may_be_splits_get_a_warning_that_a_key_settles(tmp_path, caplog, classes):
    write_images(tmp_path, examples_of(classes), "{label}/{number}.png")
    assert load(tmp_path).spec["classes"] == classes
    assert "data.any_class_name" in caplog.text
    caplog.clear()
    load(tmp_path, any_class_name=True)
    assert "data.any_class_name" not in caplog.text


def test_that_key_also_allows_a_class_called_test(tmp_path):
    write_images(tmp_path, examples_of(["control", "test"]), "{label}/{number}.png")
    with pytest.raises(UserError, match=r"data\.any_class_name"):
        load(tmp_path)
    assert load(tmp_path, any_class_name=True).spec["classes"] == ["control", "test"]


def test_groups_of_classes_get_a_warning_that_names_the_level(tmp_path, caplog):
    for group, members in (("insects", ("ant", "bee")), ("pets", ("cat",))):
        own = [example for example in EXAMPLES if example.label in members]
        write_images(tmp_path / "a", own, f"{{split}}/{group}/{{label}}/{{number}}.png")
        write_images(tmp_path / "b", own, f"{group}/{{split}}/{{label}}/{{number}}.png")
    assert load(tmp_path / "a").spec["classes"] == ["insects", "pets"]
    assert "data.label_level=2" in caplog.text
    with pytest.raises(UserError, match="several data sets"):
        load(tmp_path / "b")
    for name in "ab":
        assert read_back(load(tmp_path / name, label_level=2)) == EXAMPLES


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_archives_keep_a_class_that_is_named_like_their_split(tmp_path, form):
    examples = examples_of(["bus", "test_tube", "train"])
    in_archives("{label}/{number}.png", form)(tmp_path, examples)
    assert read_back(load(tmp_path)) == examples


def test_a_loop_of_links_is_neither_a_class_nor_followed(tmp_path):
    write_images(tmp_path / "set", EXAMPLES, "{split}/{label}/{number}.png")
    for link, target in (("again", "."), ("set/train/all", ".."), ("set/test/ant/up", "../..")):
        (tmp_path / link).symlink_to(target)
    assert read_back(load(tmp_path)) == EXAMPLES


def test_tiny_imagenets_val_validates_and_its_test_is_passed_over(tmp_path):
    tiny_imagenet(tmp_path, EXAMPLES)
    data = load(tmp_path)
    assert read_back(data) == [x._replace(split=x.split.replace("test", "val")) for x in EXAMPLES]
    assert [Path(x).name for x in data.passed_over["test images without a class folder"]] == ["test_0.JPEG"]
    (tmp_path / "val/val_annotations.txt").unlink()
    with pytest.raises(UserError, match="labels are missing"):
        load(tmp_path)


def test_imagenets_flat_val_alone_scores_weights_that_number_their_classes(tmp_path, caplog):
    flat_imagenet(tmp_path, only("test", EXAMPLES))
    data = load(tmp_path, {"classes": ["0", "1", "2"]}, dataset="imagenet")
    assert data.spec["classes"] == ["ant", "bee", "cat"]
    assert read_back(data) == only("test", EXAMPLES)
    assert "The weights only number their classes" in caplog.text


@pytest.mark.parametrize("stray", ["1.png", "train/1.png", "train/images/1.png", "test/images/cat/1.dcm"])
def test_a_stray_file_is_counted_at_any_level(tmp_path, stray):
    write_images(tmp_path, EXAMPLES, "{split}/images/{label}/{number}.png")
    write_picture(tmp_path / stray)
    data = load(tmp_path)
    assert list(data.passed_over.values()) == [[str(tmp_path / stray)]]
    assert read_back(data) == EXAMPLES


def test_labels_that_look_missing_or_alike_get_a_warning(tmp_path, caplog):
    examples = examples_of(["1", "1.0", "Cat", "NaN", "cat"])
    LAYOUTS["a split column"](tmp_path, examples)
    load(tmp_path)
    assert "The classes include NaN" in caplog.text and "1 and 1.0, Cat and cat" in caplog.text


def test_a_phones_heic_pictures_are_read_upright(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    stored = np.zeros((64, 96, 3), np.uint8)
    stored[:, :48] = (200, 40, 40)
    exif = Image.Exif()
    exif[0x0112] = 6  # A viewer turns it a quarter clockwise.
    for name in ("a/IMG_1.HEIC", "a/IMG_2.heic", "b/IMG_3.heif", "b/IMG_4.HEIC"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pillow_heif.from_bytes("RGB", (96, 64), stored.tobytes()).save(tmp_path / name, exif=exif.tobytes())
    decoded = decode_image(tmp_path / "a/IMG_1.HEIC").permute(1, 2, 0).numpy().astype(int)
    assert np.abs(decoded - np.rot90(stored, -1)).mean() < 3
    data = load(tmp_path)
    assert sum(map(len, data.splits.values())) == 4 and not data.passed_over


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (("train/images", "train/masks", "test/images", "test/masks"), "images and their annotations"),
        (("sick", "well", "cells/sick", "cells/well"), "a second copy of the data set"),
    ],
)
def test_folders_that_are_plainly_not_classes_are_refused(tmp_path, folders, message):
    for folder in folders:
        write_picture(tmp_path / folder / "1.png")
        write_picture(tmp_path / folder / "2.png")
    with pytest.raises(UserError, match=message):
        load(tmp_path)
    assert len(load(tmp_path, any_class_name=True).spec["classes"]) > 1


def test_numbered_parts_without_their_table_get_a_warning(tmp_path, caplog):
    LAYOUTS["numbered parts"](tmp_path, EXAMPLES)
    (tmp_path / "metadata.csv").unlink()
    load(tmp_path)
    assert "look like parts of one set" in caplog.text


def test_a_table_that_contradicts_the_folders_needs_a_key(tmp_path):
    for example in EXAMPLES:
        write_picture(tmp_path / f"images/patient{example.number % 2}/{example.number}.png", example.number)
    write_table(tmp_path / "labels.csv", EXAMPLES, "file,label,split\n", "{number},{label},{split}")
    with pytest.raises(UserError, match=r"data\.table=labels\.csv.*data\.label_level=1"):
        load(tmp_path)
    assert read_back(load(tmp_path, table="labels.csv")) == EXAMPLES
    assert read_back(load(tmp_path, label_columns="label")) == EXAMPLES
    assert load(tmp_path, label_level=1).spec["classes"] == ["patient0", "patient1"]


def test_a_table_that_only_renames_the_class_folders_is_mentioned(tmp_path, caplog):
    write_images(tmp_path, EXAMPLES, "{split}/{label}/{number}.png")
    write_table(tmp_path / "labels.csv", EXAMPLES, "file,label\n", "{number},the_{label}")
    assert read_back(load(tmp_path)) == EXAMPLES
    assert "To use labels.csv instead, set data.table" in caplog.text
