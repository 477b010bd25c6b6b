"""One synthetic set, saved in each layout that people have, is read as itself or refused with a reason."""

import json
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


@pytest.mark.parametrize("classes", [["bus", "car", "train"], ["bullet_train", "test_tube", "tiger"]])
def test_classes_that_only_sound_like_splits_are_classes(tmp_path, classes):
    write_images(tmp_path, examples_of(classes), "{label}/{number}.png")
    assert load(tmp_path).spec["classes"] == classes


@pytest.mark.parametrize(
    "classes",
    [
        ["control", "test"],
        ["extra", "train"],
        ["part_1", "part_2"],
        ["patient1", "patient2"],
        ["a", "unknown"],
    ],
)
def test_names_that_may_be_no_classes_need_a_key(tmp_path, classes):
    write_images(tmp_path, examples_of(classes), "{label}/{number}.png")
    with pytest.raises(UserError, match=r"data\.any_class_name"):
        load(tmp_path)
    assert load(tmp_path, any_class_name=True).spec["classes"] == classes


def test_sites_around_the_classes_need_the_level(tmp_path):
    for group, members in (("insects", ("ant", "bee")), ("pets", ("cat",))):
        own = [example for example in EXAMPLES if example.label in members]
        write_images(tmp_path / "a", own, f"{{split}}/{group}/{{label}}/{{number}}.png")
        write_images(tmp_path / "b", own, f"{group}/{{split}}/{{label}}/{{number}}.png")
    with pytest.raises(UserError, match=r"data\.label_level=2"):
        load(tmp_path / "a")
    assert load(tmp_path / "a", label_level=1).spec["classes"] == ["insects", "pets"]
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
    assert [Path(x).name for names in data.passed_over.values() for x in names] == ["test_0.JPEG"]
    (tmp_path / "val/val_annotations.txt").unlink()
    with pytest.raises(UserError, match="labels are missing"):
        load(tmp_path)


def test_imagenets_flat_val_alone_scores_weights_that_number_their_classes(tmp_path):
    flat_imagenet(tmp_path, only("test", EXAMPLES))
    data = load(tmp_path, {"classes": ["0", "1", "2"]}, dataset="imagenet")
    assert data.spec["classes"] == ["ant", "bee", "cat"]
    assert read_back(data) == only("test", EXAMPLES)


def test_other_weights_that_number_their_classes_need_the_order(tmp_path):
    write_images(tmp_path, only("test", EXAMPLES), "{label}/{number}.png")
    numbered = {"classes": ["0", "1", "2"]}
    with pytest.raises(UserError, match=r"data\.class_order"):
        load(tmp_path, numbered)
    for order, labels in (("sorted", [0, 1, 2]), ("cat,ant,bee", [1, 2, 0])):
        assert load(tmp_path, numbered, class_order=order).splits["test"].labels.tolist() == labels


@pytest.mark.parametrize("stray", ["1.png", "train/1.png", "train/images/1.png", "test/images/cat/1.dcm"])
def test_a_stray_file_is_counted_at_any_level(tmp_path, stray):
    write_images(tmp_path, EXAMPLES, "{split}/images/{label}/{number}.png")
    write_picture(tmp_path / stray)
    data = load(tmp_path)
    assert list(data.passed_over.values()) == [[str(tmp_path / stray)]]
    assert read_back(data) == EXAMPLES


@pytest.mark.parametrize("layout", ["a split column", "split, class"])
def test_one_class_in_two_spellings_is_one_or_needs_a_key(tmp_path, layout):
    LAYOUTS[layout](tmp_path / "same", examples_of(["1", "1.0", "red fox", "red\xa0fox"]))
    assert load(tmp_path / "same").spec["classes"] == ["1", "red fox"]
    LAYOUTS[layout](tmp_path / "alike", examples_of(["Cat", "cat", "dog"]))
    with pytest.raises(UserError, match=r"Cat and cat.\n.*data\.label_spelling"):
        load(tmp_path / "alike")
    assert load(tmp_path / "alike", label_spelling="merge").spec["class_counts"] == [4, 2]
    assert load(tmp_path / "alike", label_spelling="keep").spec["classes"] == ["Cat", "cat", "dog"]


@pytest.mark.parametrize(
    ("layout", "label"), [("a split column", "ant"), ("a split column", "-1"), ("split, class", "unknown")]
)
def test_a_split_whose_labels_are_withheld_is_not_scored(tmp_path, layout, label):
    LAYOUTS[layout](tmp_path, [x._replace(label=label) if x.split == "test" else x for x in EXAMPLES])
    data = load(tmp_path)
    assert list(data.splits) == ["train", "val"] and data.spec["classes"] == ["ant", "bee", "cat"]
    assert [len(names) for names in data.passed_over.values()] == [3]


def test_a_phones_heic_pictures_are_read_upright(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    stored = np.zeros((64, 96, 3), np.uint8)
    stored[:, :48] = (200, 40, 40)
    exif = Image.Exif()
    exif[0x0112] = 6  # A viewer turns it a quarter clockwise.
    for number, name in enumerate(("a/IMG_1.HEIC", "a/IMG_2.heic", "b/IMG_3.heif", "b/IMG_4.HEIC")):
        exif[0x010E] = f"Picture {number}"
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
    for number, folder in enumerate(folders):
        write_picture(tmp_path / folder / "1.png", number)
        write_picture(tmp_path / folder / "2.png", 10 + number)
    with pytest.raises(UserError, match=message):
        load(tmp_path)
    assert len(load(tmp_path, any_class_name=True).spec["classes"]) > 1


def test_a_table_that_contradicts_the_folders_needs_a_key(tmp_path):
    for example in EXAMPLES:
        write_picture(tmp_path / f"images/{'ab'[example.number % 2]}/{example.number}.png", example.number)
    write_table(tmp_path / "labels.csv", EXAMPLES, "file,label,split\n", "{number},{label},{split}")
    with pytest.raises(UserError, match=r"data\.table=labels\.csv.*data\.label_level=1"):
        load(tmp_path)
    assert read_back(load(tmp_path, table="labels.csv")) == EXAMPLES
    assert read_back(load(tmp_path, label_columns="label")) == EXAMPLES
    by_folder = load(tmp_path, label_level=1)
    assert read_back(by_folder) == [x._replace(label="ab"[x.number % 2]) for x in EXAMPLES]


def test_a_table_that_only_renames_the_class_folders_changes_nothing(tmp_path):
    write_images(tmp_path, EXAMPLES, "{split}/{label}/{number}.png")
    write_table(tmp_path / "labels.csv", EXAMPLES, "file,label\n", "{number},the_{label}")
    assert read_back(load(tmp_path)) == EXAMPLES


SIDE_FILES = {
    "a list of test files": {"meta/held.txt": "ant/0\nbee/1\n"},
    "a list that is named for a split": {"train_test_split.txt": "1 0\n2 1\n"},
    "a table with other headings": {"truth.csv": "photo,truth\n0.png,bee\n1.png,ant\n"},
    "a table of test files": {"test.csv": "file,label\n0.png,ant\n"},
    "sidecars": {"ant/0.json": '{"label": "bee"}', "bee/1.json": '{"label": "ant"}'},
    "a workbook": {"labels.xlsx": "PK"},
}


@pytest.mark.parametrize("kind", SIDE_FILES)
def test_files_that_may_have_the_real_labels_or_splits_are_not_passed_over(tmp_path, kind):
    write_images(tmp_path, EXAMPLES, "images/{label}/{number}.png")
    (tmp_path / "classes.txt").write_text("1 ant\n2 bee\n3 cat\n")
    (tmp_path / "README.txt").write_text("See 0.png and 1.png for examples of the test split.")
    assert load(tmp_path).spec["classes"] == ["ant", "bee", "cat"]
    for name, text in SIDE_FILES[kind].items():
        path = tmp_path / ("images" if kind == "sidecars" else "") / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    with pytest.raises(UserError, match=rf"{path.name}.*\n.*data\.ignore='\*{path.suffix}'"):
        load(tmp_path)
    assert load(tmp_path, ignore=f"*{path.suffix}").spec["classes"] == ["ant", "bee", "cat"]


def test_labelled_examples_in_no_split_and_a_class_without_examples_are_refused(tmp_path):
    write_images(tmp_path, EXAMPLES, "{split}/{label}/{number}.png")
    write_picture(tmp_path / "extra/ant/1.png")
    with pytest.raises(UserError, match=r"data\.ignore=extra"):
        load(tmp_path)
    write_picture(tmp_path / "train/doe/1.dcm")
    with pytest.raises(UserError, match=r"data\.ignore=doe"):
        load(tmp_path, ignore="extra")
    assert read_back(load(tmp_path, ignore="extra,doe")) == EXAMPLES


@pytest.mark.parametrize("names", [None, ["cat", "bee", "ant"]])
def test_the_hubs_parquet_files(tmp_path, names):
    import pyarrow.parquet

    write_images(tmp_path / "listed", EXAMPLES, "{split}/{number}.png")
    (tmp_path / "embedded/data").mkdir(parents=True)
    for split in ("train", "test"):
        listed, embedded = [], []
        for example in only(split, EXAMPLES):
            file = tmp_path / f"listed/{split}/{example.number}.png"
            listed.append({"file_name": file.name, "label": example.label})
            label = names.index(example.label) if names else example.label
            embedded.append({"image": {"bytes": file.read_bytes(), "path": None}, "label": label})
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(listed), file.with_name("metadata.parquet"))
        features = {"label": {"names": names, "_type": "ClassLabel"}} if names else {}
        table = pyarrow.Table.from_pylist(
            embedded, metadata={"huggingface": json.dumps({"info": {"features": features}})}
        )
        pyarrow.parquet.write_table(table, tmp_path / f"embedded/data/{split}-00000-of-00001.parquet")
    assert read_back(load(tmp_path / "listed")) == read_back(load(tmp_path / "embedded")) == EXAMPLES
