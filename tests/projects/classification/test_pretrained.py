"""Runs on pretrained backbones, and on their cached features."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from core import runs
from core.backbones import describing
from core.config import extended
from core.storage import read_weights
from projects.classification.configs import probe
from tests import tiny_models
from tests.helpers import read_json, relative_error, vector, write_image_folder
from tests.processes import run_command
from tests.projects.registry import PROJECTS
from tests.runs import assert_same_run, rows

transformers = pytest.importorskip("transformers")
PROJECT = PROJECTS["classification"]
REVISION = "ab" * 20


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("dinov2", "resnet"):
        tiny_models.write_image_model(folder / name, name)
    write_image_folder(folder / "data")
    return folder


def flags(models, config, name, changes):
    """The command line of a short run. `name` is a hub model's, or a folder in `models`."""
    settings = {
        "model.name": name if ":" in name else models / name,
        "data.root": models / "data",
        "data.workers": 0,
        "train.epochs": 2,
        "train.batch_size": 6,
        "train.log_every": 1,
    }
    return [f"--config={config}"] + [f"--config.{key}={value}" for key, value in (settings | changes).items()]


def test_a_given_interpolation_replaces_the_models_own(models):
    def pixels(**keys):
        config = extended(probe.get_config(), model={"name": str(models / "dinov2")}, data=keys)
        config.data.root = str(models / "data")
        return PROJECT.load_data(config, None).splits["test"].read(np.arange(1), None)["image"]

    assert torch.equal(pixels(interpolation="bicubic"), pixels())
    assert not torch.equal(pixels(interpolation="nearest"), pixels())


def last_weights(workdir):
    return load_file(workdir / "last.safetensors")


def test_a_run_needs_neither_the_hub_nor_any_cache_once_it_has_begun(cli, tmp_path, models, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tiny_models.put_in_hub_cache(tmp_path / "hub", "own/tiny", REVISION, models / "dinov2")
    command = flags(models, "probe", "hf:own/tiny", {"data.cache_dir": "cache"})
    cli(PROJECT, *command, "--workdir=whole")
    cli(PROJECT, *command, "--workdir=run", "--config.train.stop_at_step=2")
    for folder in ("hub", "cache"):
        shutil.rmtree(tmp_path / folder)
    describing._from_hub.cache_clear()
    assert "Cannot fetch hf:own/tiny" in cli(PROJECT, *command, "--workdir=new", code=2).err

    cli(PROJECT, *command, "--workdir=run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert read_weights("run").spec["backbones"]["hf:own/tiny"]["revision"] == REVISION
    cli(PROJECT, "--workdir=run", "--mode=eval")
    logged = read_json(tmp_path / "run/summary.json")["metrics"]
    assert read_json(tmp_path / "run/eval.json")["metrics"] == pytest.approx(logged, rel=1e-5)
    predicted = runs.load("run").predict(models / "data/test")
    right = [row["label"] == row["input"].split("/")[-2] for row in predicted]
    assert 100 * sum(right) / len(right) == pytest.approx(logged["test/top1"])
    assert "agrees with torch" in cli(PROJECT, "--workdir=run", "--mode=export").out
    cli(PROJECT, "--workdir=run", "--mode=audit")


@pytest.mark.parametrize("name", ["dinov2", "resnet"])
def test_cached_features_train_the_head_as_images_do(cli, tmp_path, models, name):
    command = flags(models, "probe", name, {"augment.flip": 0.5, "eval.flip": True})
    cli(PROJECT, *command, "--workdir=cached")
    cli(PROJECT, *command, "--workdir=plain", "--noconfig.train.cache_features")
    torch.testing.assert_close(
        last_weights(tmp_path / "cached"), last_weights(tmp_path / "plain"), atol=1e-5, rtol=0
    )
    expected = read_json(tmp_path / "plain/summary.json")["metrics"]
    assert read_json(tmp_path / "cached/summary.json")["metrics"] == pytest.approx(expected, rel=1e-4)


def test_the_cache_follows_weights_preprocessing_and_data_and_nothing_else(cli, tmp_path, models):
    shutil.copytree(models, tmp_path / "own")
    models = tmp_path / "own"
    count = itertools.count()

    def computed(settings):
        """How many of the two sources, train and test, have their features computed."""
        command = flags(models, "probe", "dinov2", {"train.epochs": 1, "data.cache_dir": "cache"} | settings)
        return cli(PROJECT, *command, f"--workdir={next(count)}").err.count("Computing the features")

    assert computed({}) == 2
    assert computed({"seed": 1, "optim.lr": 0.1, "data.folds": 3, "data.fold": 1}) == 0
    assert computed({"data.image_size": 40}) == 2
    shutil.copy(models / "data/test/red/0.png", models / "data/test/red/1.png")
    assert computed({}) == 1
    model = tiny_models.write_image_model(models / "dinov2", "dinov2")
    model.layernorm.bias.data += 1
    model.save_pretrained(models / "dinov2")
    assert computed({}) == 2


def test_caching_refuses_a_backbone_that_trains_and_names_what_it_turns_off(cli, models):
    command = flags(models, "folder", "dinov2", {"train.cache_features": True, "augment.mixup": 0.2})
    assert "--config.train.freeze='backbone.*'" in cli(PROJECT, *command, code=2).err
    log = cli(PROJECT, *command, "--config.train.freeze=backbone.*").err
    assert "turns off augment.crop, augment.mixup." in log


def test_a_model_of_our_own_can_be_cached_too(cli, models):
    command = flags(models, "probe", "dinov2", {"train.freeze": "stem.*,layers.*"})
    assert "Computing the features" in cli(PROJECT, *command, "--config.model.name=resnet20").err


FINE_TUNING = {
    "optim.name": "sgd",
    "optim.lr": 0.01,
    "train.ema_decay": 0.5,
    "train.sync_bn": True,
    "train.epochs": 1,
    "augment.rand_ops": 2,
}


@pytest.mark.parametrize("name", ["dinov2", "resnet"])
def test_fine_tuning_starts_from_the_weights_and_may_recompute(cli, tmp_path, models, name):
    command = flags(models, "folder", name, FINE_TUNING)
    cli(PROJECT, *command, "--workdir=still", "--config.optim.lr=0")
    cli(PROJECT, *command, "--workdir=tuned")
    cli(PROJECT, *command, "--workdir=recomputed", "--config.train.recompute")
    still = last_weights(tmp_path / "still")
    tuned = last_weights(tmp_path / "tuned")
    published = tiny_models.write_image_model(tmp_path / "again", name).base_model
    for key, param in published.named_parameters():
        torch.testing.assert_close(still[f"backbone.network.{key}"], param)
    assert any(not torch.equal(tuned[key], still[key]) for key in tuned if key.startswith("backbone"))
    torch.testing.assert_close(last_weights(tmp_path / "recomputed"), tuned)


@pytest.mark.thorough
def test_fine_tuning_with_batch_norm_agrees_on_two_processes(cli, tmp_path, models):
    command = flags(models, "folder", "resnet", FINE_TUNING)
    one = tmp_path / "one"
    two = tmp_path / "two"
    cli(PROJECT, *command, f"--workdir={one}")
    run_command(2, "classification", *command, "--config.train.recompute", f"--workdir={two}")
    assert relative_error(vector(last_weights(two)), vector(last_weights(one))) < 1e-4
    assert rows(two)[0]["train/loss"] == pytest.approx(rows(one)[0]["train/loss"])


def test_a_sweep_shares_the_cache_and_a_profile_times_the_head(cli, tmp_path, models):
    command = flags(models, "probe", "dinov2", {"data.cache_dir": "cache"})
    log = cli(PROJECT, *command, "--mode=sweep", "--sweep=optim.lr=0.1,0.01", "--vmap=on", "--workdir=sweep")
    assert "2 runs were vmapped" in log.out and len(list(tmp_path.glob("cache/features-*"))) == 2
    cli(PROJECT, *command, "--mode=profile", "--workdir=profile")
    # The forward pass and the weights' gradient, each a multiply-add, for 6 examples of 16 features.
    assert read_json(tmp_path / "profile/profile.json")["flops"] == 2 * 2 * 6 * 16 * 1000


def write_classifier(folder, labels, **settings):
    """A DINOv2 with a head on its class token and mean patch. Returns a function from files to its logits."""
    _, sizes, _ = tiny_models.IMAGE_MODELS["dinov2"]
    tiny_models.write_image_model(folder, "dinov2")
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**sizes, id2label=dict(enumerate(labels)), **settings)
    model = transformers.Dinov2ForImageClassification(config).eval().requires_grad_(False)
    model.classifier.weight.normal_()
    model.save_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return lambda files: model(**processor([Image.open(x) for x in files], return_tensors="pt")).logits


def test_a_model_that_was_fine_tuned_elsewhere_has_its_own_head_and_label_names(cli, tmp_path, models):
    labels = sorted((x.name for x in (models / "data/test").iterdir()), reverse=True)
    logits_of = write_classifier(tmp_path / "tuned", labels)
    files = sorted(models.glob("data/test/*/*"))
    logits = logits_of(files)
    loss = torch.nn.functional.cross_entropy(
        logits, torch.tensor([labels.index(x.parent.name) for x in files])
    )
    ways = [
        ["--config.init.weights=tuned"],
        ["--config=folder", "--config.init.weights=tuned/model.safetensors", "--config.data.workers=0"],
        ["--config=probe", "--config.model.name=./tuned"],
    ]
    for number, way in enumerate(ways):
        cli(PROJECT, *way, "--mode=eval", f"--config.data.root={models / 'data'}", f"--workdir={number}")
        metrics = read_json(tmp_path / f"{number}/eval.json")["metrics"]
        assert metrics["test/loss"] == pytest.approx(float(loss), rel=1e-4)
        assert "val/loss" not in metrics  # It would be of the training split.
    predicted = runs.load("tuned", project=PROJECT).predict(models / "data/test")
    assert [row["label"] for row in predicted] == [labels[index] for index in logits.argmax(1)]
    assert "agrees with torch" in cli(PROJECT, *ways[0], "--mode=export", "--workdir=onnx").out


def test_training_goes_on_from_such_a_model_and_resumes(cli, tmp_path, models):
    write_classifier(tmp_path / "tuned", sorted(x.name for x in (models / "data/test").iterdir()))
    command = [x for x in flags(models, "folder", "", {"optim.lr": 0}) if "model.name" not in x]
    command += ["--config.init.weights=tuned", "--workdir=run"]
    cli(PROJECT, *command, "--config.train.stop_at_step=1")
    shutil.move(tmp_path / "tuned", tmp_path / "moved")
    cli(PROJECT, *command)
    head = load_file(tmp_path / "moved/model.safetensors")["classifier.weight"]
    assert torch.equal(last_weights(tmp_path / "run")["logits.weight"], head)


def test_the_kinds_of_head_and_label(cli, tmp_path, models):
    def predict(folder, code=0):
        file = models / "data/test/red/0.png"
        return cli(PROJECT, "--mode=predict", f"--config.init.weights={folder}", f"--input={file}", code=code)

    assert "has no head" in predict(models / "dinov2", code=2).err
    write_classifier(tmp_path / "numbers", ["age", "height"], problem_type="regression")
    assert "has no head" in predict("numbers", code=2).err
    logits_of = write_classifier(
        tmp_path / "many", ["crane", "LABEL_1", "crane"], problem_type="multi_label_classification"
    )
    expected = logits_of([models / "data/test/red/0.png"])[0].sigmoid().tolist()
    by_name = dict(zip(["crane (0)", "1", "crane (2)"], expected, strict=True))
    assert json.loads(predict("many").out)["probabilities"] == pytest.approx(by_name, abs=1e-4)
