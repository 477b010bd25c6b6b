"""Fine-tuning, and weights from elsewhere."""

import argparse
import json
import os
import pathlib
import sys
import types

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from core import rng
from core.data.images import decode_image, resize
from core.errors import UserError
from core.nn import ResNet
from core.storage import Weights, read_weights
from projects.classification.main import PROJECT
from projects.classification.weights import import_weights
from tests.helpers import read_json, write_image_folder
from tests.projects.classification.timm_resnet import timm_resnet

TIMMS_VIEW = {"input_size": [3, 64, 64], "crop_pct": 0.95, "interpolation": "bicubic"}
UNTRAINED = ["--config=smoke", "--config.optim.lr=0", "--config.train.stop_at_step=1"]


def test_fine_tuning_keeps_the_head_only_for_the_same_classes(cli, tmp_path):
    folder = [
        "--config=folder",
        "--config.model.name=convnet",
        "--config.data.workers=0",
        "--config.train.epochs=2",
    ]
    write_image_folder(tmp_path / "colours")
    cli(PROJECT, *folder, "--config.data.root=colours", "--workdir=first")
    first = load_file(tmp_path / "first/last.safetensors")

    def start_from_first(workdir):
        arguments = ["--config.data.root=colours", "--config.init.weights=first", "--config.optim.lr=0"]
        log = cli(PROJECT, *folder, *arguments, f"--workdir={workdir}").err
        assert "Loaded" in (tmp_path / workdir / "log.txt").read_text()
        tuned = load_file(tmp_path / workdir / "last.safetensors")
        assert torch.equal(tuned["layers.0.0.conv.weight"], first["layers.0.0.conv.weight"])
        has_same_head = torch.equal(tuned["logits.weight"], first["logits.weight"])
        return has_same_head, "Left as initialised: logits" in log

    assert start_from_first("same") == (True, False)
    for split in ("train", "test"):
        (tmp_path / "colours" / split / "red").rename(tmp_path / "colours" / split / "scarlet")
    assert start_from_first("renamed") == (False, True)


def test_mismatched_weights_exit_2_unless_partial_loading_is_asked_for(cli, tmp_path):
    cli(PROJECT, *UNTRAINED, "--config.model.name=resnet20", "--workdir=shallow")
    deeper = [*UNTRAINED, "--config.model.name=resnet32", "--config.init.weights=shallow", "--workdir=deep"]
    for mode in ("train", "eval"):
        error = cli(PROJECT, *deeper, f"--mode={mode}", code=2).err
        assert "missing: layers.0.3" in error and "--config.model.name=resnet20" in error
    assert not (tmp_path / "deep").exists()
    assert "Loaded 116 of 188 tensors" in cli(PROJECT, *deeper, "--config.init.strict=false").err


@pytest.mark.parametrize("content", [b"", b"not weights at all", b"PK\x03\x04cut short"])
def test_a_file_that_is_not_weights_is_named(cli, tmp_path, content):
    (tmp_path / "odd.pt").write_bytes(content)
    assert "odd.pt" in cli(PROJECT, *UNTRAINED, "--config.init.weights=odd.pt", code=2).err


@pytest.mark.parametrize("finished", [False, True])
def test_upstreams_pickled_modules(cli, tmp_path, monkeypatch, finished):
    package = types.ModuleType("classification.models")
    package.Model = type("Model", (nn.Module,), {"__module__": package.__name__})

    def pickled(favourite):
        model = package.Model()
        model.logits = nn.Sequential(nn.Linear(784, 4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 3))
        model.logits[3].bias.data[favourite] = 50
        model.model_type = "mlp"
        model.in_channels = 784
        model.num_classes = 3
        model.classes = ["a", "b", "c"]
        return model.half()

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "classification", package)
        patch.setitem(sys.modules, "classification.models", package)
        if finished:
            models = {"model": pickled(2), "model_ema": None}
        else:
            models = {"model": pickled(0), "model_ema": pickled(2)}
        torch.save({"epoch": -1, "best_accuracy": 0.5, "optimizer": None, **models}, tmp_path / "best.pt")
    Image.new("L", (28, 28)).save(tmp_path / "blank.png")
    arguments = ["--mode=predict", "--input=blank.png", "--config.init.weights=best.pt"]
    assert "--config" in cli(PROJECT, *arguments, code=2).err
    [line] = cli(PROJECT, *arguments, "--config=mnist_mlp", "--config.model.hidden_channels=4").lines
    assert line["label"] == "c"


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50"])
def test_timm_resnets_compute_the_same_function(tmp_path, name):
    tensors, forward = timm_resnet(name)
    save_file(tensors, tmp_path / "model.safetensors")
    weights = import_weights(tmp_path / "model.safetensors")
    assert weights.config["model"] == {"name": name}
    model = ResNet(name, 3, 7).eval()
    images = rng.normal(rng.key(0), (2, 3, 40, 40))
    model.load_state_dict(weights.tensors)
    torch.testing.assert_close(model(images), forward(images), rtol=1e-4, atol=1e-4)


def test_hub_weights_by_name(cli, tmp_path, monkeypatch):
    import huggingface_hub

    def fetch(repository, file):
        if repository != "someone/resnet18":
            raise OSError("404 Client Error.\nA long explanation.")
        if file == "config.json":
            (tmp_path / file).write_text(json.dumps({"pretrained_cfg": TIMMS_VIEW}))
        else:
            save_file(timm_resnet("resnet18")[0], tmp_path / file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    write_image_folder(tmp_path / "data", count=1)
    arguments = ["--config=folder", "--config.data.root=data", "--config.train.epochs=1"]
    arguments += ["--config.data.workers=0", "--config.data.image_size=32"]
    error = cli(PROJECT, *arguments, "--config.init.weights=hf:someone/typo", code=2).err
    assert "hf:someone/typo: 404" in error
    log = cli(PROJECT, *arguments, "--config.init.weights=hf:someone/resnet18").err
    assert "Left as initialised: logits.weight" in log
    assert "data.keep_aspect=True, data.interpolation=bicubic" in log


@pytest.fixture(scope="module")
def resnet18():
    return timm_resnet("resnet18")


def photo(path):
    """A smooth synthetic picture that is wider than high."""
    path.parent.mkdir(parents=True, exist_ok=True)
    small = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    picture = Image.fromarray(small).resize((150, 100))
    picture.save(path)
    return picture


def normalised(pixels, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    values = torch.tensor(np.array(pixels)) / 255
    return ((values - torch.tensor(mean)) / torch.tensor(std)).permute(2, 0, 1)[None]


def predicted_probabilities(cli, weights, *flags):
    command = ["--config=folder", "--mode=predict", "--input=photos", f"--config.init.weights={weights}"]
    [line] = cli(PROJECT, *command, "--config.data.workers=0", *flags).lines
    return [entry["probability"] for entry in line["top5"]]


def top_five(logits):
    return pytest.approx(logits[0].softmax(0).topk(5).values.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("view", "flags", "resized", "box", "interpolation"),
    [
        (TIMMS_VIEW, [], (100, 67), (18, 2, 82, 66), Image.BICUBIC),
        (TIMMS_VIEW | {"crop_mode": "squash"}, [], (67, 67), (2, 2, 66, 66), Image.BICUBIC),
        (TIMMS_VIEW, ["--config.data.eval_zoom=1"], (96, 64), (16, 0, 80, 64), Image.BICUBIC),
        (None, [], (384, 256), (80, 16, 304, 240), Image.BILINEAR),
    ],
)
def test_timms_and_torchvisions_weights_bring_their_resizing(
    cli, tmp_path, resnet18, view, flags, resized, box, interpolation
):
    tensors, forward = resnet18
    save_file(tensors, tmp_path / "model.safetensors")
    if view:
        (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": view}))
    pixels = photo(tmp_path / "photos/a.png").resize(resized, interpolation).crop(box)
    assert predicted_probabilities(cli, "model.safetensors", *flags) == top_five(forward(normalised(pixels)))


def test_timms_weights_bring_their_mean_and_std(cli, tmp_path, resnet18):
    tensors, forward = resnet18
    save_file(tensors, tmp_path / "model.safetensors")
    statistics = {"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.4, 0.3]}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": TIMMS_VIEW | statistics}))
    pixels = photo(tmp_path / "photos/a.png").resize((100, 67), Image.BICUBIC).crop((18, 2, 82, 66))
    expected = forward(normalised(pixels, **statistics))
    assert predicted_probabilities(cli, "model.safetensors") == top_five(expected)


def test_an_antialiased_resnet_is_not_taken_for_a_plain_one(tmp_path):
    tensors = {"conv1.weight": torch.zeros(1), "layer1.0.conv1.weight": torch.zeros(1)}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnetblur50"}))
    with pytest.raises(UserError, match="timm:resnetblur50"):
        import_weights(tmp_path / "model.safetensors")


def test_upstreams_weights_bring_their_squashed_and_cropped_view(cli, tmp_path):
    with rng.seeded(rng.key(0)):
        model = ResNet("resnet20", 3, 5).eval()
    weights = Weights(model.state_dict(), {"model": {"name": "resnet20"}}, {"classes": list("abcde")})
    save_upstreams_checkpoint(weights, tmp_path / "best.pt")
    for name in "abcde":
        photo(tmp_path / f"scored/{name}/a.png")
    photo(tmp_path / "photos/a.png")
    # round(1.143 · 32) is 37, and half of its margin rounds to 2.
    pixels = resize(decode_image(tmp_path / "photos/a.png"), 37, 37)[:, 2:34, 2:34]
    logits = model(normalised(pixels.permute(1, 2, 0).numpy())).detach()
    flags = ["--config.model.name=resnet20"]
    assert predicted_probabilities(cli, "best.pt", *flags) == top_five(logits)

    flags += ["--config=folder", "--config.init.weights=best.pt", "--config.data.workers=0"]
    cli(PROJECT, *flags, "--mode=eval", "--config.data.root=scored", "--workdir=scores")
    loss = read_json(tmp_path / "scores/eval.json")["metrics"]["test/loss"]
    assert loss == pytest.approx(-float(logits.log_softmax(1).mean()), rel=1e-5)


def save_upstreams_checkpoint(weights, path):
    """A tree of plain modules with the attributes of upstream's root."""
    root = nn.Module()
    for name, tensor in weights.tensors.items():
        *parents, leaf = name.split(".")
        module = root
        for parent in parents:
            if parent not in module._modules:
                module.add_module(parent, nn.Module())
            module = module._modules[parent]
        module.register_buffer(leaf, tensor)
    root.model_type = weights.config["model"]["name"]
    root.classes = weights.spec["classes"]
    torch.save({"model": root, "model_ema": None}, path)


def test_an_upstream_vits_positions_give_its_size(tmp_path):
    tensors = {"stem.conv.weight": torch.zeros(8, 3, 16, 16), "pos_embed": torch.zeros(1, 37, 8)}
    torch.save(tensors, tmp_path / "vit.pt")
    assert import_weights(tmp_path / "vit.pt").spec == {"image_size": 96}


def test_a_saved_run_keeps_the_view_that_it_began_with(cli, tmp_path, resnet18):
    save_file(resnet18[0], tmp_path / "model.safetensors")
    write_image_folder(tmp_path / "data", count=1)
    flags = ["--config=folder", "--config.data.root=data", "--config.init.weights=model.safetensors"]
    flags += ["--config.data.workers=0", "--config.data.image_size=32", "--config.train.epochs=2"]
    cli(PROJECT, *flags, "--workdir=run", "--config.train.stop_at_step=1")
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": TIMMS_VIEW}))
    cli(PROJECT, *flags, "--workdir=run")
    data = read_weights("run").config["data"]
    assert (data["eval_zoom"], data["keep_aspect"], data["interpolation"]) == (256 / 224, True, "bilinear")


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


WRAPPINGS = {
    "plain.pth": lambda x: x,
    "compiled.pth": lambda x: prefixed("_orig_mod.module.", x),
    "timm.pth.tar": lambda x: {"arch": "resnet18", "state_dict": x, "args": argparse.Namespace(lr=0.1)},
    "torchvision.pth": lambda x: {"model": x, "epoch": 3},
    "tutorial.pt": lambda x: {"model_state_dict": prefixed("module.", x), "loss": torch.ones(())},
    "lightning.ckpt": lambda x: {"epoch": 3, "state_dict": prefixed("model.", x)},
    "with a loss.ckpt": lambda x: {"state_dict": prefixed("net.", x) | {"criterion.weight": torch.ones(7)}},
    "renamed.pt": lambda x: {
        "pytorch-lightning_version": "2.5.0",
        "state_dict": prefixed("backbone._orig_mod.", x),
        "hyper_parameters": {"data": pathlib.Path("data")},
    },
}


@pytest.mark.parametrize("name", WRAPPINGS)
def test_wrapped_weights_predict_as_the_network_does(cli, tmp_path, resnet18, name):
    tensors, forward = resnet18
    torch.save(WRAPPINGS[name](tensors), tmp_path / name)
    pixels = photo(tmp_path / "photos/a.png").resize((54, 36), Image.BILINEAR).crop((11, 2, 43, 34))
    found = predicted_probabilities(cli, name, "--config.data.image_size=32", "--config.data.eval_zoom=1.125")
    assert found == top_five(forward(normalised(pixels)))


def test_a_wrapper_opens_no_way_around_the_allow_list(tmp_path):
    torch.save({"state_dict": {"w": torch.ones(1)}, "callback": os.getcwd}, tmp_path / "x.ckpt")
    with pytest.raises(UserError, match="getcwd, which is not on the allow-list"):
        import_weights(tmp_path / "x.ckpt")
