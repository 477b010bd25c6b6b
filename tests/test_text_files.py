"""Each line-based format, saved in the ways that people save text, gives what the clean file gives."""

import re

import numpy as np
import pytest

from core.errors import UserError
from third_party import glove, imagenet, lfw, ntu, recordio
from third_party.lfw import rfw

JOINTS = "".join(f"0.{joint} -1.5 3.25 0 0\n" for joint in range(25))
LANDMARKS = " ".join(f"{number}.5" for number in range(10))
FORMATS = {
    "pairs.txt": (
        "2 1\nAnn 1 4\nAnn 1 Bo 2\nCy 2 3\nCy 2 Di 1\n",
        lambda x: [p[:3] for p in lfw.read_pairs(x, [2])],
    ),
    "pairs_CALFW.txt": (
        "Ann_0001.jpg 1\nAnn_0002.jpg 1\nAnn_0001.jpg 0\nBo_0001.jpg 0\n",
        lambda x: [p[:3] for p in lfw.read_pairs(x)],
    ),
    "African_lmk.txt": (
        f"African/m1/m1_0001.jpg 0 {LANDMARKS}\nAfrican/m2/m2_0001.jpg 1 {LANDMARKS}\n",
        rfw.read_landmarks,
    ),
    "train.idx": ("0 0\n2 96\n1 40\n", recordio.read_index),
    "glove.txt": (
        "the 0.5 -1.25\n2 3.0 1e-3\ncup 5.0 6.5\n",
        lambda x: glove.read_vectors(x, {"the", "2", "cup"}, 2),
    ),
    "clip.skeleton": ("2\n" + f"1\n72057594037931101 0 0.25\n25\n{JOINTS}" * 2, ntu.read_tracks),
}


def decimal_commas(text):
    return re.sub(r"(\d)\.(\d)", r"\1,\2", text)


WAYS = {
    "BOM and CRLF": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CR, and none at the end": lambda text: text.strip().replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "wide spaces": lambda text: text.replace(" ", "   ").encode(),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "commas": lambda text: text.replace(" ", ",").encode(),
    "commas and spaces": lambda text: text.replace(" ", ", ").encode(),
    "decimal commas": lambda text: decimal_commas(text).encode(),
    "semicolons and decimal commas": lambda text: decimal_commas(text).replace(" ", ";").encode(),
    "a title": lambda text: f"Exported data, 2024\n{text}".encode(),
    "a title below a blank row": lambda text: f"\nExported data\n{text}".encode(),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", FORMATS)
def test_the_clean_files_result(tmp_path, name, way):
    text, read = FORMATS[name]
    path = tmp_path / name
    path.write_text(text)
    expected = read(path)
    path.write_bytes(WAYS[way](text))
    assert len(expected) > 0
    np.testing.assert_equal(read(path), expected)


@pytest.mark.parametrize("way", [way for way in WAYS if "title" not in way])
def test_tiny_imagenets_annotations(tmp_path, way):
    path = tmp_path / "val_annotations.txt"
    path.write_bytes(WAYS[way]("val_a.JPEG n01 0 32 44 62\nval_b.JPEG n02 52 55 57 59\n"))
    listing = imagenet.validation_labels(tmp_path)
    assert listing.files == ["val_a.JPEG", "val_b.JPEG"]
    assert [row.labels for row in listing.rows] == [("n01",), ("n02",)]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("pairs.txt", "Cy 2 3", "Cy two 3", "line 4"),
        ("train.idx", "2 96", "2", "line 2"),
        ("glove.txt", "6.5\n", "", "line 3"),
        ("glove.txt", "6.5", "nan", "line 3"),
        ("clip.skeleton", "2\n1\n", "1\n1\n", "goes on after line 29"),
        ("clip.skeleton", "0.7 -1.5 3.25 0 0", "0.7 -1.5 3.2", "line 12"),
    ],
)
def test_a_damaged_line_is_named(tmp_path, name, old, new, message):
    text, read = FORMATS[name]
    (tmp_path / name).write_text(text.replace(old, new, 1))
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name)
