"""Grounding on pretrained image and text networks."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from core import backbones
from projects.simrec.configs import defaults
from projects.simrec.data.text import PretrainedTokenizer
from projects.simrec.model.pretrained import PretrainedBackbone, resize_map
from tests import tiny_models
from tests.helpers import read_json
from tests.projects.registry import PROJECTS
from tests.runs import assert_same_run

pytest.importorskip("transformers")
PROJECT = PROJECTS["simrec"]


def flags(config, **settings):
    return [f"--config={config}", *(f"--config.{key.replace('__', '.')}={x}" for key, x in settings.items())]


@pytest.mark.parametrize(("config", "name"), [("smoke", "dinov2"), ("smoke_mcn", "resnet")])
def test_cached_maps_give_the_steps_and_scores_of_images(cli, tmp_path, config, name):
    tiny_models.write_image_model(tmp_path / name, name)
    command = flags(
        config, model__backbone=f"./{name}", model__trained_stages=0, model__frozen_statistics=True
    )
    command += flags(
        config, augment__flip=0.5, augment__multi_scale="", augment__color_jitter=0, train__steps=2
    )[1:]
    cli(PROJECT, *command, "--workdir=plain")
    assert (
        "Computing the features"
        in cli(PROJECT, *command, "--config.train.cache_features", "--workdir=cached").err
    )
    plain, cached = (
        [json.loads(x) for x in (tmp_path / run / "metrics.jsonl").open()] for run in ("plain", "cached")
    )
    assert [x["train/loss"] for x in cached] == pytest.approx([x["train/loss"] for x in plain], rel=1e-4)
    cli(PROJECT, "--workdir=cached", "--mode=eval")
    scored, logged = (read_json(tmp_path / "cached" / x)["metrics"] for x in ("eval.json", "summary.json"))
    assert scored == pytest.approx(logged, abs=0.01)


@pytest.mark.thorough
def test_a_run_keeps_its_networks_and_its_tokenizer(cli, tmp_path):
    tiny_models.write_image_model(tmp_path / "models/image", "vit")
    model, _ = tiny_models.write_text_model(tmp_path / "models/text")
    command = flags(
        "smoke", model__backbone="models/image", text__encoder="models/text", model__trained_stages=1
    )
    command += ["--config.train.steps=3", "--config.train.recompute", "--config.augment.flip=0.5"]
    cli(PROJECT, *command, "--workdir=whole")
    cli(PROJECT, *command, "--workdir=run", "--config.train.stop_at_step=1")
    shutil.rmtree(tmp_path / "models")
    cli(PROJECT, "--workdir=run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    saved = load_file(tmp_path / "run/last.safetensors")
    for key, param in model.base_model.named_parameters():
        assert torch.equal(saved[f"text.embedding.network.{key}"], param)

    picture = tmp_path / "run/outputs/val_samples.png"
    scores = [
        json.loads(cli(PROJECT, "--workdir=run", "--mode=predict", f"--input={picture}", f"--text={x}").out)[
            "score"
        ]
        for x in ("the red circle", "left")
    ]
    assert scores[0] != scores[1]
    assert "agrees with torch" in cli(PROJECT, "--workdir=run", "--mode=export").out


def test_only_the_last_stages_train_or_follow_the_data(tmp_path):
    tiny_models.write_image_model(tmp_path, "resnet")
    config = defaults(model={"trained_stages": 1, "frozen_statistics": True})
    backbone = PretrainedBackbone(config, backbones.describe_images(str(tmp_path))).train()
    assert all(x.requires_grad == ("stages.3" in name) for name, x in backbone.named_parameters())
    assert all(x.training == ("stages.3" in name) for name, x in backbone.named_modules())


def test_a_mirrored_sentence_has_left_and_right_exchanged(tmp_path):
    tiny_models.write_text_model(tmp_path)
    tokenizer = PretrainedTokenizer(backbones.describe_text(str(tmp_path)), 9)
    assert torch.equal(tokenizer.mirror(tokenizer(["Left of the right"])), tokenizer(["right of the left"]))


@pytest.mark.parametrize("size", [(7, 5), (28, 20)])
def test_maps_are_resized_as_torch_does(size):
    x = torch.randn(2, 3, 16, 12, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=True)
    torch.testing.assert_close(resize_map(x, *size), expected)


def test_a_sentence_is_cut_when_its_tokens_and_the_special_ones_do_not_fit(tmp_path):
    tiny_models.write_text_model(tmp_path)
    tokenizer = PretrainedTokenizer(backbones.describe_text(str(tmp_path)), 5)
    assert [tokenizer.truncates(x) for x in ("the red circle", "the red circles")] == [False, True]
