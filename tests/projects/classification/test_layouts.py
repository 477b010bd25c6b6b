"""One synthetic set, saved in each layout that people have, is read as itself or refused with a reason."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from core.config import apply_override
from core.data.images import decode_image
from core.errors import UserError
from core.launch.recipes import load_config
from projects.classification.main import PROJECT
from tests.helpers import read_json

QUICK = (
    "--config=folder",
    "--config.model.name=convnet",
    "--config.model.depth_multiplier=0.25",
    "--config.data.workers=0",
    "--config.data.root=data",
    "--config.train.epochs=1",
)


class Example(NamedTuple):
    """An image, whose top half has its `number` as the grey level."""

    split: str
    label: str
    number: int


def examples_of(classes, train=2, scored=1):
    places = [("train", name) for name in classes * train] + [("test", name) for name in classes * scored]
    return [Example(split, label, number) for number, (split, label) in enumerate(places)]


EXAMPLES = examples_of(["ant", "bee", "cat"])


def picture(path, number=255):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.full((12, 16, 3), number, np.uint8)
    pixels[8:] = np.random.default_rng(number).integers(256, size=(4, 16, 3))
    Image.fromarray(pixels).save(path, "PNG")


def images(root, examples, pattern):
    for example in examples:
        picture(root / pattern.format(**example._asdict()), example.number)


def table(path, examples, header, pattern):
    path.write_text(header + "".join(f"{pattern.format(**x._asdict())}\n" for x in examples))


def only(split, examples):
    return [example for example in examples if example.split == split]


def in_folders(pattern):
    return lambda root, examples: images(root, examples, pattern)


def in_archives(pattern, form):
    """An archive for each split, with paths of this pattern."""

    def write(root, examples):
        for split in ("train", "test"):
            images(root / split, only(split, examples), pattern)
            shutil.make_archive(root / split, form, root / split)
            shutil.rmtree(root / split)

    return write


def with_a_table(image_pattern, header, row_pattern):
    def write(root, examples):
        images(root, examples, image_pattern)
        table(root / "labels.csv", examples, header, row_pattern)

    return write


def with_a_table_for_each_split(image_pattern, name):
    def write(root, examples):
        images(root, examples, image_pattern)
        for split in ("train", "test"):
            table(root / name.format(split), only(split, examples), "id,label\n", "{number}.png,{label}")

    return write


def flat_archives_with_tables(root, examples):
    in_archives("{split}/{number}.png", "zip")(root, examples)
    for split in ("train", "test"):
        table(root / f"{split}.csv", only(split, examples), "id,label\n", "{number},{label}")


def flat_test_beside_class_folders(root, examples):
    images(root, only("train", examples), "Train/{label}/{number}.png")
    images(root, only("test", examples), "Test/{number}.png")
    table(root / "Test.csv", only("test", examples), "ClassId,Path\n", "{label},Test/{number}.png")


def with_a_flag(root, examples):
    images(root, examples, "images/{number}.png")
    rows = [f"{x.number}.png,{x.label},{x.split == 'test'}" for x in examples]
    (root / "labels.csv").write_text("\n".join(["path,label,is_test", *rows]))


def tiny_imagenet(root, examples):
    images(root, only("train", examples), "train/{label}/images/{label}_{number}.JPEG")
    images(root, only("test", examples), "val/images/val_{number}.JPEG")
    picture(root / "test/images/test_0.JPEG")
    row = "val_{number}.JPEG\t{label}\t0\t0\t9\t9"
    table(root / "val/val_annotations.txt", only("test", examples), "", row)
    for label in {example.label for example in examples}:
        (root / f"train/{label}/{label}_boxes.txt").write_text(f"{label}_0.JPEG\t0\t0\t9\t9\n")


def flat_imagenet(root, examples, inner="."):
    images(root / inner, only("train", examples), "train/{label}/{number}.JPEG")
    images(root / inner, only("test", examples), "val/val_{number:08d}.JPEG")
    header = "ImageId,PredictionString\n"
    table(root / "LOC_val_solution.csv", only("test", examples), header, "val_{number:08d},{label} 0 0 9 9 ")


def kaggles_imagenet(root, examples):
    flat_imagenet(root, examples, "ILSVRC/Data/CLS-LOC")
    picture(root / "ILSVRC/Data/CLS-LOC/test/test_0.JPEG")
    (root / "ILSVRC/Annotations/CLS-LOC/train/ant").mkdir(parents=True)
    (root / "LOC_train_solution.csv").write_text("ImageId,PredictionString\n0,ant 0 0 9 9\n")


LAYOUTS = {
    "split, class": in_folders("{split}/{label}/{number}.png"),
    "class, split": in_folders("{label}/{split}/{number}.png"),
    "wrapped class, split": in_folders("set/{label}/{split}_images/{number}.png"),
    "doubled": in_folders("seg_{split}/seg_{split}/{label}/{number}.png"),
    "wrapped splits": in_folders("{split}/images/{label}/{number}.png"),
    "zip files": in_archives("{label}/{number}.png", "zip"),
    "zip files that name their split": in_archives("{split}/{label}/{number}.png", "zip"),
    "tar files with one wrapper": in_archives("data/{label}/{number}.png", "gztar"),
    "flat zip files": flat_archives_with_tables,
    "a split column": with_a_table("images/{number}.png", "file,label,split\n", "{number},{label},{split}"),
    "a usage column": with_a_table("images/{number}.png", "file,kind,Usage\n", "{number},{label},{split}"),
    "a flag for the split": with_a_flag,
    "one table, split folders": with_a_table("{split}/{number}.png", "id,label\n", "{number},{label}"),
    "a table for each split": with_a_table_for_each_split("{split}_images/{number}.png", "{}.csv"),
    "a table in each split": with_a_table_for_each_split("{split}/{number}.png", "{}/metadata.csv"),
    "a flat test beside classes": flat_test_beside_class_folders,
    "tiny imagenet": tiny_imagenet,
    "flat imagenet": flat_imagenet,
    "kaggle's imagenet": kaggles_imagenet,
}


def load(root, spec=None, **options):
    config = load_config(PROJECT, "folder")
    for key, value in {"root": root, **options}.items():
        apply_override(config, f"data.{key}", str(value))
    return PROJECT.load_data(config, spec)


def read_back(data):
    """The examples, by their pixels and labels."""
    found = []
    for split, source in data.splits.items():
        batch = source.read(np.arange(len(source)), None)
        for image, label in zip(batch["image"], batch["label"], strict=True):
            found.append(Example(split, data.spec["classes"][label], int(image[0, 0, 0])))
    return sorted(found, key=lambda example: example.number)


def dataset_of(layout):
    return "imagenet" if "imagenet" in layout else "folder"


NAMES = ["ant", "Bee", "n01", "grün", "7", "10", "x.y", "=sum", "<b>", "猫", "train", "bullet_train"]


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(NAMES), min_size=2, max_size=4, unique=True), st.data())
def test_a_generated_set_reads_back_the_same(layout, classes, data):
    if "class, split" in layout or "train" in classes:  # Folders named for a split need others beside them.
        classes = [
            "owl",
            "yak",
            *(name for name in classes if "class, split" not in layout or name != "train"),
        ]
    extra = data.draw(st.lists(st.sampled_from(classes), max_size=3))
    scored = data.draw(st.lists(st.sampled_from(classes), max_size=3))
    places = [("train", x) for x in classes + extra] + [("test", x) for x in classes[:2] + scored]
    examples = [Example(*place, number) for number, place in enumerate(places)]
    with tempfile.TemporaryDirectory() as folder:
        LAYOUTS[layout](Path(folder), examples)
        assert read_back(load(folder, dataset=dataset_of(layout))) == examples


@pytest.mark.parametrize("layout", LAYOUTS)
def test_predictions_on_the_test_files_reproduce_the_evaluation(cli, tmp_path, layout):
    LAYOUTS[layout](tmp_path / "data", EXAMPLES)
    flags = (f"--config.data.dataset={dataset_of(layout)}", "--config.data.eval_zoom=1.3")
    cli(PROJECT, *QUICK, *flags, "--workdir=run")
    images(tmp_path / "files", only("test", EXAMPLES), "{label}.png")
    given_as = next((tmp_path / "data").glob("test.[zt]*"), "files")
    lines = cli(PROJECT, "--workdir=run", "--mode=predict", f"--input={given_as}").lines
    truth = [example.label for example in only("test", EXAMPLES)]
    chances = [{x["label"]: x["probability"] for x in line["top5"]} for line in lines]
    loss = -np.mean([np.log(chance[label]) for chance, label in zip(chances, truth, strict=True)])
    assert loss == pytest.approx(read_json(tmp_path / "run/summary.json")["metrics"]["test/loss"], rel=1e-6)


def test_a_competitions_unlabelled_test_images_are_passed_over(tmp_path):
    examples = examples_of(["0", "1", "2"], train=4)
    images(tmp_path, examples, "{split}_images/{number}.jpg")
    table(tmp_path / "train.csv", only("train", examples), "id,age,label\n", "{number}.jpg,3,{label}")
    for header, row in (("id\n", "{number}.jpg"), ("id,age\n", "{number}.jpg,1")):
        table(tmp_path / "test.csv", only("test", examples), header, row)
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
        picture(tmp_path / folder / "cat.1.jpg")
    with pytest.raises(UserError, match="labels are missing"):
        load(tmp_path)


@pytest.mark.parametrize("classes", [["bus", "train"], ["bullet_train", "test_tube", "tiger"]])
def test_classes_that_may_be_splits_get_a_warning_that_a_key_settles(tmp_path, caplog, classes):
    images(tmp_path, examples_of(classes), "{label}/{number}.png")
    assert load(tmp_path).spec["classes"] == classes
    assert "data.any_class_name" in caplog.text
    caplog.clear()
    load(tmp_path, any_class_name=True)
    assert "data.any_class_name" not in caplog.text


def test_that_key_also_allows_a_class_called_test(tmp_path):
    images(tmp_path, examples_of(["control", "test"]), "{label}/{number}.png")
    with pytest.raises(UserError, match=r"data\.any_class_name"):
        load(tmp_path)
    assert load(tmp_path, any_class_name=True).spec["classes"] == ["control", "test"]


def test_groups_of_classes_get_a_warning_that_names_the_level(tmp_path, caplog):
    for group, members in (("insects", ("ant", "bee")), ("pets", ("cat",))):
        own = [example for example in EXAMPLES if example.label in members]
        images(tmp_path / "a", own, f"{{split}}/{group}/{{label}}/{{number}}.png")
        images(tmp_path / "b", own, f"{group}/{{split}}/{{label}}/{{number}}.png")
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
    images(tmp_path / "set", EXAMPLES, "{split}/{label}/{number}.png")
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


def test_imagenets_flat_val_alone_scores_weights_that_number_their_classes(tmp_path):
    flat_imagenet(tmp_path, only("test", EXAMPLES))
    data = load(tmp_path, {"classes": ["0", "1", "2"]}, dataset="imagenet")
    assert data.spec["classes"] == ["ant", "bee", "cat"]
    assert read_back(data) == only("test", EXAMPLES)


@pytest.mark.parametrize("stray", ["1.png", "train/1.png", "train/images/1.png", "test/images/cat/1.dcm"])
def test_a_stray_file_is_counted_at_any_level(tmp_path, stray):
    images(tmp_path, EXAMPLES, "{split}/images/{label}/{number}.png")
    picture(tmp_path / stray)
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
