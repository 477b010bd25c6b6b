import dataclasses
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from core.data import ArraySource, Data
from core.data.folders import FileList
from core.datasets import fingerprints
from core.datasets.fingerprints import fingerprint
from core.launch.config_files import load_config
from projects.invreg.data import synthetic as faces
from projects.parallelformer.data import synthetic as motions
from projects.simrec.data import synthetic as scenes
from projects.vipformer.data import synthetic as shapes
from tests.helpers import read_json, write_image_folder
from tests.projects.registry import PROJECTS, synthetic_root


def flip_a_pixel(path):
    pixels = np.array(Image.open(path))
    pixels[:4, :4] = 255 - pixels[:4, :4]
    Image.fromarray(pixels).save(path)


def flip_a_byte(path, place=-3):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def move_an_outline(path):
    instances = read_json(path)
    instances["annotations"][0]["segmentation"][0][0] += 5
    path.write_text(json.dumps(instances))


def rename_a_class(path):
    path.write_text(path.read_text().replace("chair", "seat"))


def move_a_joint(path):
    lines = path.read_text().split("\n")
    lines[-9] = "0.5 " + lines[-9].partition(" ")[2]
    path.write_text("\n".join(lines))


CHANGES = [
    ("classification", "folder", None, "train/red/3.png", flip_a_pixel),
    ("classification", "folder", None, "test/red/3.png", flip_a_pixel),
    ("invreg", "smoke", faces, "*.rec", lambda path: flip_a_byte(path, path.stat().st_size // 2)),
    ("vipformer", "smoke", shapes, "**/01.png", flip_a_pixel),
    ("vipformer", "smoke", shapes, "ShapeNet/stool/*.ply", flip_a_byte),
    ("vipformer", "smoke_finetune", shapes, "*/shape_names.txt", rename_a_class),
    ("parallelformer", "smoke", motions, "**/*.skeleton", move_a_joint),
    ("simrec", "smoke_mcn", scenes, "images/0.png", flip_a_pixel),
    ("simrec", "smoke_mcn", scenes, "*/instances.json", move_an_outline),
]


@pytest.mark.parametrize(("name", "recipe", "generator", "pattern", "change"), CHANGES)
def test_data_may_be_copied_but_no_file_may_change(tmp_path, name, recipe, generator, pattern, change):
    config = load_config(PROJECTS[name], recipe)
    if name == "invreg":  # Data with a root may not test on its validation pairs.
        config.data.test_pairs = ("synthetic_minority",)
    source = synthetic_root(generator, config) if generator else write_image_folder(tmp_path / "source")

    def of(folder):
        config.data.root = str(tmp_path / folder)
        return fingerprint(PROJECTS[name].load_data(config, None))

    for folder in ("first", "second"):
        shutil.copytree(source, tmp_path / folder, copy_function=shutil.copyfile)
    assert of("first") == of("second")
    change(min((tmp_path / "second").glob(pattern)))
    assert of("first") != of("second")


def test_the_pixels_of_a_mask_file_count(tmp_path):
    for name in ("photo", "mask"):
        Image.fromarray(np.zeros((32, 32), np.uint8)).save(tmp_path / f"{name}.png")
    rows = "".join(f"photo.png,cup,1,1,9,9,mask.png,{split}\n" for split in ("train", "val"))
    (tmp_path / "boxes.csv").write_text("image,text,x,y,w,h,mask,split\n" + rows)
    config = load_config(PROJECTS["simrec"], "smoke_mcn")
    config.data.update(root=str(tmp_path), dataset="table", overlap="any", box_format="xywh")
    before = fingerprint(PROJECTS["simrec"].load_data(config, None))
    flip_a_pixel(tmp_path / "mask.png")
    assert fingerprint(PROJECTS["simrec"].load_data(config, None)) != before


@dataclasses.dataclass
class Files:
    files: FileList

    def __len__(self):
        return len(self.files)

    def contents(self):
        return [self.files]


def test_a_large_set_has_every_size_looked_at_and_a_sample_read(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "WHOLE_FILES", 100)
    monkeypatch.setattr(fingerprints, "_SAMPLES", 10)
    monkeypatch.setattr(fingerprints, "_FILES_PER_TASK", 7)
    for number in range(200):
        (tmp_path / str(number)).write_text("a")
    data = Data({"train": Files(FileList(tmp_path, map(str, range(200))))})
    hash_of_head = mock.Mock(wraps=fingerprints._hash_of_head)
    monkeypatch.setattr(fingerprints, "_hash_of_head", hash_of_head)
    seen = [fingerprint(data)]
    assert len(hash_of_head.call_args_list) == 10
    for name, content in (("199", "longer"), ("20", "b")):
        (tmp_path / name).write_text(content)
        seen.append(fingerprint(data))
    assert len(set(seen)) == 3


def test_one_value_of_an_array_counts():
    images = np.zeros((1000, 300), np.uint8)
    before = fingerprint(Data({"train": ArraySource(x=images)}))
    images[777, 123] = 1
    assert fingerprint(Data({"train": ArraySource(x=images)})) != before


def test_files_that_are_listed_by_absolute_paths_hash_as_the_same_files(tmp_path):
    (tmp_path / "mask.png").write_bytes(b"pixels")
    relative = FileList(tmp_path, ["mask.png"])
    absolute = FileList(tmp_path / "elsewhere", [str(tmp_path / "mask.png")])
    assert fingerprints.digest_of(absolute) == fingerprints.digest_of(relative)
