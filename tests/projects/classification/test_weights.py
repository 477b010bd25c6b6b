"""Fine-tuning, and weights from elsewhere."""

import sys
import types

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from core import rng
from core.nn import RESNETS, ResNet
from projects.classification.main import PROJECT
from projects.classification.weights import import_weights
from tests.helpers import write_image_folder
from tests.reference import fill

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
        return torch.equal(
            tuned["logits.weight"], first["logits.weight"]
        ), "Left as initialised: logits" in log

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
        model.model_type, model.in_channels, model.num_classes, model.classes = "mlp", 784, 3, ["a", "b", "c"]
        return model.half()

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "classification", package)
        patch.setitem(sys.modules, "classification.models", package)
        models = (
            {"model": pickled(2), "model_ema": None}
            if finished
            else {"model": pickled(0), "model_ema": pickled(2)}
        )
        torch.save({"epoch": -1, "best_accuracy": 0.5, "optimizer": None, **models}, tmp_path / "best.pt")
    Image.new("L", (28, 28)).save(tmp_path / "blank.png")
    arguments = ["--mode=predict", "--input=blank.png", "--config.init.weights=best.pt"]
    assert "--config" in cli(PROJECT, *arguments, code=2).err
    assert (
        cli(PROJECT, *arguments, "--config=mnist_mlp", "--config.model.hidden_channels=4").lines[0]["label"]
        == "c"
    )


def timm_resnet(name):
    """Synthetic weights under timm's names, and that network's forward pass written out on them."""
    layout, shapes = RESNETS[name], {}

    def unit(conv, norm, *shape):
        shapes[f"{conv}.weight"] = shape
        shapes.update(
            {f"{norm}.{leaf}": shape[:1] for leaf in ("weight", "bias", "running_mean", "running_var")}
        )

    unit("conv1", "bn1", width := 64, 3, 7, 7)
    blocks = [
        (f"layer{s + 1}.{b}", out) for s, out in enumerate(layout.widths) for b in range(layout.depths[s])
    ]
    for block, out in blocks:
        convs = (
            [(out // 4, width, 1), (out // 4, out // 4, 3), (out, out // 4, 1)]
            if layout.bottleneck
            else [(out, width, 3), (out, out, 3)]
        )
        for n, (outputs, inputs, k) in enumerate(convs, 1):
            unit(f"{block}.conv{n}", f"{block}.bn{n}", outputs, inputs, k, k)
        if out != width:
            unit(f"{block}.downsample.0", f"{block}.downsample.1", out, width, 1, 1)
        width = out
    filled = fill.state_dict(shapes | {"fc.weight": (7, width), "fc.bias": (7,)}, 0)
    w = {key: torch.from_numpy(value) for key, value in filled.items()}

    def apply(x, conv, norm, stride=1):
        x = F.conv2d(x, w[f"{conv}.weight"], stride=stride, padding=w[f"{conv}.weight"].shape[-1] // 2)
        return F.batch_norm(
            x, *(w[f"{norm}.{leaf}"] for leaf in ("running_mean", "running_var", "weight", "bias"))
        )

    def forward(x):
        x = F.max_pool2d(apply(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for block, _ in blocks:
            stride, y = 2 if block.endswith(".0") and block != "layer1.0" else 1, x
            for n in range(1, 3 + layout.bottleneck):
                y = apply(
                    y.relu(),
                    f"{block}.conv{n}",
                    f"{block}.bn{n}",
                    stride if n == 1 + layout.bottleneck else 1,
                )
            if f"{block}.downsample.0.weight" in w:
                x = apply(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = (x + y).relu()
        return F.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])

    return w, forward


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50"])
def test_timm_resnets_compute_the_same_function(tmp_path, name):
    tensors, forward = timm_resnet(name)
    save_file(tensors, tmp_path / "model.safetensors")
    weights = import_weights(tmp_path / "model.safetensors")
    assert weights.config == {"model": {"name": name}}
    model, images = ResNet(name, 3, 7).eval(), rng.normal(rng.key(0), (2, 3, 40, 40))
    model.load_state_dict(weights.tensors)
    torch.testing.assert_close(model(images), forward(images), rtol=1e-4, atol=1e-4)


def test_hub_weights_by_name(cli, tmp_path, monkeypatch):
    import huggingface_hub

    def fetch(repository, file):
        if repository != "someone/resnet18":
            raise OSError("404 Client Error.\nA long explanation.")
        save_file(timm_resnet("resnet18")[0], tmp_path / file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    write_image_folder(tmp_path / "data", count=1)
    arguments = ["--config=folder", "--config.data.root=data", "--config.train.epochs=1"]
    assert (
        "hf:someone/typo: 404"
        in cli(PROJECT, *arguments, "--config.init.weights=hf:someone/typo", code=2).err
    )
    assert (
        "Left as initialised: logits.weight"
        in cli(PROJECT, *arguments, "--config.init.weights=hf:someone/resnet18").err
    )
