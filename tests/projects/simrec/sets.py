"""Writes small synthetic grounding sets in each layout."""

import csv
import json
import pickle
from typing import NamedTuple

import numpy as np
from PIL import Image

from core.config import extended
from projects.simrec import data
from projects.simrec.configs import smoke


class Thing(NamedTuple):
    """An object in the picture of its `number`, whose size is (width, height). Its box is (x, y, w, h)."""

    number: int
    size: tuple
    box: tuple
    sentence: str
    split: str

    @property
    def corners(self):
        x, y, w, h = self.box
        return [x, y, x + w, y + h]

    @property
    def outline(self):
        left, top, right, bottom = self.corners
        return [[left, top, right, top, right, bottom, left, bottom]]


def things(count=12, size=(96, 64)):
    """Boxes at the left edge and near the right one, in turn. The last four are for testing."""
    width, height = size
    found = []
    for number in range(1, count + 1):
        side = ("left", "right")[number % 2]
        box = (width * 5 // 8 if side == "right" else 0, height // 4, width // 4, height // 2 + number % 3)
        found.append(Thing(number, size, box, f"the {side} box", "train" if number <= count - 4 else "test"))
    return found


def draw(path, thing, **options):
    """A red box on dark noise."""
    pixels = np.random.default_rng(thing.number).integers(60, size=(*thing.size[::-1], 3), dtype=np.uint8)
    left, top, right, bottom = thing.corners
    pixels[top:bottom, left:right] = (220, 0, 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def write_rows(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)


def named(names, values):
    return dict(zip(names.split(), values, strict=True))


def corner_and_size(thing):
    return named("x y w h", thing.box) | {"split": thing.split}


def write_table(root, objects, cells=corner_and_size, name="boxes.csv", image="images/{0.number}.png"):
    """`cells` gives a row's columns besides the image and the expression."""
    for thing in objects:
        draw(root / image.format(thing), thing)
    rows = [{"image": image.format(x), "expression": x.sentence} | cells(x) for x in objects]
    write_rows(root / name, rows)


NAMES_2014 = "train2014/COCO_train2014_{:012d}.jpg"
NAMES_2017 = "train2017/{:012d}.jpg"


def write_release(root, objects, names=NAMES_2014, dataset="refcoco", scheme="unc"):
    """Whatever the files' `names`, the annotations have those of COCO 2014, as RefCOCO's do."""
    images = []
    annotations = []
    refs = []
    for place, thing in enumerate(objects):
        draw(root / "images" / names.format(thing.number), thing)
        file_name = f"COCO_train2014_{thing.number:012d}.jpg"
        images.append({"id": thing.number, "file_name": file_name} | named("width height", thing.size))
        annotation = {"id": place, "image_id": thing.number, "bbox": thing.box, "segmentation": thing.outline}
        annotations.append(annotation)
        sentences = [{"sent": thing.sentence}]
        refs.append({"ann_id": place, "image_id": thing.number, "split": thing.split, "sentences": sentences})
    (root / dataset).mkdir()
    (root / dataset / "instances.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    (root / dataset / f"refs({scheme}).p").write_bytes(pickle.dumps(refs, 2))


def write_prepared(root, objects, names=NAMES_2014):
    splits = {}
    (root / "masks/refcoco").mkdir(parents=True)
    for place, thing in enumerate(objects):
        draw(root / "images" / names.format(thing.number), thing)
        left, top, right, bottom = thing.corners
        mask = np.zeros(thing.size[::-1], np.uint8)
        mask[top:bottom, left:right] = 1
        np.save(root / f"masks/refcoco/{place}.npy", mask)
        record = {"iid": thing.number, "bbox": thing.box, "refs": [thing.sentence], "mask_id": place}
        splits.setdefault(thing.split, []).append(record)
    (root / "anns").mkdir()
    (root / "anns/refcoco.json").write_text(json.dumps(splits))


def load(root, base=smoke, spec=None, text=(), **options):
    """The data under `root`, with some keys of the data section."""
    options = {"dataset": "table", "root": str(root)} | options
    return data.load(extended(base.get_config(), data=options, text=dict(text)), spec)


def assert_reads_back(found, objects):
    """Each split has its objects' sentences and boxes, on pictures of the right size that are red there."""
    assert set(found.splits) == {thing.split for thing in objects}
    for split, source in found.splits.items():
        expected = [thing for thing in objects if thing.split == split]
        for referent, thing in zip(source.referents, expected, strict=True):
            picture = source.picture(referent)
            assert list(referent.sentences) == [thing.sentence]
            assert picture.shape[1:] == thing.size[::-1]
            np.testing.assert_allclose(referent.corners_in(*picture.shape[1:]), thing.corners, atol=1e-6)
            left, top, right, bottom = thing.corners
            assert picture[0, top:bottom, left:right].float().mean() > 140
