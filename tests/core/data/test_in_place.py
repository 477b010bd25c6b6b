"""Archives and WebDataset shards are read where they lie, as the same files in folders would be."""

import io
import json
import os
import shutil
import subprocess
import tarfile
import zipfile

import pytest
import webdataset

from core.config import apply_override
from core.data import Screen, packed
from core.data.folders import subfolders, walk
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.datasets import archives, read_manifest
from core.datasets.fingerprints import fingerprint
from core.errors import CorruptFile, UserError
from core.launch.config_files import load_config
from tests.helpers import write_image_folder
from tests.processes import run_command
from tests.projects.registry import PROJECTS
from tests.runs import assert_same_run, final_state

PROJECT = PROJECTS["classification"]
TRAINING = (
    "--config=folder",
    "--config.model.name=convnet",
    "--config.train.epochs=2",
    "--config.train.batch_size=6",
)


def opened(root, tmp_path):
    return archives.unpacked(root, tmp_path / "cache", IMAGE_SUFFIXES)


def files_of(folder):
    return {name: packed.read_bytes(folder / name) for name in walk(folder, IMAGE_SUFFIXES)}


def write_shards(source, pattern, label_file="cls"):
    """With the webdataset library, five samples a shard. Keys keep each class's order."""
    pattern.parent.mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(str(pattern), maxcount=5, verbose=0) as shards:
        for path in sorted(source.glob("*/*.png"), key=lambda path: path.name):
            name = path.parent.name
            label = {"label": name} if label_file == "json" else name.encode()
            shards.write({"__key__": f"{name}_{path.stem}", "png": path.read_bytes(), label_file: label})


def pack(source, root, form):
    root.mkdir()
    if form in ("zip", "tar", "gztar"):
        shutil.make_archive(root / "set", form, source)
    elif form in ("stored zip", "bzip2 zip"):
        method = zipfile.ZIP_STORED if form == "stored zip" else zipfile.ZIP_BZIP2
        with zipfile.ZipFile(root / "set.zip", "w", method) as file:  # Without entries for folders.
            for path in source.rglob("*.png"):
                file.write(path, path.relative_to(source))
    elif form == "GNU tar":
        subprocess.run(["tar", "cf", root / "set.tar", "-C", source, "."], check=True)
    elif form == "one a split":
        for split in ("train", "test"):
            shutil.make_archive(root / split, "zip", source / split)
    elif form == "one a split, with its folder":
        for split in ("train", "test"):
            shutil.make_archive(root / split, "tar", source, split)
    elif form == "one split packed":
        shutil.make_archive(root / "train/part", "tar", source / "train")
        shutil.copytree(source / "test", root / "test")
    return root


FORMS = ["zip", "stored zip", "bzip2 zip", "tar", "GNU tar", "gztar", "one a split"]
FORMS += ["one a split, with its folder", "one split packed"]


@pytest.mark.parametrize("form", FORMS)
def test_an_archive_gives_the_files_and_the_fingerprint_of_its_folder(tmp_path, form):
    source = write_image_folder(tmp_path / "source")
    for split in ("train", "test"):
        (source / split / "green").rename(source / split / "grün")
    root = pack(source, tmp_path / "root", form)
    assert files_of(opened(root, tmp_path)) == files_of(source)
    assert not [name for _, _, names in os.walk(tmp_path / "cache") for name in names if ".png" in name]
    [spilled] = (tmp_path / "cache").glob(f"*/{packed.SPILLED}")
    assert (spilled.stat().st_size > 0) == (form in ("gztar", "bzip2 zip"))

    def fingerprint_of(folder):
        config = load_config(PROJECT, "folder")
        apply_override(config, "data.root", str(folder))
        return fingerprint(PROJECT.load_data(config, None))

    assert fingerprint_of(root) == fingerprint_of(source)


@pytest.mark.parametrize("pattern", ["{}/%06d.tar", "set-{}-%04d.tar", "{}-%02d.tar.gz"])
@pytest.mark.parametrize("label_file", ["cls", "json"])
def test_shards_give_what_the_webdataset_library_reads(tmp_path, pattern, label_file):
    source = write_image_folder(tmp_path / "source")
    expected = {}
    for split in ("train", "test"):
        write_shards(source / split, tmp_path / "shards" / pattern.format(split), label_file)
        shards = sorted(
            str(x) for x in (tmp_path / "shards").rglob("*.tar*") if split in str(x.relative_to(tmp_path))
        )
        for sample in webdataset.WebDataset(shards, shardshuffle=False):
            label = json.loads(sample["json"])["label"] if label_file == "json" else sample["cls"].decode()
            expected[f"{split}/{label}/{sample['__key__']}.png"] = sample["png"]
    assert len(expected) == 36 and files_of(opened(tmp_path / "shards", tmp_path)) == expected


def test_a_run_on_shards_is_the_run_on_folders_and_resumes_with_workers(cli, tmp_path):
    source = write_image_folder(tmp_path / "source")
    for split in ("train", "test"):
        write_shards(source / split, tmp_path / f"shards/{split}-%03d.tar")
    cli(PROJECT, *TRAINING, "--config.data.root=source", "--workdir=folders")
    cli(PROJECT, *TRAINING, "--config.data.root=shards", "--workdir=packed", "--config.train.stop_at_step=2")
    assert final_state(tmp_path / "packed")["step"] == 2
    cli(PROJECT, "--workdir=packed", "--config.data.workers=1")
    assert_same_run(tmp_path / "packed", tmp_path / "folders")

    (tmp_path / "shards/train-000.tar").rename(tmp_path / "one.tar")
    printed = cli(PROJECT, "--workdir=packed", "--mode=predict", "--input=one.tar").out
    with tarfile.open(tmp_path / "one.tar") as file:
        names = sorted(f"{tmp_path}/one.tar/{name}" for name in file.getnames() if name.endswith(".png"))
    assert [json.loads(line)["input"] for line in printed.splitlines()] == names
    assert "--mode=eval" in cli(PROJECT, "--workdir=packed", "--config.data.root=shards", code=2).err


def test_two_processes_index_a_zip_file_together(tmp_path):
    source = write_image_folder(tmp_path / "source")
    for root in (source, pack(source, tmp_path / "root", "zip")):
        run_command(2, "classification", *TRAINING, f"--config.data.root={root}", f"--workdir={root}-run")
    assert_same_run(tmp_path / "root-run", tmp_path / "source-run")


def test_a_file_beyond_four_gibibytes_is_found(tmp_path):
    image = (write_image_folder(tmp_path / "source") / "train/red/0.png").read_bytes()
    with (tmp_path / "large.tar").open("wb") as file:  # With a hole, so that it takes no room.
        for name, size in (("a/large.png", 5 * 2**30), ("a/last.png", len(image))):
            entry = tarfile.TarInfo(name)
            entry.size = size
            file.write(entry.tobuf())
            if size == len(image):
                file.write(image + bytes(-size % 512 + 1024))
            else:
                file.seek(size, os.SEEK_CUR)
    folder = opened(tmp_path / "large.tar", tmp_path)
    assert packed.size_or_missing(folder / "a/large.png") == 5 * 2**30
    assert packed.read_bytes(folder / "a/last.png") == image


def write_tar(path, files):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as file:
        for name, content in files.items() if isinstance(files, dict) else files:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            file.addfile(entry, io.BytesIO(content))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.cls": b"1", "a.jpg": b"x", "b.jpg": b"y"}, "a has a label but b has none"),
        ({"a.cls": b"1", "a.jpg": b"x", "a.mask.png": b"y"}, "one label for a.jpg and a.mask.png"),
        ({"a.cls": b"../1", "a.jpg": b"x"}, "has the label '../1'"),
        ({"a.json": b'{"label": [1, 2]}', "a.jpg": b"x"}, "whole number"),
        ({"a.json": b"{", "a.jpg": b"x"}, "Cannot read the label of a"),
    ],
)
def test_a_sample_without_one_clear_label_is_refused(tmp_path, files, message):
    write_tar(tmp_path / "0.tar", files)
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "0.tar", tmp_path)


def test_two_archives_may_share_a_name_only_for_the_same_file(tmp_path):
    write_tar(tmp_path / "root/0.tar", {"cat/a.jpg": b"x"})
    write_tar(tmp_path / "root/1.tar", {"cat/a.jpg": b"x", "cat/b.jpg": b"y"})
    assert files_of(opened(tmp_path / "root", tmp_path)) == {"cat/a.jpg": b"x", "cat/b.jpg": b"y"}
    write_tar(tmp_path / "root/2.tar", {"cat/a.jpg": b"z"})
    with pytest.raises(UserError, match=r"different files named cat/a\.jpg"):
        opened(tmp_path / "root", tmp_path)


@pytest.mark.parametrize("in_place", [IMAGE_SUFFIXES, ()])
def test_no_table_hides_another_of_its_name(tmp_path, in_place):
    root = tmp_path / "root"
    write_tar(root / "0.tar", {"a.jpg": b"x", "labels.csv": b"a,cat", "README.md": b"0"})
    write_tar(root / "1.tar", {"b.jpg": b"y", "labels.csv": b"a,cat", "README.md": b"1"})
    (root / "README.md").write_text("Notes may differ.")
    (root / "labels.csv").write_text("a,cat")
    assert (archives.unpacked(root, tmp_path / "cache", in_place) / "labels.csv").read_text() == "a,cat"

    (root / "labels.csv").write_text("a,dog")
    with pytest.raises(UserError, match=r"labels\.csv differs from the file of that name in an archive"):
        archives.unpacked(root, tmp_path / "cache", in_place)

    (root / "labels.csv").unlink()
    write_tar(root / "1.tar", {"b.jpg": b"y", "labels.csv": b"b,dog"})
    with pytest.raises(UserError, match=r"different files named labels\.csv"):
        archives.unpacked(root, tmp_path / "cache", in_place)


def test_no_example_vanishes_from_an_archive_that_is_unpacked(tmp_path):
    with tarfile.open(tmp_path / "set.tar", "w") as file:
        link = tarfile.TarInfo("cat/b.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, "a.jpg"
        file.addfile(link)
        for content in (b"x", b"y"):
            entry = tarfile.TarInfo("cat/a.jpg")
            entry.size = len(content)
            file.addfile(entry, io.BytesIO(content))
    with pytest.raises(UserError, match=r"different files named cat/a\.jpg"):
        opened(tmp_path / "set.tar", tmp_path)


def test_other_files_are_unpacked_and_a_table_stays_beside_its_split(tmp_path):
    write_tar(tmp_path / "root/train.tar", {"a.jpg": b"x", "a.txt": b"note", "empty/.keep": b""})
    write_tar(tmp_path / "root/test.csv.tar", {"test.csv": bytes(70_000)})
    folder = opened(tmp_path / "root", tmp_path)
    assert (folder / "train/a.txt").read_bytes() == b"note" and (folder / "test.csv").stat().st_size == 70_000
    assert subfolders(folder) == ["train"] and packed.is_file(folder / "train/a.jpg")


def test_an_archive_with_links_is_unpacked(tmp_path):
    source = write_image_folder(tmp_path / "source")
    (source / "train/red/hard.png").hardlink_to(source / "train/red/0.png")
    (source / "train/red/soft.png").symlink_to("1.png")
    assert files_of(opened(pack(source, tmp_path / "root", "GNU tar"), tmp_path)) == files_of(source)


def test_damage_inside_a_zip_file_is_named(tmp_path):
    source = write_image_folder(tmp_path / "source")
    path = pack(source, tmp_path / "root", "stored zip") / "set.zip"
    image = (source / "test/red/0.png").read_bytes()
    path.write_bytes(path.read_bytes().replace(image, image[:-1] + b"?"))
    with pytest.raises(CorruptFile, match=r"set\.zip/test/red/0\.png.*damaged"):
        decode_image(opened(path, tmp_path) / "test/red/0.png")


def samples(keys, start=0):
    for number, key in enumerate(keys, start):
        yield f"{key}.png", str(number).encode()
        yield f"{key}.json", json.dumps({"label": "ab"[number % 2]}).encode()


def manifest_in(root, tmp_path):
    config = load_config(PROJECT, "folder")
    return read_manifest(config.data, opened(root, tmp_path), IMAGE_SUFFIXES, Screen(config))


def test_labels_under_keys_with_folders_are_the_classes(tmp_path):
    write_tar(tmp_path / "set.tar", samples(f"day{n // 4}/{n % 4}" for n in range(8)))
    manifest = manifest_in(tmp_path / "set.tar", tmp_path)
    assert (manifest.classes, len(manifest)) == (["a", "b"], 8)


def test_no_sample_of_a_shard_vanishes(tmp_path):
    write_tar(tmp_path / "restart.tar", samples([0, 1, 0, 1]))
    write_tar(tmp_path / "unfinished.tar", samples(range(20)))
    content = (tmp_path / "unfinished.tar").read_bytes()
    (tmp_path / "unfinished.tar").write_bytes(content[:20480].ljust(len(content), b"\0"))
    for number, name in enumerate(("train", "test", "extra")):
        write_tar(tmp_path / f"three/{name}-000.tar", samples(range(4), 4 * number))
    for root, message in (
        ("restart.tar", "keys restart"),
        ("unfinished.tar", "zeros"),
        ("three", "ignore=extra"),
    ):
        with pytest.raises(UserError, match=message):
            manifest_in(tmp_path / root, tmp_path)


def test_a_shard_of_the_same_size_and_time_is_read_anew(tmp_path):
    labels = []
    for start in (0, 1):
        write_tar(tmp_path / "set.tar", samples(range(3), start))
        os.utime(tmp_path / "set.tar", (1, 1))
        labels.append(manifest_in(tmp_path / "set.tar", tmp_path).labels.tolist())
    assert labels == [[0, 0, 1], [0, 1, 1]]


def test_a_link_to_a_parquet_file_gives_the_split_by_its_present_name(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    pyarrow = pytest.importorskip("pyarrow")
    (tmp_path / "root").mkdir()
    for split in ("dev", "train"):  # As in the hub's cache.
        rows = [{"image": f"{split}{label}".encode(), "label": label} for label in "ab"]
        parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / split)
        (tmp_path / f"root/{split}.parquet").symlink_to(tmp_path / split)
    assert list(manifest_in(tmp_path / "root", tmp_path).by_split()) == ["train", "val"]
    (tmp_path / "root/dev.parquet").rename(tmp_path / "root/test.parquet")
    assert list(manifest_in(tmp_path / "root", tmp_path).by_split()) == ["train", "test"]


def test_a_zip_files_names_may_be_utf8_without_saying_so(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as file:
        file.writestr("grXXn/1.png", "1")
    (tmp_path / "set.zip").write_bytes((tmp_path / "set.zip").read_bytes().replace(b"XX", "ü".encode()))
    assert files_of(opened(tmp_path / "set.zip", tmp_path)) == {"grün/1.png": b"1"}
