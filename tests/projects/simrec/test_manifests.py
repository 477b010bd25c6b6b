"""Splits without leaks, manifest.csv, and the manual's scripts for other layouts."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import projects.simrec
from core.data import history
from core.errors import UserError
from core.testing import assert_identical
from projects.simrec.main import PROJECT
from tests.helpers import read_json
from tests.projects.simrec import sets
from tests.projects.simrec.sets import assert_reads_back, load, named, things, write_table

SHORT = ("--config.data.root=data", "--config.train.epochs=1", "--config.train.batch_size=4")
TABLE = ("--config=smoke", "--config.data.dataset=table", *SHORT)


def unsplit(thing):
    return named("x y w h", thing.box)


def numbers(found, split):
    return {int(re.findall(r"\d+", x.image)[-1]) for x in found.splits[split].referents}


def test_an_image_keeps_its_side_with_its_objects_and_copies_when_rows_come_and_go(tmp_path):
    objects = things(60)
    write_table(tmp_path, objects[:40], unsplit)
    before = numbers(load(tmp_path, holdout=0.3), "val")
    write_table(tmp_path, [*objects[:9:-1], *(x._replace(sentence="it") for x in objects[10:])], unsplit)
    with (tmp_path / "boxes.csv").open("a") as file:
        for thing in objects[10:]:
            shutil.copy(tmp_path / f"images/{thing.number}.png", tmp_path / f"copy{thing.number}.png")
            file.write(f"copy{thing.number}.png,a copy,{','.join(map(str, thing.box))}\n")
    found = load(tmp_path, holdout=0.3)
    assert numbers(found, "val").isdisjoint(numbers(found, "train"))
    assert numbers(found, "val") & set(range(41)) == before - set(range(11)) != set()


@pytest.mark.parametrize("is_a_column", [True, False])
def test_a_videos_images_stay_on_one_side(tmp_path, is_a_column):
    def write(cells):
        for video in range(10):
            for thing in things(40)[video::10]:
                folder = "images" if is_a_column else f"video_{video}"
                sets.draw(tmp_path / f"{folder}/{thing.number}.png", thing)
        rows = [{"image": f"{x.number}.png", "text": x.sentence} | cells(x) for x in things(40)]
        videos = [{"Video ID": x.number % 10} if is_a_column else {} for x in things(40)]
        sets.write_rows(tmp_path / "boxes.csv", [a | b for a, b in zip(rows, videos, strict=True)])

    def shared_videos(found):
        return {x % 10 for x in numbers(found, "train")} & {x % 10 for x in numbers(found, "val")}

    write(unsplit)
    assert not shared_videos(load(tmp_path, holdout=0.4))
    assert shared_videos(load(tmp_path, holdout=0.4, group_column="none"))
    write(sets.corner_and_size)
    with pytest.raises(UserError, match=r"(?s)train and test share 4 groups.*data\.overlap=groups"):
        load(tmp_path)
    assert len(load(tmp_path, overlap="groups").splits["train"]) == 36


def test_a_benchmark_keeps_its_published_splits(tmp_path):
    sets.write_release(tmp_path, [*things(), things()[0]._replace(split="test")])
    assert numbers(load(tmp_path, dataset="refcoco"), "train") == set(range(1, 9))


def test_weights_are_scored_on_their_hold_out_or_on_all_of_a_new_table(cli, tmp_path):
    def counts(root):
        flags = ("--config.init.weights=run", f"--config.data.root={root}")
        cli(PROJECT, *flags, "--mode=eval", "--workdir=out")
        metrics = read_json(tmp_path / "out/eval.json")["metrics"]
        return {name: value for name, value in metrics.items() if name.endswith("count")}

    write_table(tmp_path / "data", things(20), unsplit)
    held = numbers(load(tmp_path / "data", holdout=0.3), "val")
    cli(PROJECT, *TABLE, "--config.data.holdout=0.3", "--workdir=run")
    assert counts("data") == {"val/count": len(held)}
    write_table(tmp_path / "new", things(30)[20:], unsplit)
    assert counts("new") == {"test/count": 10}
    write_table(tmp_path / "mixed", things(30), unsplit, name="test.csv")
    assert counts("mixed") == {"test/count": 10 + len(held)}


def test_an_earlier_releases_run_keeps_its_hold_out_and_its_reading(tmp_path, caplog):
    write_table(tmp_path, things(20), lambda x: {"bbox": [8, 8, 50, 40], "video": 1, "is_test": 1})
    with history.following(history.History(is_legacy=True)):
        found = load(tmp_path, holdout=0.25)
    assert numbers(found, "val") == {1, 2, 7, 8, 15}  # As release 91e60be draws them.
    assert "a new one would be refused" in caplog.text


def write_percent(root, objects):
    def cells(x):
        parts = [100 * value / side for value, side in zip(x.corners, x.size * 2, strict=True)]
        return {"bbox": parts, "video": x.number // 2, "mask": x.outline}

    phrases = ("=the {} one", "[{}]", 'a "{}",\nbox', ["number {}", "it's {}"])
    objects = [
        x._replace(sentence=json.loads(json.dumps(phrases[x.number % 4]).replace("{}", str(x.number))))
        for x in objects
    ]
    write_table(root / "inner", objects, cells, name="boxes.jsonl")


def write_zipped(root, objects):
    sets.write_prepared(root.with_name("loose"), objects)
    shutil.make_archive(root / "set", "zip", root.with_name("loose"))


@pytest.mark.parametrize(
    ("write", "flags"),
    [
        (write_percent, "dataset=table box_format=xyxy box_unit=percent"),
        (sets.write_release, "dataset=refcoco splits=test limit=9"),
        pytest.param(write_zipped, "dataset=refcoco", marks=pytest.mark.thorough),
    ],
)
def test_an_unedited_manifest_trains_to_the_same_bits(cli, tmp_path, write, flags):
    write(tmp_path / "data", things(20))
    flags = ("--config=smoke_mcn", *SHORT, *(f"--config.data.{x}" for x in f"holdout=0.3 {flags}".split()))
    cli(PROJECT, *flags, "--mode=inspect", "--workdir=look")
    with (tmp_path / "look/manifest.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 20 and {"file", "label", "split", *"xywh"} <= rows[0].keys()
    assert {"train", "val"} <= {row["split"] for row in rows}
    cli(PROJECT, *flags, "--workdir=first")
    cli(PROJECT, *flags, "--config.data.table=look/manifest.csv", "--workdir=second")
    assert_identical(*(load_file(f"{run}/last.safetensors") for run in ("first", "second")))


def test_an_edited_manifest_is_followed(cli, tmp_path):
    write_table(tmp_path / "data", things())
    cli(PROJECT, *TABLE, "--mode=inspect", "--workdir=look")
    path = tmp_path / "look/manifest.csv"
    path.write_text(path.read_text().replace("/1.png,the right box,train", "/1.png,a cup,val"))
    edited = [things()[0]._replace(sentence="a cup", split="val"), *things()[1:]]
    assert_reads_back(load(tmp_path / "data", table=str(path)), edited)


def odvg(objects):
    regions = ([{"bbox": x.corners, "phrase": x.sentence}] for x in objects)
    records = [{"filename": f"{x.number}.png", "grounding": {"regions": next(regions)}} for x in objects]
    return "\n".join(map(json.dumps, records))


def coco(objects):
    images = [
        {"id": x.number, "file_name": f"{x.number}.png", "caption": f"See {x.sentence}."} for x in objects
    ]
    annotations = [
        {"image_id": x.number, "bbox": x.box, "tokens_positive": [[4, 4 + len(x.sentence)]]} for x in objects
    ]
    return json.dumps({"images": images, "annotations": annotations}, indent=1)


def label_studio(objects):
    tasks = []
    for x in objects:
        parts = [100 * value / side for value, side in zip(x.box, x.size * 2, strict=True)]
        box = named("x y width height original_width original_height rotation", [*parts, *x.size, 0])
        tasks.append({"image": f"/data/upload/1/{x.number}.png", "caption": x.sentence, "bbox": [box]})
    return json.dumps(tasks)


@pytest.mark.parametrize(
    ("name", "export"),
    [("annotations.jsonl", odvg), ("annotations.json", coco), ("project.json", label_studio)],
)
def test_another_layout_is_refused_and_the_manuals_script_converts_it(tmp_path, monkeypatch, name, export):
    objects = [thing._replace(split="test") for thing in things()]
    for thing in objects:
        sets.draw(tmp_path / f"images/{thing.number}.png", thing)
    (tmp_path / name).write_text(export(objects))
    for dataset in ("table", "refcoco"):
        with pytest.raises(UserError, match=f'(?s){name}.*"Other layouts"'):
            load(tmp_path, dataset=dataset)

    manual = Path(projects.simrec.__file__).with_name("README.md").read_text()
    [script] = [code for code in re.findall(r"(?s)```python\n(.*?)```", manual) if f'"{name}"' in code]
    monkeypatch.chdir(tmp_path)
    exec(script, {})
    assert_reads_back(load(tmp_path, spec={}, table="expressions.csv", box_unit="pixels"), objects)
