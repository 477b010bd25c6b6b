"""Every layout of every project, as it lies on people's disks: cluttered, misplaced and partly corrupt."""

import os
import shutil
import unicodedata
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from core.config import apply_override
from core.data import evaluation_batches
from core.launch.config_files import load_config
from core.testing import assert_identical
from projects.invreg.data import synthetic as faces
from projects.parallelformer.data import synthetic as motions
from projects.simrec.data import synthetic as scenes
from projects.vipformer.data import synthetic as shapes
from tests.helpers import read_json, snapshot
from tests.projects.registry import PROJECTS, synthetic_root

CLASSES = ("café crème", "tea")


def picture(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)


def labelled(write, splits=("train", "val")):
    def fill(root, config):
        places = (root / split / name / f"n° {i}" for split in splits for name in CLASSES for i in range(8))
        for seed, path in enumerate(places):
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path, seed)

    return fill


def arrays(*shape):
    return labelled(lambda path, seed: np.save(f"{path}.npy", np.random.default_rng(seed).normal(size=shape)))


def images(splits):
    return labelled(lambda path, seed: picture(path.with_suffix(".png"), seed), splits)


def people(root, config):
    images(["images"])(root, config)
    (root / "pairs.txt").write_text(
        "".join(f"{CLASSES[0]}\t{i}\t{i + 1}\ntea\t{i}\t{CLASSES[0]}\t2\n" for i in range(7))
    )


def table(root, config):
    for number in range(16):
        picture(root / f"photos/é {number}.png", number)
    rows = (
        f"C:\\old\\photos\\é {n}.png,a cup,1,2,{3 + n % 5},4,{'train' if n < 12 else 'Valid'}"
        for n in range(16)
    )
    (root / "boxes.csv").write_text("\n".join(["image,text,x,y,w,h,split", *rows]))


def copy_of(generator):
    return lambda root, config: shutil.copytree(synthetic_root(generator, config), root)


class Layout(NamedTuple):
    project: str
    config: str
    fill: object
    settings: str = ""
    victim: str = ""  # A pattern of training files.


LAYOUTS = {
    "image splits": Layout(
        "classification", "smoke", images(["train", "val"]), "data.dataset=folder", "train/*/*.png"
    ),
    "image classes": Layout("classification", "smoke", images([""]), "data.dataset=folder", "tea/*.png"),
    "records": Layout("invreg", "smoke", copy_of(faces), "data.test_pairs=synthetic_minority"),
    "people": Layout(
        "invreg",
        "smoke",
        people,
        "data.val_pairs= data.test_pairs=pairs data.overlap=any train.batch_size=4",
        "images/tea/*",
    ),
    "shapenet": Layout("vipformer", "smoke", copy_of(shapes), victim="ShapeNet/*/*.ply"),
    "renderings": Layout(
        "vipformer",
        "smoke",
        copy_of(shapes),
        "data.retrieval_holdout=0 train.batch_size=60",
        "ShapeNetRendering/*/*/*/*.png",
    ),
    "clouds": Layout("vipformer", "smoke_finetune", arrays(64, 3), "data.dataset=folder", "train/*/*.npy"),
    "recordings": Layout("parallelformer", "smoke", copy_of(motions), victim="*P001*.skeleton"),
    "clips": Layout(
        "parallelformer", "smoke_finetune", arrays(9, 25, 3), "data.dataset=folder", "train/*/*.npy"
    ),
    "release": Layout("simrec", "smoke", copy_of(scenes), victim="images/9.png"),
    "table": Layout("simrec", "smoke", table, "data.dataset=table data.box_unit=pixels", "photos/* 3.png"),
}


def config_of(layout, **changes):
    config = load_config(PROJECTS[layout.project], layout.config)
    for key, text in [*(setting.split("=") for setting in layout.settings.split()), *changes.items()]:
        apply_override(config, key, text)
    return config


def contents(layout, root):
    data = PROJECTS[layout.project].load_data(config_of(layout, **{"data.root": str(root)}), None)
    return data.spec.get("classes"), {
        name: next(evaluation_batches(x, 999)) for name, x in data.splits.items()
    }


def clutter(root, elsewhere, capitalised):
    """What macOS, Windows and notebooks do to a folder. One subfolder moves away, and leaves a link."""
    for path in sorted(root.rglob("*"), reverse=True):
        name = unicodedata.normalize("NFD", {"val": "Validation"}.get(path.name, path.name))
        renamed = path.with_name(name)
        if path.suffix in capitalised:
            renamed = renamed.with_suffix(path.suffix.upper())
        path.rename(renamed)
    for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        files = [path.name for path in folder.iterdir() if path.is_file()][:1]
        junk = [
            ".DS_Store",
            "Thumbs.db",
            *(f"{x}{name}" for name in files for x in ("._", "__MACOSX/", ".ipynb_checkpoints/")),
        ]
        for name in junk:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(b"junk")
    subfolders = [x for x in sorted(root.iterdir()) if x.is_dir() and x.name[0].isalpha()]
    if subfolders:
        subfolders[0].rename(elsewhere)
        subfolders[0].symlink_to(elsewhere)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_cluttered_read_only_folder_below_the_root_gives_the_same_data(tmp_path, name):
    layout = LAYOUTS[name]
    root = tmp_path / "downloads/my set"
    layout.fill(root, config_of(layout))
    classes, expected = contents(layout, root)
    # A table names its files, so only there do the suffixes keep their case.
    clutter(
        root,
        tmp_path / "elsewhere",
        () if layout.project == "simrec" else (".png", ".npy", ".ply", ".h5", ".bin", ".skeleton"),
    )
    if name != "image classes":  # There, a neighbour could not be told from a class.
        (tmp_path / "downloads/notes").mkdir()
    before = snapshot(tmp_path)
    for folder, _, _ in os.walk(root):
        os.chmod(folder, 0o555)  # noqa: PTH101
    found = contents(layout, root.parent)
    assert found[0] == classes
    for batch in (*found[1].values(), *expected.values()):
        batch.pop("row", None)  # A place among all the files, which renaming a split may change.
    assert_identical(found[1], expected)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_zip_file_gives_the_data_of_its_folder_and_its_examples_stay_packed(tmp_path, name):
    layout = LAYOUTS[name]
    root = tmp_path / "my set"
    layout.fill(root, config_of(layout))
    archive = shutil.make_archive(tmp_path / "download", "zip", tmp_path, root.name)
    in_own_cache = layout._replace(settings=f"{layout.settings} data.cache_dir={tmp_path / 'cache'}")
    expected = contents(layout, root)
    found = contents(in_own_cache, archive)
    assert found[0] == expected[0]
    assert_identical(found[1], expected[1])
    assert not {".png", ".jpg", ".ply", ".skeleton"} & {x.suffix for x in (tmp_path / "cache").rglob("*")}


@pytest.mark.parametrize("name", [name for name, layout in LAYOUTS.items() if layout.victim])
def test_a_corrupt_file_is_named_and_on_request_skipped_and_counted(cli, tmp_path, name):
    layout = LAYOUTS[name]
    layout.fill(tmp_path / "data", config_of(layout))
    first = sorted((tmp_path / "data").glob(layout.victim))[0]
    # Any of a shape's renderings may be drawn.
    victims = sorted(first.parent.glob("*")) if name == "renderings" else [first]
    for victim in victims:
        victim.write_bytes(victim.read_bytes()[:150])
    settings = [*layout.settings.split(), "data.root=data", "data.workers=1", "train.epochs=2"]
    command = [PROJECTS[layout.project], f"--config={layout.config}", *(f"--config.{x}" for x in settings)]
    error = cli(*command, code=2).err.partition("Error: ")[2]
    assert any(str(victim) in error for victim in victims) and "skip_corrupt=true" in error

    for workdir in ("run", "from the cache") if name == "image splits" else ("run",):
        more = ["--config.train.batch_size=4", "--config.train.stop_at_step=1", "--config.data.workers=0"]
        result = cli(*command, *more, "--config.data.skip_corrupt", f"--workdir={workdir}")
        assert "skipped files" in result.out and str(first) in (tmp_path / workdir / "log.txt").read_text()
        assert read_json(tmp_path / workdir / "summary.json")["skipped_files"] == len(victims)


def test_a_corrupt_record_and_a_label_out_of_range(cli, tmp_path):
    layout = LAYOUTS["records"]
    layout.fill(tmp_path / "data", config_of(layout))
    command = [PROJECTS["invreg"], "--config=smoke", "--config.data.root=data", "--workdir=run"]
    command.append("--config.data.test_pairs=synthetic_minority")
    (tmp_path / "data/property").write_text("9,16,16")
    assert "has the label 9, outside 0 … 8" in cli(*command, code=2).err
    (tmp_path / "data/property").unlink()
    offset = int((tmp_path / "data/train.idx").read_text().split()[11])
    with (tmp_path / "data/train.rec").open("r+b") as file:
        file.seek(offset)
        file.write(b"junk")
    assert f"record at byte {offset}" in cli(*command, code=2).err
    assert "99 train" in cli(*command, "--config.data.skip_corrupt").err


def test_prediction_can_skip_a_corrupt_file(cli, tmp_path):
    cli(PROJECTS["classification"], "--config=smoke", "--workdir=run")
    picture(tmp_path / "photos/b.png", 0)
    (tmp_path / "photos/a.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    command = [PROJECTS["classification"], "--workdir=run", "--mode=predict", "--input=photos"]
    assert "a.HEIC is not an image (JPEG" in cli(*command, code=2).err
    result = cli(*command, "--config.data.skip_corrupt")
    assert [line["input"] for line in result.lines] == ["photos/b.png"] and "a.HEIC" in result.err
