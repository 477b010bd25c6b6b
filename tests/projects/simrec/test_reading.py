"""Data as people have it is read rightly, or else refused with the key that settles it."""

import base64
import io
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from core.errors import UserError
from projects.simrec import evaluate
from projects.simrec.configs import smoke_mcn
from projects.simrec.main import PROJECT
from tests.helpers import read_json
from tests.projects.simrec import sets
from tests.projects.simrec.sets import Thing, assert_reads_back, load, named, things, write_table

TABLE = ("--config=smoke", "--config.data.dataset=table", "--config.data.root=data")


def centred(thing):
    x, y, w, h = thing.box
    return [x + w / 2, y + h / 2, w, h]


def in_parts(thing, whole):
    return [whole * value / side for value, side in zip(thing.box, thing.size * 2, strict=True)]


def table_of(cells, **options):
    def write(root, objects):
        write_table(root, objects, lambda x: cells(x) | {"split": x.split}, **options)

    return write


def doubled(values):
    return [2 * value for value in values]


def table_for_each_split(root, objects):
    for split in {thing.split for thing in objects}:
        own = [thing for thing in objects if thing.split == split]
        write_table(root, own, lambda x: named("x y w h", x.box), name=f"refcoco_{split}.csv")


RELEASE = {"dataset": "refcoco"}
# How each is written, and the keys that it needs.
LAYOUTS = {
    "release": (sets.write_release, RELEASE),
    "release with 2017's names": (lambda *x: sets.write_release(*x, sets.NAMES_2017), RELEASE),
    "release with bare numbers": (lambda *x: sets.write_release(*x, "{}.jpg"), RELEASE),
    "prepared": (sets.write_prepared, RELEASE),
    "prepared with 2017's names": (lambda *x: sets.write_prepared(*x, sets.NAMES_2017), RELEASE),
    "csv": (write_table, {}),
    "tsv of corners": (table_of(lambda x: named("xmin ymin xmax ymax", x.corners), name="a.tsv"), {}),
    "centres": (table_of(lambda x: named("cx cy width height", centred(x))), {}),
    "left, top and size": (table_of(lambda x: named("left top width height", x.box)), {}),
    "json": (table_of(lambda x: {"bbox": x.box}, name="a.json"), {}),
    "listed corners": (table_of(lambda x: {"bbox": x.corners}, name="a.jsonl"), {"box_format": "xyxy"}),
    "listed centres": (table_of(lambda x: {"bbox": centred(x)}), {"box_format": "cxcywh"}),
    "shares": (table_of(lambda x: named("x y w h", in_parts(x, 1))), {"box_unit": "shares"}),
    "percent": (table_of(lambda x: named("x y w h", in_parts(x, 100))), {"box_unit": "percent"}),
    "thousandths": (table_of(lambda x: {"bbox": in_parts(x, 1000)}), {"box_unit": "thousandths"}),
    "shrunk since": (
        table_of(lambda x: named("x y w h original_width original_height", doubled([*x.box, *x.size]))),
        {},
    ),
    "shrunk since, with the image's width and height": (
        table_of(lambda x: named("x1 y1 x2 y2 width height", doubled([*x.corners, *x.size]))),
        {},
    ),
    "corners with the box's width and height": (
        table_of(lambda x: named("x1 y1 x2 y2 width height", [*x.corners, *x.box[2:]])),
        {},
    ),
    "splits in a column named set": (
        lambda *x: write_table(*x, lambda x: named("x y w h", x.box) | {"set": x.split}),
        {},
    ),
    "splits as folders": (
        lambda *x: write_table(*x, lambda x: named("x y w h", x.box), image="{0.split}/{0.number}.png"),
        {},
    ),
    "a table for each split": (table_for_each_split, {}),
}


@st.composite
def generated_sets(draw):
    objects = []
    for number, split in enumerate(["train", "test", *draw(st.lists(st.just("val"), max_size=1))], 1):
        width = draw(st.integers(24, 48))
        height = draw(st.integers(24, 48))
        w = draw(st.integers(8, width - 2))
        h = draw(st.integers(8, height - 2))
        box = (draw(st.integers(0, width - w)), draw(st.integers(0, height - h)), w, h)
        words = draw(
            st.lists(st.sampled_from(["cup", "left,", '"big"', "café", "=1"]), min_size=1, max_size=4)
        )
        objects.append(Thing(number, (width, height), box, " ".join(words), split))
    return objects


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(derandomize=True, max_examples=6, deadline=None, database=None)
@given(objects=generated_sets())
def test_a_generated_set_reads_back_the_same_from_each_layout(layout, objects):
    write, keys = LAYOUTS[layout]
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), objects)
        # So few boxes may well fit another format too.
        is_a_list = layout in ("prepared", "prepared with 2017's names", "json", "thousandths")
        assert_reads_back(load(folder, **keys, **({"box_format": "xywh"} if is_a_list else {})), objects)


@pytest.mark.parametrize(
    "layout", ["release", "prepared", "csv", "json", "centres", "a table for each split"]
)
def test_a_plain_set_gets_no_warning(tmp_path, caplog, layout):
    write, keys = LAYOUTS[layout]
    write(tmp_path, things())
    assert not load(tmp_path, **keys).passed_over
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize("write", [sets.write_release, sets.write_prepared])
def test_referits_photographs_are_not_taken_for_cocos_of_the_same_number(tmp_path, write):
    write(tmp_path, things(), sets.NAMES_2017)
    for thing in things(size=(48, 48)):
        sets.draw(tmp_path / f"images/saiapr_tc-12/00/images/{thing.number}.jpg", thing)
    assert_reads_back(load(tmp_path, **RELEASE), things())


def test_referits_omitted_images_are_counted(tmp_path):
    objects = [*things(), things()[0]._replace(number=19579)]
    sets.write_release(tmp_path, objects, "{}.jpg", "refclef", "berkeley")
    found = load(tmp_path, dataset="refclef")
    assert_reads_back(found, things())
    assert list(found.passed_over.values()) == [["annotation 12 of image 19579"]]


@pytest.mark.parametrize(("dataset", "root"), [("grefcoco", "."), ("refcoco", "."), ("refcoco", "grefcoco")])
def test_grefcoco_is_refused(tmp_path, dataset, root):
    sets.write_release(tmp_path, things(), dataset="grefcoco")
    (tmp_path / "grefcoco/refs(unc).p").unlink()
    (tmp_path / "grefcoco/grefs(unc).json").write_text(json.dumps([{"ann_id": [1, 2], "image_id": 1}]))
    with pytest.raises(UserError, match="no target or several, which are not supported"):
        load(tmp_path / root, dataset=dataset)


def test_another_release_than_the_one_asked_for_is_refused(tmp_path):
    sets.write_release(tmp_path, things(), dataset="refcocog")
    with pytest.raises(UserError, match=r"Set data\.dataset=refcocog"):
        load(tmp_path / "refcocog", dataset="refcoco")


def near_the_corner(size):
    """Boxes that stay inside their images whichever way their numbers are read."""
    return [x._replace(box=(2 + x.number, 3, 20 + x.number, 18)) for x in things(size=size)]


@pytest.mark.parametrize(
    ("objects", "cells", "key", "value"),
    [
        (near_the_corner((64, 64)), lambda x: {"bbox": x.corners}, "box_format", "xyxy"),
        (near_the_corner((64, 64)), lambda x: {"bbox": centred(x)}, "box_format", "cxcywh"),
        (near_the_corner((64, 64)), lambda x: named("x y w h", centred(x)), "box_format", "cxcywh"),
        (things(size=(320, 240)), lambda x: named("x y w h", in_parts(x, 100)), "box_unit", "percent"),
        (things(size=(1280, 1024)), lambda x: named("x y w h", in_parts(x, 1000)), "box_unit", "thousandths"),
    ],
)
def test_boxes_with_two_readings_name_the_key_that_settles_them(tmp_path, objects, cells, key, value):
    table_of(cells, image="{0.number}.bmp")(tmp_path, objects)
    with pytest.raises(UserError, match=f"data.{key}={value}"):
        load(tmp_path)
    assert_reads_back(load(tmp_path, **{key: value}), objects)


def test_one_faulty_row_does_not_hide_that_the_others_are_corners(tmp_path):
    objects = near_the_corner((64, 64))
    table_of(lambda x: {"bbox": x.corners if x.number > 1 else [9, 9, 9, 9]})(tmp_path, objects)
    with pytest.raises(UserError, match=r"data\.box_format=xyxy"):
        load(tmp_path)


def test_boxes_that_may_be_from_smaller_copies_are_refused(tmp_path):
    table_of(lambda x: named("x y w h", np.divide(x.box, 2)))(tmp_path, things())
    with pytest.raises(UserError, match=r"orig_width and orig_height.*data\.box_unit=pixels"):
        load(tmp_path)
    assert len(load(tmp_path, box_unit="pixels").splits["train"]) == 8


def test_other_proportions_are_refused_unless_all_files_were_resized_alike(tmp_path, caplog):
    def write(objects, stated):
        def cells(x):
            box = np.multiply(x.box, np.divide(stated, x.size).tolist() * 2)
            return named("x y w h orig_width orig_height", [*box, *stated])

        table_of(cells)(tmp_path, objects)

    write(things(), (200, 200))
    assert_reads_back(load(tmp_path), things())
    assert "12 images have other proportions" in caplog.text
    for objects, stated in ((things(), (64, 96)), ([*things(size=(96, 80))[:2], *things()[2:]], (200, 200))):
        write(objects, stated)
        with pytest.raises(UserError, match=r"data\.stretched"):
            load(tmp_path)
        assert_reads_back(load(tmp_path, stretched=True), objects)


def test_two_columns_of_text_are_refused_and_unused_columns_never(tmp_path):
    others = {"price": "1,200", "set": "kitchen", "mask": "[none", "label": 3}
    write_table(tmp_path, things(), lambda x: sets.corner_and_size(x) | others | {"caption": "a café"})
    text = (tmp_path / "boxes.csv").read_text()
    (tmp_path / "boxes.csv").write_bytes(text.encode("cp1252"))
    assert_reads_back(load(tmp_path), things())
    (tmp_path / "boxes.csv").write_bytes(text.replace("expression", "phrase").encode("cp850"))
    with pytest.raises(UserError, match=r"Either caption or phrase.*data\.label_columns"):
        load(tmp_path, encoding="cp850")
    assert_reads_back(load(tmp_path, encoding="cp850", label_columns=("Phrase",)), things())
    found = load(tmp_path, encoding="cp850", label_columns=("caption",))
    assert found.splits["test"].referents[0].sentences == ["a café"]


@pytest.mark.parametrize(
    ("cells", "advice"),
    [
        (lambda x: named("x y w h", in_parts(x, 1)), "data.box_unit=shares"),
        (lambda x: {"bbox": [0.6, 0.1, 0.3, 0.8]}, "data.box_unit=shares"),
        (lambda x: named("x y w h", [1, 2, "wide", 4]), "line 2, column w: expected a number"),
        (lambda x: {"bbox": x.corners}, "data.box_format"),
        (lambda x: {"bbox": [*x.box, 0.9]}, "column bbox: .* should have four numbers"),
    ],
)
def test_boxes_that_cannot_be_right_are_refused(tmp_path, cells, advice):
    table_of(cells)(tmp_path, things())
    with pytest.raises(UserError, match=advice):
        load(tmp_path)


def write_sideways(root, objects, orientation=6):
    """The boxes refer to the stored pixels, which a viewer turns by a quarter."""
    write_table(root, objects, image="{0.number}.jpg")
    exif = Image.Exif()
    exif[0x0112] = orientation
    for thing in objects:
        sets.draw(root / f"{thing.number}.jpg", thing, exif=exif)


@pytest.mark.parametrize(("orientation", "shown"), [(6, (64, 48)), (3, (48, 64))])
def test_turned_photographs_have_two_readings(tmp_path, orientation, shown):
    objects = near_the_corner((64, 48))
    write_sideways(tmp_path, objects, orientation)
    with pytest.raises(UserError, match=r"12 images are stored turned.*data\.upright=false"):
        load(tmp_path)
    assert load(tmp_path, upright=True).splits["train"].referents[0].size == shown
    assert_reads_back(load(tmp_path, upright=False), objects)


def test_masks_that_disagree_with_their_images_or_boxes(tmp_path):
    table_of(lambda x: named("x y w h", x.box) | {"mask": "mask.npy"})(tmp_path, things())
    np.save(tmp_path / "mask.npy", np.ones((64, 96)))
    with pytest.raises(UserError, match="12 of 12 sampled masks lie mostly outside their boxes"):
        load(tmp_path, smoke_mcn)
    np.save(tmp_path / "mask.npy", np.ones((96, 64)))
    with pytest.raises(UserError, match=r"Save masks as \[height, width\]"):
        load(tmp_path, smoke_mcn)


def test_rows_without_a_split_are_refused(tmp_path):
    write_table(
        tmp_path, things(), lambda x: sets.corner_and_size(x) | ({"split": ""} if x.number < 3 else {})
    )
    with pytest.raises(UserError, match=r"2 rows have no split.*line 2, .*line 3.*data\.split_column=none"):
        load(tmp_path)
    assert set(load(tmp_path, split_column="none").splits) == {"train", "val"}


def test_a_list_of_test_images_beside_a_table_without_splits_is_refused(tmp_path):
    write_table(tmp_path, things(), lambda x: named("x y w h", x.box))
    (tmp_path / "test.txt").write_text("11.png\n12.png\n")
    with pytest.raises(UserError, match=r"(?s)test\.txt.*data\.ignore"):
        load(tmp_path)
    assert set(load(tmp_path, ignore=("*.txt",)).splits) == {"train", "val"}


def test_each_split_may_count_its_files_anew_in_its_own_archive(tmp_path):
    objects = [x._replace(number=x.number % 8, size=(96, 64 + 8 * (x.split == "test"))) for x in things()]
    root = tmp_path / "data"
    write_table(root, objects, image="{0.split}/{0.number}.png")
    text = (root / "boxes.csv").read_text()
    (root / "boxes.csv").write_text(re.sub("(train|test)/", "", text))
    assert_reads_back(load(root), objects)
    for split in ("train", "test"):
        shutil.make_archive(root / split, "zip", root / split)
        shutil.rmtree(root / split)
    assert_reads_back(load(root), objects)


def test_test_images_are_not_trained_on_and_what_is_passed_over_is_counted_and_named(cli, tmp_path):
    objects = things()
    objects[0] = objects[0]._replace(sentence="one two three four five six seven")
    repeated = [x._replace(split="test") for x in objects[1:4]]
    write_table(tmp_path / "data", objects + repeated)
    shutil.copy(tmp_path / "data/images/5.png", tmp_path / "data/images/12.png")
    sets.draw(tmp_path / "data/images/unlabelled.png", objects[0])
    cli(PROJECT, *TABLE, "--config.train.stop_at_step=1", "--config.train.batch_size=4", "--workdir=run")
    copies = [f"images/{number}.png (boxes.csv, line {number + 1})" for number in (2, 3, 4, 5)]
    assert read_json(tmp_path / "run/summary.json")["passed_over"] == {
        "training copies of scored examples": {"count": 4, "names": copies},
        "images that no row names": {"count": 1, "names": ["images/unlabelled.png"]},
        "expressions' last words": {"count": 1, "names": [f"{tmp_path}/data/boxes.csv, line 2"]},
    }


READERS = {
    "release": (sets.write_release, "--config.data.dataset=refcoco"),
    "prepared": (sets.write_prepared, "--config.data.dataset=refcoco --config.data.box_format=xywh"),
    "table": (write_sideways, "--config.data.dataset=table --config.data.upright=true"),
    "table as stored": (write_sideways, "--config.data.dataset=table --config.data.upright=false"),
}


@pytest.mark.parametrize(
    "reader",
    [
        "release",
        "table",
        *(pytest.param(x, marks=pytest.mark.thorough) for x in ("prepared", "table as stored")),
    ],
)
def test_predictions_on_the_test_files_are_the_evaluations(cli, tmp_path, monkeypatch, reader):
    write, flags = READERS[reader]
    objects = near_the_corner((64, 48))
    write(tmp_path / "data", objects)
    exif = Image.Exif()
    exif[0x0112] = 6
    files = sorted((tmp_path / "data").rglob("*.jpg"), key=lambda path: int(path.stem[-12:]))
    for file, thing in zip(files, objects, strict=True):
        sets.draw(file, thing, exif=exif)

    scored = []
    box_accuracy = evaluate.box_accuracy

    def record(box, *arguments):
        scored.append(box)
        return box_accuracy(box, *arguments)

    monkeypatch.setattr(evaluate, "box_accuracy", record)
    common = ["--config=smoke", "--config.data.root=data", "--config.eval.every=0", "--config.optim.lr=0.01"]
    cli(
        PROJECT,
        *common,
        *flags.split(),
        "--config.data.mean=0.4,0.5,0.6",
        "--config.data.std=1,2,3",
        # So that batch norm's statistics settle, and the boxes depend on the pictures.
        "--config.train.epochs=20",
        "--config.train.ema_decay=0",
        "--workdir=run",
    )
    for file, thing, expected in zip(files[-4:], objects[-4:], scored, strict=True):
        asked = (f"--input={file}", f"--text={thing.sentence}", "--pictures=")
        [line] = cli(PROJECT, "--workdir=run", "--mode=predict", *asked).lines
        assert line["box"] == pytest.approx(expected.tolist(), abs=0.01)
    assert torch.stack(scored).std(0).max() > 0.05


def test_inspect_draws_each_box_on_its_object_before_and_after_augmentation(cli, tmp_path):
    write_table(tmp_path / "data", things())
    result = cli(PROJECT, *TABLE, "--config.augment.flip=1", "--mode=inspect", "--workdir=run")
    assert "the table boxes.csv" in result.out and "8 train, 4 test" in result.out
    assert not (tmp_path / "run/checkpoints").exists()
    tiles = re.findall(r'base64,([^"]*)".*?the (left|right) box', (tmp_path / "run/inspect.html").read_text())
    assert [side for _, side in tiles] == ["right", "left"] * 4 + ["left", "right"] * 4
    for code, side in tiles:
        pixels = np.array(Image.open(io.BytesIO(base64.b64decode(code)))).astype(int)
        outline = np.argwhere((pixels == 255).all(2))
        red = np.argwhere((pixels[..., 0] > 150) & (pixels[..., 1] < 60))
        np.testing.assert_allclose([outline.min(0), outline.max(0)], [red.min(0), red.max(0)], atol=6)
        assert (red[:, 1].mean() < pixels.shape[1] / 2) == (side == "left")
