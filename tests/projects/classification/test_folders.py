"""A user's own images, from training to prediction and export."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from core import rng
from core.data.history import History, following
from core.data.images import decode_image, resize
from core.data.sampling import base_rows
from projects.classification.configs import defaults
from projects.classification.data import default_spec
from projects.classification.data.preprocessing import Preprocessing
from projects.classification.main import PROJECT
from tests.helpers import read_json, write_image_folder

SMALL = [
    "--config=folder",
    "--config.model.name=convnet",
    "--config.data.workers=0",
    "--config.train.batch_size=4",
]


def test_predict_and_onnx_agree_with_eval(cli, tmp_path):
    import onnxruntime

    root = write_image_folder(tmp_path / "data")
    cli(PROJECT, *SMALL, "--config.data.root=data", "--config.data.eval_zoom=1.2", "--workdir=run")
    metrics = read_json(tmp_path / "run/summary.json")["metrics"]
    assert metrics["test/top1"] == 100
    assert "--weights=last" in cli(PROJECT, "--workdir=run", "--mode=eval", "--weights=best", code=2).err

    shutil.move(root / "test", tmp_path / "photos")
    shutil.rmtree(root)
    lines = cli(
        PROJECT, "--config.init.weights=run/last.safetensors", "--mode=predict", "--input=photos"
    ).lines
    assert len(lines) == 18
    assert all(line["label"] == line["input"].split("/")[1] == line["top5"][0]["label"] for line in lines)
    probabilities = [line["probability"] for line in lines]
    assert -np.log(probabilities).mean() == pytest.approx(metrics["test/loss"], rel=1e-4)
    assert sum(entry["probability"] for entry in lines[0]["top5"]) == pytest.approx(1)

    cli(PROJECT, "--workdir=run", "--mode=export")
    session = onnxruntime.InferenceSession(tmp_path / "run/model.onnx")
    meta = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    start = round((meta["resize"] - meta["size"]) / 2)
    window = slice(start, start + meta["size"])
    pixels = np.stack(
        [resize(decode_image(tmp_path / line["input"]), meta["resize"], meta["resize"]) for line in lines]
    )
    mean = np.array(meta["mean"], np.float32)[:, None, None]
    std = np.array(meta["std"], np.float32)[:, None, None]
    [logits] = session.run(None, {"image": (pixels[:, :, window, window] / np.float32(255) - mean) / std})
    assert [meta["classes"][label] for label in logits.argmax(1)] == [line["label"] for line in lines]
    assert torch.from_numpy(logits).softmax(1).amax(1).tolist() == pytest.approx(probabilities, abs=1e-4)

    cli(PROJECT, "--workdir=run", "--mode=eval", "--config.data.root=photos")
    assert read_json(tmp_path / "run/eval.json")["metrics"] == metrics


@pytest.mark.parametrize(
    ("splits", "counts"),
    [
        (("train", "val"), {"val/count": 18}),
        (("train", "validation", "test"), {"val/count": 18, "test/count": 18}),
        (("train",), {"val/count": 5}),
        (("",), {"val/count": 5}),
    ],
)
def test_layouts(cli, tmp_path, splits, counts):
    write_image_folder(tmp_path / "data", splits)
    cli(PROJECT, *SMALL, "--config.data.root=data", "--config.train.epochs=1", "--workdir=run")
    cli(PROJECT, "--workdir=run", "--mode=eval")
    for file in ("summary.json", "eval.json"):
        metrics = read_json(tmp_path / "run" / file)["metrics"]
        assert {name: value for name, value in metrics.items() if "count" in name} == counts


def test_the_folder_config_needs_only_a_root(cli, tmp_path):
    write_image_folder(tmp_path / "data", count=1)
    cli(
        PROJECT,
        "--config=folder",
        "--config.data.root=data",
        "--workdir=run",
        "--config.train.stop_at_step=1",
    )
    assert read_json(tmp_path / "run/summary.json")["metrics"]["test/count"] == 3


def test_imagenets_val_never_chooses_the_weights(cli, tmp_path):
    write_image_folder(tmp_path / "data", ("train", "val"))
    cli(PROJECT, *SMALL, "--config.data.dataset=imagenet", "--config.data.root=data", "--workdir=run")
    assert "test/top1" in read_json(tmp_path / "run/summary.json")["metrics"]
    assert not (tmp_path / "run/best.safetensors").exists()


def test_a_corrupt_image_is_named_from_a_worker(cli, tmp_path):
    path = write_image_folder(tmp_path / "data") / "train/red/3.png"
    path.write_bytes(path.read_bytes()[:200])
    error = cli(PROJECT, *SMALL, "--config.data.root=data", "--config.data.workers=2", code=2).err
    assert "train/red/3.png" in error and "Traceback" not in error


def test_cropping_a_batch_in_the_step_equals_cropping_each_image_as_it_is_read():
    config = defaults(data={"dataset": "mnist"}, augment={"flip": 0.0})
    pipeline = Preprocessing(config, default_spec(config))
    keys = rng.key(0, torch.arange(16))
    images = rng.randint(keys, 256, (1, 28, 28)).to(torch.uint8)
    assert (pipeline.size, pipeline.padded, pipeline.crops_in_step) == (32, 40, True)
    assert torch.equal(pipeline.augment(images, keys), pipeline.normalize(pipeline.crop_each(images, keys)))


@pytest.mark.parametrize("crop", [0.0, 0.5])
@pytest.mark.parametrize("view", [{}, {"keep_aspect": True}, {"interpolation": "bicubic"}])
def test_decoding_only_a_crop_shows_the_same_part_of_the_picture(tmp_path, crop, view):
    y, x = np.mgrid[:400, :600]
    Image.fromarray(np.stack([y / 1.6, x / 2.4, 0 * x], 2).astype(np.uint8)).save(file := tmp_path / "a.jpg")
    config = defaults(data={"dataset": "folder", "image_size": 32, **view}, augment={"crop": crop})
    keys = rng.key(0, torch.arange(16))
    whole, partial = (
        Preprocessing(config, default_spec(config) | {"decodes_crops": on}).crop_each([file] * 16, keys).int()
        for on in (False, True)
    )
    assert (whole - partial).abs().max() <= 8
    assert torch.equal(whole, partial) == (crop == 0)


def test_a_run_that_began_with_whole_images_goes_on_with_them(tmp_path):
    config = defaults(data={"dataset": "folder", "root": str(write_image_folder(tmp_path / "data"))})
    spec = PROJECT.load_data(config, None).spec
    earlier = {name: value for name, value in spec.items() if name != "decodes_crops"}
    for past, expected in (
        (History(spec=spec), True),
        (History(spec=earlier), False),
        (History(spec=earlier, is_initial=True), True),
    ):
        with following(past):
            source, _ = base_rows(PROJECT.load_data(config, None).splits["train"])
        assert source.preprocessing.decodes_crops == expected
