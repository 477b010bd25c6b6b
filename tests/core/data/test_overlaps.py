"""Examples that are both trained on and scored."""

import shutil

import numpy as np
import pytest

from core.data import ArraySource, Data, Subset, overlaps
from core.data.folders import FileList
from core.data.overlaps import warn_of_overlaps
from projects.classification import configs, data
from tests.helpers import write_image_folder


class Inputs(ArraySource):
    def __init__(self, inputs):
        super().__init__(row=np.arange(len(inputs)))
        self.inputs = lambda: inputs


def files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return Inputs(FileList(root, contents))


@pytest.mark.parametrize(
    ("trained", "scored", "content", "copies", "namesakes"),
    [
        ("train/cat/a.jpg", "test/dog/b.jpg", "same", 1, False),
        ("train/cat/a.jpg", "test/cat/a.jpg", "same", 1, False),
        ("train/cat/a.jpg", "test/cat/a.png", "else", 0, True),
        ("train_images/a.jpg", "test_images/a.jpg", "else", 0, True),
        ("cat/train/a.jpg", "cat/test/a.jpg", "else", 0, True),
        ("cat/train/a.jpg", "dog/test/a.jpg", "else", 0, False),
        ("train/cat/0001.jpg", "test/cat/0001.jpg", "else", 0, False),
    ],
)
def test_files_by_content_and_by_name(tmp_path, warned, trained, scored, content, copies, namesakes):
    splits = {"train": files(tmp_path, {trained: "same"}), "test": files(tmp_path, {scored: content})}
    assert warn_of_overlaps(Data(splits)) == {"test": copies}
    assert ("also in the training split" in warned.getvalue()) == bool(copies)
    assert ("may be copies" in warned.getvalue()) == namesakes


def test_a_large_set_is_compared_by_name_first(tmp_path, monkeypatch):
    monkeypatch.setattr(overlaps, "_MOST_FILES", 2)
    train = files(tmp_path, {"train/1.jpg": "a", "train/2.jpg": "b", "train/3.jpg": "c"})
    test = files(tmp_path, {"test/2.jpg": "x", "test/3.jpg": "c"})
    assert warn_of_overlaps(Data({"train": train, "test": test})) == {"test": 1}


def test_rows_of_arrays_and_of_a_hold_out(warned):
    whole = Inputs(np.array([[0, 1], [2, 3], [4, 5], [0, 1], [6, 7]]))
    splits = {
        "train": Subset(whole, np.array([0, 1, 2])),
        "val": Subset(whole, np.array([3, 4])),
        "test": Inputs(np.array([[6, 7], [4, 5], [2, 3]])),
    }
    assert warn_of_overlaps(Data(splits)) == {"val": 1, "test": 2}
    assert "2 of the 3 test examples" in warned.getvalue() and "example 1, example 2" in warned.getvalue()


def test_a_copy_is_found_inside_archives(tmp_path, warned):
    source = write_image_folder(tmp_path / "source", count=2)
    shutil.copy(source / "train/red/1.png", source / "test/blue/copy.png")
    for split in ("train", "test"):
        shutil.make_archive(tmp_path / "root" / split, "zip", source / split)
    loaded = data.load(configs.defaults(data={"dataset": "folder", "root": str(tmp_path / "root")}))
    assert warn_of_overlaps(loaded) == {"test": 1}
    assert "test.zip/blue/copy.png" in warned.getvalue()
