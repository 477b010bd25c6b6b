"""manifest.csv and its way back; and, through the command line, that no score is of trained examples."""

import csv
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from core import runs
from core.errors import UserError
from core.testing import assert_identical
from projects.classification.main import PROJECT
from tests.helpers import read_json
from tests.projects.classification.writers import (
    EXAMPLES,
    LAYOUTS,
    examples_of,
    load,
    only,
    read_back,
    write_images,
    write_picture,
    write_table,
)

TINY = (
    "--config=folder",
    "--config.model.name=mlp",
    "--config.model.hidden_channels=4",
    "--config.data.workers=0",
    "--config.data.root=data",
    "--config.train.batch_size=4",
    "--config.train.epochs=1",
)
AWKWARD = examples_of(["10", "2", "=a|b", "a b", "a"], train=4)


def manifest_of(folder):
    with (folder / "manifest.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def several_labels(root, examples):
    write_images(root, examples, "{number}.png")
    rows = "".join(f"{x.number},{x.number % 2},{x.number % 3 // 2},0,p{x.number // 2}\n" for x in examples)
    (root / "labels.csv").write_text("file,z,b,never,patient\n" + rows)


@pytest.mark.parametrize(
    ("write", "flags"),
    [
        (lambda root, examples: write_images(root, examples, "set/{label}/{number}.png"), ()),
        (lambda root, examples: LAYOUTS["doubled"](root / "set", examples), ("data.folds=3", "data.limit=9")),
        (LAYOUTS["zip files"], ("data.holdout=0.3", "train.balance=sampling")),
        (several_labels, ()),
    ],
)
def test_an_unedited_manifest_trains_to_the_same_bits(cli, tmp_path, write, flags):
    write(tmp_path / "data", AWKWARD)
    flags = (*TINY, *(f"--config.{flag}" for flag in flags))
    cli(PROJECT, *flags, "--mode=inspect", "--workdir=look")
    rows = manifest_of(tmp_path / "look")
    assert len(rows) == len(AWKWARD) and {"train", "val"} <= {row["split"] for row in rows}
    assert not any(row["label"].startswith("=") for row in rows)
    assert write is LAYOUTS["zip files"] or all((tmp_path / "data" / row["file"]).is_file() for row in rows)
    cli(PROJECT, *flags, "--workdir=first")
    cli(PROJECT, *flags, "--config.data.table=look/manifest.csv", "--workdir=second")
    first, second = runs.load("first", weights="last"), runs.load("second", weights="last")
    assert_identical(dict(first.module.state_dict()), dict(second.module.state_dict()))
    assert (first.metrics, first.spec) == (second.metrics, second.spec)


def test_an_edited_manifest_is_obeyed(cli, tmp_path):
    LAYOUTS["split, class"](tmp_path / "data", EXAMPLES)
    cli(PROJECT, *TINY, "--mode=inspect", "--workdir=look")
    path = tmp_path / "look/manifest.csv"
    header, *lines = path.read_text().replace("0.png,ant,train", "0.png,bee,val").splitlines()
    path.write_text(
        "\n".join([header, *(line for line in lines[::-1] if "cat" not in line)]).replace(",", ";")
    )
    expected = [
        EXAMPLES[0]._replace(label="bee", split="val"),
        *(x for x in EXAMPLES[1:] if x.label != "cat"),
    ]
    assert read_back(load(tmp_path / "data", table=path)) == expected


def counts(cli, tmp_path, *flags):
    cli(PROJECT, "--workdir=run", "--mode=eval", *flags)
    result = read_json(tmp_path / "run/eval.json")
    return {name[:-6]: value for name, value in result["metrics"].items() if name.endswith("/count")}


def test_weights_are_never_scored_on_what_they_were_trained_on(cli, tmp_path):
    examples = examples_of(["a", "b"], train=20, scored=10)
    write_images(tmp_path / "data", only("train", examples), "{label}/{number}.png")
    write_images(tmp_path / "other", only("test", examples), "{label}/{number}.png")
    cli(PROJECT, *TINY, "--mode=inspect", "--workdir=look")
    trained = [row["file"] for row in manifest_of(tmp_path / "look") if row["split"] == "train"]
    cli(PROJECT, *TINY, "--workdir=run")
    held_out = {"val": 40 - len(trained)}
    assert counts(cli, tmp_path) == counts(cli, tmp_path, "--config.data.holdout=0.9") == held_out

    shutil.copy(tmp_path / "data" / trained[0], tmp_path / "other/b/copy.png")
    assert counts(cli, tmp_path, "--config.data.root=other") == {"test": 20}
    assert (
        "1 examples that the weights were trained on" in read_json(tmp_path / "run/eval.json")["warnings"][0]
    )
    assert counts(cli, tmp_path, "--config.data.root=other", "--config.data.overlap=any") == {"test": 21}

    shutil.copytree(tmp_path / "other", tmp_path / "data", dirs_exist_ok=True)
    going_on = (*TINY, "--config.init.weights=run", "--config.data.holdout=0.5")
    cli(PROJECT, *going_on, "--mode=inspect", "--workdir=again")
    scored = {row["file"] for row in manifest_of(tmp_path / "again") if row["split"] == "val"}
    assert len(scored) > 10 and scored.isdisjoint([*trained, "b/copy.png"])
    cli(PROJECT, *going_on, "--workdir=next", "--config.train.stop_at_step=1")
    shutil.rmtree(tmp_path / "run")
    cli(PROJECT, "--workdir=next")
    assert read_json(tmp_path / "next/summary.json")["metrics"]["val/count"] == len(scored)


def test_what_was_left_out_heads_the_summary_and_the_report(cli, tmp_path):
    LAYOUTS["split, class"](tmp_path / "data", EXAMPLES)
    shutil.copy(tmp_path / "data/test/ant/6.png", tmp_path / "data/train/bee/<copy>.png")
    cli(PROJECT, *TINY, "--workdir=run")
    [warning] = read_json(tmp_path / "run/summary.json")["warnings"]
    assert warning.startswith("Passed over 1 training copies of scored examples")
    report = (tmp_path / "run/report.html").read_text()
    assert report.index("&lt;copy&gt;.png") < report.index("Results")


@pytest.mark.parametrize("column", ["patient", "Subject ID", "case_no", "VideoId", "in folders"])
def test_a_patients_images_stay_on_one_side(tmp_path, column):
    examples = [x._replace(split=x.number // 6) for x in examples_of(["a", "b"], train=30, scored=0)]
    if column == "in folders":
        write_images(tmp_path, examples, "{label}/patient_{split}/{number}.png")
    else:
        write_images(tmp_path, examples, "{label}/{number}.png")
        write_table(tmp_path / "labels.csv", examples, f"file,label,{column}\n", "{number},{label},{split}")

    def sides(**options):
        return {(x.number // 6, x.split) for x in read_back(load(tmp_path, holdout=0.3, **options))}

    assert len(sides()) == 10 < len(sides(group_column="none"))


def test_a_run_of_the_last_release_keeps_its_hold_out_until_its_data_changes(cli, tmp_path, released):
    with tarfile.open(released / "runs-91e60be.tar.gz") as archive:
        wanted = [x for x in archive if x.name.startswith("classification-folder")]
        archive.extractall(tmp_path, wanted, filter="data")
    (tmp_path / "classification-folder").rename("run")
    (tmp_path / "classification-folder.data").rename("data")
    stored = read_json(tmp_path / "run/summary.json")["metrics"]
    assert counts(cli, tmp_path, "--config.data.root=data") == {"val": stored["val/count"]}
    going_on = (*TINY, "--config.init.weights=run", "--config.data.holdout=0.9", "--mode=inspect")
    cli(PROJECT, *going_on, "--workdir=look")
    assert sum(row["split"] == "val" for row in manifest_of(tmp_path / "look")) == stored["val/count"]
    write_picture(tmp_path / "data/a/new.png")
    for flags in (going_on, ("--workdir=run", "--mode=eval", "--config.data.root=data")):
        assert "has no record of its training examples" in cli(PROJECT, *flags, code=2).err


def as_birds(root):
    write_images(root, EXAMPLES, "images/{label}/{number}.png")
    write_table(root / "images.txt", EXAMPLES, "", "{number} {label}/{number}.png")
    (root / "train_test_split.txt").write_text(
        "".join(f"{x.number} {int(x.split == 'train')}\n" for x in EXAMPLES)
    )


def as_food(root):
    (root / "meta").mkdir(parents=True)
    for example in EXAMPLES:
        write_picture(root / f"images/{example.label}/{example.number}.jpg", example.number)
    for split in ("train", "test"):
        write_table(root / f"meta/{split}.txt", only(split, EXAMPLES), "", "{label}/{number}")


def as_pets(root):
    write_images(root, EXAMPLES, "images/{label}_{number}.jpg")
    write_images(root, EXAMPLES, "annotations/trimaps/{label}_{number}.png")
    for name, split in (("trainval", "train"), ("test", "test")):
        write_table(root / f"annotations/{name}.txt", only(split, EXAMPLES), "", "{label}_{number} 1 1 1")


def as_flowers(root):
    for example in EXAMPLES:
        write_picture(root / f"jpg/image_{example.number + 1:05}.jpg", example.number)
    savemat(root / "imagelabels.mat", {"labels": [x.number % 3 + 1 for x in EXAMPLES]})
    savemat(root / "setid.mat", {"trnid": np.arange(1, 7), "valid": np.arange(0), "tstid": np.arange(7, 10)})


def as_cars(root):
    (root / "devkit").mkdir(parents=True)
    write_images(root, EXAMPLES, "cars_{split}/{number}.jpg")
    for split, name in (("train", "devkit/cars_train_annos.mat"), ("test", "cars_test_annos_withlabels.mat")):
        rows = [(x.number % 3 + 1, f"{x.number}.jpg") for x in only(split, EXAMPLES)]
        savemat(root / name, {"annotations": np.array(rows, [("class", object), ("fname", object)])})
    savemat(root / "devkit/cars_meta.mat", {"class_names": np.array(["ant", "bee", "cat"], object)})


def as_sidecars(root):
    write_images(root, EXAMPLES, "{split}/{number}.jpg")
    for x in EXAMPLES:
        (root / f"{x.split}/{x.number}.json").write_text(f'{{"label": "{x.label}"}}')


RELEASES = [as_birds, as_food, as_pets, as_flowers, as_cars, as_sidecars]


@pytest.mark.parametrize("write", RELEASES)
def test_a_release_is_refused_until_the_manuals_script_writes_its_table(tmp_path, write):
    write(tmp_path)
    with pytest.raises(UserError, match=r"(?s)\.(txt|mat|json).*docs/manifests\.md"):
        load(tmp_path)
    page = (Path(__file__).parents[3] / "docs/manifests.md").read_text()
    script = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[RELEASES.index(write)]
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    names = {"ant": "1", "bee": "2", "cat": "3"} if write is as_flowers else {}
    assert read_back(load(tmp_path)) == [x._replace(label=names.get(x.label, x.label)) for x in EXAMPLES]
