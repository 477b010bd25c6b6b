"""Detection, alignment and the refusal of photographs.

The synthetic photographs show red squares with a pattern inside. A stand-in for OpenCV's network finds
those and gives their known landmarks. The real network runs only where FACE_DETECTOR names its file.
"""

import os
import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from core import runs
from core.data import history
from core.data.images import decode_image
from core.errors import UserError
from projects.invreg import data, predict, task
from projects.invreg.configs import smoke
from projects.invreg.data.crops import Cropper, fitted
from projects.invreg.main import PROJECT
from tests.helpers import read_json
from tests.projects.invreg.synthetic_sets import NO_PAIRS, config_for, write_face, write_people
from third_party import insightface, yunet

needs_yunet = pytest.mark.skipif(not os.environ.get("FACE_DETECTOR"), reason="FACE_DETECTOR is not set")


class SquareFinder:
    """Has the interface of cv2.FaceDetectorYN, and so takes BGR. Red marks a face."""

    calls = 0

    def setInputSize(self, size):
        self.size = size

    def detect(self, pixels):
        assert pixels.shape == (*self.size[::-1], 3)
        self.calls += 1
        rows = []
        for down, across in ndimage.find_objects(ndimage.label(pixels[:, :, 2] > 127)[0]):
            corner, side = np.array([across.start, down.start]), across.stop - across.start
            landmarks = corner + (np.array(insightface.TEMPLATE) + 0.5) * side / 112 - 0.5
            rows.append([*corner, side, side, *landmarks.flat, 0.9])
        return 1, np.array(rows) if rows else None


@pytest.fixture
def finder(monkeypatch):
    network = SquareFinder()
    monkeypatch.setattr(yunet, "_network", lambda weights: network)
    return network


@pytest.fixture
def detector(finder, tmp_path):
    (tmp_path / "yunet.onnx").write_bytes(b"stand-in")
    return tmp_path / "yunet.onnx"


def pattern(seed, side=112):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    pixels[:, :, 0] = 255
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR)


def write_photograph(path, *faces, size=(320, 240)):
    """Each face is a seed, its left and top, and its side."""
    photograph = Image.new("RGB", size)
    for seed, left, top, side in faces:
        photograph.paste(pattern(seed, side), (left, top))
    path.parent.mkdir(parents=True, exist_ok=True)
    photograph.save(path, compress_level=1)
    return path


def cropper_of(detector, tmp_path):
    return Cropper(config_for("", detector=str(detector), image_size=112, cache_dir=str(tmp_path)).data)


def test_faces_are_cut_out_the_prominent_one_first_and_detected_once(detector, finder, tmp_path):
    file = write_photograph(tmp_path / "a.png", (1, 0, 0, 120), (2, 125, 70, 112), (3, 250, 100, 30))
    crops, boxes = cropper_of(detector, tmp_path).faces(file)
    assert boxes.tolist() == [[125, 70, 237, 182], [0, 0, 120, 120], [250, 100, 280, 130]]
    np.testing.assert_array_equal(crops[0].permute(1, 2, 0), pattern(2))

    moved = shutil.copy(file, tmp_path / "b.png")
    assert cropper_of(detector, tmp_path).crop(moved).equal(crops[0]) and finder.calls == 1
    write_photograph(file, (4, 50, 50, 112))
    np.testing.assert_array_equal(cropper_of(detector, tmp_path).crop(file).permute(1, 2, 0), pattern(4))
    detector.write_bytes(b"other weights")
    cropper_of(detector, tmp_path).crop(moved)
    assert finder.calls == 3


def test_a_large_photograph_gives_each_face_once_and_without_aliasing(detector, tmp_path):
    file = write_photograph(tmp_path / "a.png", (1, 500, 250, 1000), (2, 50, 50, 40), size=(2000, 1500))
    pixels = np.array(Image.open(file))
    pixels[250:1250, 500:1500, 1] = np.arange(1000) % 2 * 200
    Image.fromarray(pixels).save(file, compress_level=1)
    crops, boxes = cropper_of(detector, tmp_path).faces(file)
    np.testing.assert_allclose(boxes, [[500, 250, 1500, 1250], [50, 50, 90, 90]], atol=7)
    np.testing.assert_allclose(crops[0][1, 4:-4, 4:-4], 100, atol=12)


def test_photographs_train_and_score_as_their_crops_do(cli, detector, tmp_path):
    for seed in range(24):
        name = f"p{seed // 3}/{seed}.png"
        others = [(99, 0, 0, 40)] if seed == 5 else []
        write_photograph(tmp_path / "photos" / name, (seed, 90 + seed, 60, 112), *others)
        write_photograph(tmp_path / "crops" / name, (seed, 0, 0, 112), size=(112, 112))
    write_photograph(tmp_path / "photos/p0/empty.png")
    flags = (
        *NO_PAIRS,
        "--config.data.holdout=0.25",
        "--config.train.epochs=1",
        "--config.train.batch_size=8",
    )
    photos = (*flags, "--config.data.root=photos", f"--config.data.detector={detector}")
    cli(PROJECT, *flags, "--config.data.root=crops", "--workdir=a")
    cli(PROJECT, *photos, "--workdir=b")
    summary = read_json(tmp_path / "b/summary.json")
    assert summary["metrics"] == read_json(tmp_path / "a/summary.json")["metrics"]
    assert {what: x["names"] for what, x in summary["passed_over"].items()} == {
        "photographs without a face": [f"{tmp_path}/photos/p0/empty.png"],
        "photographs' further faces, beside the most prominent one": [f"{tmp_path}/photos/p1/5.png"],
    }
    cli(PROJECT, *photos, "--mode=inspect", "--workdir=c")
    assert "empty.png" in (tmp_path / "c/inspect.html").read_text()

    moved = detector.rename(tmp_path / "moved.onnx")
    longer = ("--workdir=b", f"--config.data.detector={moved}", "--extend")
    cli(PROJECT, *longer, "--config.train.epochs=2")
    moved.write_bytes(b"other weights")
    assert "fingerprint" in cli(PROJECT, *longer, "--config.train.epochs=3", code=2).err


def test_predict_has_a_row_for_each_face_and_for_each_pair(cli, trained, detector, tmp_path):
    write_photograph(tmp_path / "in/both.png", (1, 130, 60, 112), (2, 0, 10, 112))
    write_photograph(tmp_path / "in/crop.png", (2, 0, 0, 112), size=(112, 112))
    write_photograph(tmp_path / "in/empty.png")
    flags = (f"--workdir={trained}", "--mode=predict", f"--config.data.detector={detector}")
    result = cli(PROJECT, *flags, "--input=in")
    first, second, crop = result.lines
    assert [row["box"] for row in result.lines] == [[130, 60, 242, 172], [0, 10, 112, 122], [0, 0, 112, 112]]
    np.testing.assert_allclose(second["embedding"], crop["embedding"], atol=1e-6)
    assert "1 photographs without a face: in/empty.png" in result.err and "each: in/both.png" in result.err

    (tmp_path / "pairs.txt").write_text("in/both.png in/empty.png\nin/both.png in/crop.png\n")
    rows = cli(PROJECT, *flags, "--pairs=pairs.txt").lines
    cosine = np.dot(first["embedding"], crop["embedding"])
    assert [row["score"] for row in rows] == [None, pytest.approx(cosine, abs=1e-5)]


@pytest.mark.parametrize("shape", [(250, 250), (120, 160), (200, 600)])
def test_one_photograph_among_crops_is_refused(cli, trained, tmp_path, shape):
    root = write_people(tmp_path / "faces", ["ann", "bo", "cy"])
    write_face(root / "bo/bo_0002.png", 0, shape)
    (tmp_path / "pairs.txt").write_text("ann 1 2\nann 1 bo 2\n")
    own = f"--workdir={trained}"
    scored = (f"--config.data.root={root}", "--config.data.val_pairs=", "--config.data.test_pairs=pairs.txt")
    for flags in (
        (*NO_PAIRS, f"--config.data.root={root}", "--mode=inspect"),
        (f"--config.init.weights={trained}", "--mode=eval", *scored),
        (own, "--mode=predict", f"--input={root}"),
        (own, "--mode=predict", f"--input={root}", "--pairs=pairs.txt"),
        (own, "--mode=predict", f"--input={root}/ann", f"--gallery={root}"),
    ):
        message = cli(PROJECT, *flags, code=2).err
        assert f"bo_0002.png is {shape[1]}×{shape[0]}" in message and "data.detector" in message
        cli(PROJECT, *flags, "--config.data.detector=none")


def test_a_run_of_an_earlier_release_keeps_resizing(trained, tmp_path, monkeypatch):
    root = write_people(tmp_path / "faces", ["ann", "bo"], images=8)
    write_face(root / "ann/ann_0001.png", 0, (250, 250))
    with history.following(history.History(is_legacy=True)):
        found = data.load(config_for(root))
    expected = fitted(decode_image(root / "ann/ann_0001.png"), 16)
    assert found.splits["train"].read(np.array([0]), None)["image"][0].equal(expected)
    monkeypatch.setattr(predict, "predict", lambda config, is_legacy: is_legacy)
    specs = (found.spec, runs.load(trained).spec, {"identities": 0})
    assert [task.build(smoke.get_config(), spec).predict() for spec in specs] == [True, False, False]


def test_where_the_weights_come_from(monkeypatch, tmp_path):
    for name in ("a_int8.onnx", "b.onnx"):
        (tmp_path / name).write_bytes(b"not a network")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: {"me/yunet": tmp_path}[name])
    assert yunet.locate("hf:me/yunet") == tmp_path / "b.onnx"
    for name in ("hf:me/other", str(tmp_path / "absent.onnx")):
        with pytest.raises(UserError, match=r"(?s)data\.detector.*libfacedetection"):
            yunet.locate(name)
    pixels = np.zeros((50, 50, 3), np.uint8)
    with pytest.raises(UserError, match="cannot run"):
        yunet.detect(tmp_path / "b.onnx", pixels)
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(UserError, match=r"purestep\[faces\]"):
        yunet.detect(tmp_path / "b.onnx", pixels)


@needs_yunet
@pytest.mark.parametrize("zoom", [1, 10])
def test_yunets_crops_are_like_insightfaces(real_data, tmp_path, zoom):
    cropper = cropper_of(os.environ["FACE_DETECTOR"], tmp_path)
    for name in ("lfw_photos", "lfw_aligned"):
        shutil.unpack_archive(real_data(name) / f"{name}.tar.gz", tmp_path)
    correlations = []
    for file in sorted((tmp_path / "lfw_photos").rglob("*.jpg"))[:: 40 * zoom]:
        theirs = tmp_path / "lfw_aligned/images" / file.parent.name / file.name
        Image.open(file).resize((250 * zoom, 250 * zoom)).save(tmp_path / "zoomed.bmp")
        ours = cropper.crop(tmp_path / "zoomed.bmp")
        correlations.append(np.corrcoef(ours.flatten(), decode_image(theirs).flatten())[0, 1])
    assert np.median(correlations) > 0.8
