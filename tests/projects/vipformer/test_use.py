"""Layouts, weights, prediction and export, through the command line."""

import shutil

import h5py
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from core import distributed, losses, rng, runs
from core.config import extended
from projects.vipformer.configs import smoke
from projects.vipformer.data import renderings, synthetic
from projects.vipformer.main import PROJECT
from tests.helpers import quick_first, read_json
from tests.processes import results
from tests.reference.golden import Golden


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("pretrained")
    runs.train(PROJECT, extended(smoke.get_config(), model={"heads": 4}), workdir)
    return workdir


@pytest.fixture
def own(tmp_path):
    """Synthetic rods and plates as class/split/file, of which all but one have a picture."""
    draws = np.random.default_rng(0)
    for name, sides in {"plate": (1, 1, 0.05), "rod": (1, 0.05, 0.05)}.items():
        for split, count in {"train": 11, "test": 3}.items():
            folder = tmp_path / "own/set" / name / split
            folder.mkdir(parents=True)
            for number in range(count):
                np.save(folder / f"s_{number}.npy", draws.normal(size=(20 + 9 * number, 3)) * sides)
                Image.new("RGB", (9, 7), (number, 0, 0)).save(folder / f"s_{number}_front.png")
    (tmp_path / "own/set/rod/train/s_1_front.png").unlink()
    return "--config.data.dataset=folder", f"--config.data.root={tmp_path / 'own'}", "--config.data.probe=own"


def test_a_folder_with_and_without_images(cli, own, tmp_path, monkeypatch):
    log = cli(PROJECT, "--config=smoke", *own, "--workdir=both", "--config.optim.name=sgd").err
    assert "1 shapes that have no image" in log and "21 train" in log
    assert read_json(tmp_path / "both/summary.json")["metrics"]["test_pairs/count"] == 6
    monkeypatch.setattr(renderings, "decode_image", None)
    cli(
        PROJECT,
        "--config=smoke",
        *own,
        "--config.loss.mode=imc-only",
        "--workdir=points",
        "--config.optim.name=adam",
    )
    assert not any(name.startswith("image.") for name in load_file(tmp_path / "points/last.safetensors"))
    for path in list(tmp_path.rglob("*.png")):
        path.unlink()
    assert "loss.mode=imc-only" in cli(PROJECT, "--config=smoke", *own, code=2).err


def test_finetuning_takes_its_architecture_from_the_weights_and_predicts(cli, own, pretrained, tmp_path):
    source = shutil.copytree(pretrained, tmp_path / "source")
    flags = (
        "--config=smoke_finetune",
        *own,
        f"--config.init.weights={source}",
        "--workdir=run",
        "--config.train.epochs=40",
        "--config.data.holdout=0",
    )
    log = cli(PROJECT, *flags, "--config.optim.lr=0.01", "--config.train.stop_at_step=3").err
    assert "model.heads=4" in log and "Left as initialised: classifier.0" in log
    shutil.rmtree(source)
    cli(PROJECT, *flags, "--config.optim.lr=0.01")
    lines = cli(PROJECT, "--workdir=run", "--mode=predict", "--input=own").lines
    hits = [f"/{line['label']}/" in line["input"] for line in lines if "/test/" in line["input"]]
    assert 100 * np.mean(hits) == pytest.approx(
        read_json(tmp_path / "run/summary.json")["metrics"]["test/top1"]
    )
    assert np.mean(hits) > 0.8


@pytest.mark.parametrize("centring", quick_first("all", "first3"))
@pytest.mark.thorough
def test_the_export_agrees_with_predict_even_on_repeated_points(cli, pretrained, tmp_path, centring):
    flags = (
        f"--config.init.weights={pretrained}",
        f"--config.model.centring={centring}",
        "--config.data.normalize=false",
    )
    clouds = np.random.default_rng(0).normal(size=(3, 48, 3)).astype(np.float32)
    clouds[1, 24:] = clouds[1, :24]
    clouds[2] = 1
    for number, count in enumerate((48, 24, 1)):
        np.save(tmp_path / f"{number}.npy", clouds[number, :count])
    expected = [line["embedding"] for line in cli(PROJECT, *flags, "--mode=predict", "--input=.").lines]
    cli(PROJECT, *flags, "--mode=export", "--workdir=out")
    [found] = onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(None, {"points": clouds})
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_upstreams_two_files_bring_their_centring(cli, tmp_path):
    tensors = Golden("vipformer").weights("pretrain_step")
    for part in ("pc", "img"):
        own = {name.removeprefix(f"{part}."): x for name, x in tensors.items() if name.startswith(part)}
        torch.save(own, tmp_path / f"{part}_model_best.pth")
    flags = ("--config=smoke", "--config.model.image_patch=4", "--config.data.image_size=16,24")
    flags += ("--config.model.cross_layers=1",)
    cli(PROJECT, *flags, "--config.init.weights=.", "--workdir=run", "--config.train.stop_at_step=1")
    assert read_json(tmp_path / "run/config.json")["model"]["centring"] == "first3"
    assert "Left as initialised" not in (tmp_path / "run/log.txt").read_text()
    assert (
        "holds the image encoder"
        in cli(PROJECT, *flags, "--config.init.weights=img_model_best.pth", code=2).err
    )
    (tmp_path / "img_model_best.pth").unlink()
    scores = cli(PROJECT, *flags, "--config.init.weights=pc_model_best.pth", "--mode=eval").out
    assert "top1" in scores and "retrieval" not in scores


@pytest.mark.parametrize(
    "names",
    [
        ("ScanObjectNN/main_split/train", "test"),
        ("h5_files/main_split/training_objectdataset", "test_objectdataset"),
    ],
)
def test_scanobjectnn_scores_weights_under_either_name(cli, pretrained, tmp_path, names):
    train = tmp_path / f"data/{names[0]}.h5"
    train.parent.mkdir(parents=True)
    for split, path in (("train", train), ("test", train.with_stem(names[1]))):
        shutil.copy(
            synthetic.folder(60, 64, cache_dir="") / f"modelnet40_ply_hdf5_2048/ply_data_{split}0.h5", path
        )
    flags = (
        f"--config.init.weights={pretrained}",
        "--mode=eval",
        "--config.data.root=data",
        "--config.data.probe=scanobjectnn",
    )
    cli(PROJECT, *flags, "--workdir=out")
    assert (
        read_json(tmp_path / "out/eval.json")["metrics"]["test/top1"]
        == read_json(pretrained / "summary.json")["metrics"]["test/top1"]
    )
    with h5py.File(train, "r+") as file:
        file["data"][7, 0, 0] = np.nan
    assert f"{train.name}: row 7 is not finite" in cli(PROJECT, *flags, code=2).err


def shard_loss(rank, gather):
    a, b = rng.normal(rng.key(distributed.rank() if rank is None else rank), (2, 5, 4))
    return float(losses.nt_xent(a, b, torch.ones(5), 0.1, gather=gather).mean())


def test_negatives_can_be_kept_to_each_rank():
    assert results(2, shard_loss, None, False) == [shard_loss(rank, True) for rank in range(2)]
