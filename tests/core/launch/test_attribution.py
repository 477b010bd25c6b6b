"""Attribution against finite differences of a training loop in plain torch, and against retraining."""

import dataclasses
import json
import os
import signal
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from core import optim, runs
from core.config import base_config
from core.data import ArraySource, Data, training_batches
from core.data.sampling import Weighted
from core.launch import Project
from core.launch import run as run_line
from core.launch.modes.attribute import reversing
from core.launch.modes.attribute.targets import Target
from core.metrics import Term
from core.model import materialize
from core.state import replace
from core.task import Average, Best
from core.train import Plateau, init_state
from projects.classification.main import PROJECT as CLASSIFICATION
from tests.helpers import read_json, toy_data, toy_loss, toy_task, write_image_folder
from tests.processes import Ranks

DATA = toy_data(val=9, test=7)
ATTRIBUTE = ("--workdir=run", "--mode=attribute")


def project_of(**changes):
    def build(config, spec):
        fields = {"optimizer": optim.sgd(0.1, momentum=0.9), "epochs": config.train.epochs}
        return toy_task(**fields | changes)

    return Project("toy", None, lambda: base_config(train={"epochs": 3}), lambda *_: DATA, build)


def scores(folder):
    lines = [json.loads(line) for line in (folder / "attribution.jsonl").read_text().splitlines()]
    assert [line["score"] for line in lines] == sorted((line["score"] for line in lines), reverse=True)
    return np.array([line["score"] for line in sorted(lines, key=lambda line: line["index"])])


def plain_target(task, weights, accumulate):
    """The validation loss of the weights' average, after clipped Adam in float64."""
    model = materialize(task.blueprint, init_state(task)).double().train()
    average = {name: x.clone() for name, x in model.state_dict().items() if x.is_floating_point()}
    optimizer = torch.optim.Adam(model.parameters(), 0.02, eps=1e-2)
    batches = list(
        training_batches(DATA.splits["train"], 4, seed=0, epoch=0, numbers=range(18), batches_per_epoch=6)
    )
    for start in range(0, 18, accumulate):
        update = batches[start : start + accumulate]
        optimizer.zero_grad()
        for batch in update:
            each = nn.functional.cross_entropy(model(batch["x"].double()), batch["y"], reduction="none")
            (each @ weights[batch["index"]] / sum(len(x["y"]) for x in update)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.8)
        optimizer.step()
        average = {name: x.lerp(model.state_dict()[name], 0.4) for name, x in average.items()}
    model.load_state_dict(average, strict=False)
    val = DATA.splits["val"].read(np.arange(9), None)
    return float(nn.functional.cross_entropy(model.eval()(val["x"].double()), val["y"]).detach())


@pytest.mark.parametrize(
    ("norm", "accumulate"), [pytest.param(False, 1, marks=pytest.mark.thorough), (True, 2)]
)
def test_scores_are_the_slopes_of_a_plain_torch_run(cli, tmp_path, monkeypatch, norm, accumulate):
    monkeypatch.setattr(reversing, "MAX_SEGMENT_STEPS", 2)
    monkeypatch.setattr(reversing, "SPLITS", 2)
    optimizer = optim.adam(0.02, eps=1e-2)
    project = project_of(
        norm=norm, accumulate=accumulate, optimizer=optimizer, clip_norm=0.8, average=Average(0.6)
    )
    cli(project, "--workdir=run")
    log = cli(project, *ATTRIBUTE).err
    assert "will take about" in log and "not recorded" not in log
    task = project.build(project.defaults(), None)
    nudges = 1e-5 * torch.eye(22, dtype=torch.float64)[::3]
    slopes = [
        (plain_target(task, 1 + x, accumulate) - plain_target(task, 1 - x, accumulate)) / 2e-5 for x in nudges
    ]
    np.testing.assert_allclose(
        scores(tmp_path / "run")[::3], slopes, rtol=0, atol=1e-3 * np.abs(slopes).max()
    )
    assert not list(tmp_path.glob("run/attribution-*"))


def test_retraining_confirms_the_scores_with_dropout_and_a_plateau_hook(cli, tmp_path):
    plateau = Plateau(patience=1, metric="val/loss")
    project = project_of(
        dropout=0.2, optimizer=optim.sgd(0.02), extras=plateau.extras, after_epoch=plateau.after_epoch
    )
    cli(project, "--workdir=run")
    assert "Rank correlation with 8 retrainings" in cli(project, *ATTRIBUTE, "--retrain=8").out
    check = read_json(tmp_path / "run/attribution.json")["check"]
    assert check["rank_correlation"] > 0.9 and len({x for [x] in check["left_out"]}) == 8
    np.testing.assert_allclose(check["predicted"], check["actual"], atol=0.15 * np.abs(check["actual"]).max())
    assert "will take" not in cli(project, *ATTRIBUTE, "--retrain=3", "--leave_out=4").err


def test_a_retraining_takes_as_many_steps_as_a_run_that_ended_early(cli, tmp_path):
    def build(config, spec):
        def evaluate(runner, data, split):  # It gets better twice, but only in the run itself.
            return {"score": next(improving, 0)}

        fields = {"evaluate": evaluate, "best": (Best("score"),), "patience": config.train.patience}
        return toy_task(optimizer=optim.sgd(0.02), epochs=9, dropout=0.1, **fields)

    improving = iter([1, 2])
    project = dataclasses.replace(project_of(), build=build)
    cli(project, "--workdir=run", "--config.train.patience=1")
    assert "steps 1 to 18" in cli(project, *ATTRIBUTE, "--retrain=3").out
    check = read_json(tmp_path / "run/attribution.json")["check"]
    np.testing.assert_allclose(check["predicted"], check["actual"], atol=0.15 * np.abs(check["actual"]).max())


def killed_at_step_7():
    reversing.MAX_SEGMENT_STEPS = 2
    pull = reversing.PullBack.__call__

    def fatal(self, taken, adjoint):
        if taken.number == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        return pull(self, taken, adjoint)

    reversing.PullBack.__call__ = fatal
    run_line(project_of(dropout=0.1), ["--mode=attribute", f"--workdir={os.environ['RUN']}"])


@pytest.mark.thorough
def test_it_resumes_to_the_same_bits_and_holds_only_a_segment(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(reversing, "MAX_SEGMENT_STEPS", 2)
    monkeypatch.setenv("RUN", str(tmp_path / "run"))
    project = project_of(dropout=0.1)
    alive, counts, pull = weakref.WeakValueDictionary(), [], reversing.PullBack.__call__

    def counting(self, taken, adjoint):
        alive[len(counts)] = taken.after["params"]["head.bias"]
        counts.append(len(alive))
        return pull(self, taken, adjoint)

    for name in ("whole", "run"):
        cli(project, f"--workdir={name}")
    with Ranks(1, killed_at_step_7) as killed:
        assert killed.codes() == [-9], killed.output()
    assert "to 8 steps" in cli(project, *ATTRIBUTE).err
    monkeypatch.setattr(reversing.PullBack, "__call__", counting)
    cli(project, "--workdir=whole", "--mode=attribute")
    assert np.array_equal(scores(tmp_path / "run"), scores(tmp_path / "whole")) and max(counts) <= 4


class Clamp(torch.autograd.Function):
    forward = staticmethod(lambda x: x.clamp(-1, 1))
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: gradient)


def unweighted(model, batch, context):
    return {"loss": Term(model(batch["x"]).square().mean(), torch.ones(()))}


def shrink(state, end):
    return replace(state, params={name: 0.9 * x for name, x in state["params"].items()})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": lambda model, *args: toy_loss(lambda x: Clamp.apply(model(x)), *args)}, "hand-written"),
        ({"loss": unweighted, "dropout": 0.1}, '"weight"'),
        ({"after_epoch": shrink, "dropout": 0.1}, "hook between epochs changes params/"),
        ({"after_epoch": shrink, "dropout": 0.1, "epochs": 1}, "hook between epochs changes params/"),
        (
            {"after_epoch": lambda state, end: state if end.epoch else shrink(state, end), "dropout": 0.1},
            "hook between epochs changes params/",
        ),
    ],
)
def test_what_cannot_be_differentiated_is_refused_with_its_cause(cli, tmp_path, changes, message):
    cli(project_of(**changes), "--workdir=run")
    assert message in cli(project_of(**changes), *ATTRIBUTE, code=2).err
    assert not (tmp_path / "run/attribution.jsonl").exists()


def test_a_run_that_blends_its_examples_is_refused(cli):
    cli(CLASSIFICATION, "--config=smoke", "--workdir=run", "--config.train.stop_at_step=1")
    assert "augment.mixup=0.2" in cli(CLASSIFICATION, *ATTRIBUTE, code=2).err


def test_a_run_that_its_code_no_longer_repeats_is_refused(cli):
    cli(project_of(dropout=0.1), "--workdir=run")
    changed = project_of(dropout=0.1, optimizer=optim.sgd(0.5, momentum=0.9))
    assert "cannot be repeated" in cli(changed, *ATTRIBUTE, code=2).err


def test_a_run_whose_extension_changed_its_schedule_is_refused(cli):
    def build(config, spec):
        epochs = config.train.epochs
        optimizer = optim.sgd(0.01, optim.schedules.cosine(epochs, "epoch"))
        return toy_task(optimizer=optimizer, epochs=epochs, dropout=0.1)

    project = dataclasses.replace(project_of(), build=build)
    cli(project, "--workdir=run")
    cli(project, "--workdir=run", "--config.train.epochs=4", "--extend")
    assert "the run was extended" in cli(project, *ATTRIBUTE, code=2).err


def test_a_target_does_not_get_the_saved_scores_of_a_similar_one(cli, tmp_path):
    val = toy_data(val=128, test=7).splits["val"]
    changed = val.columns["x"].copy()
    changed[1::2] *= -1  # The rows that a source's quick identity passes over.
    data = Data({**DATA.splits, "val": val, "test": ArraySource(x=changed, y=val.columns["y"])})
    project = dataclasses.replace(project_of(dropout=0.1, epochs=1), load_data=lambda *_: data)
    cli(project, "--workdir=run")
    cli(project, *ATTRIBUTE)
    of_val = scores(tmp_path / "run")
    cli(project, *ATTRIBUTE, "--input=test")
    assert not np.allclose(scores(tmp_path / "run"), of_val)


def test_saved_scores_are_not_taken_for_another_loss_or_if_they_were_inexact(cli, tmp_path):
    def project(factor):
        return project_of(dropout=0.1, epochs=1, example_loss=lambda model, x: factor * model(x["x"])[:, 0])

    cli(project(1), "--workdir=run")
    cli(project(1), *ATTRIBUTE)
    first = scores(tmp_path / "run")
    cli(project(-1), *ATTRIBUTE)
    assert np.array_equal(scores(tmp_path / "run"), -first)
    summary = tmp_path / "run/attribution.json"
    summary.write_text(json.dumps(read_json(summary) | {"exact": False}))
    assert "will take" in cli(project(-1), *ATTRIBUTE).err


def test_an_input_is_a_file_of_the_data_or_any_other(cli, tmp_path):
    root = write_image_folder(tmp_path / "data")
    settings = [
        "data.root=data",
        "data.workers=0",
        "model.name=mlp",
        "model.hidden_channels=8",
        "train.epochs=3",
    ]
    settings += [
        "optim.name=sgd",
        "optim.lr=0.01",
        "optim.warmup_steps=0",
        "optim.layer_decay=1",
        "train.batch_size=6",
    ]
    cli(CLASSIFICATION, "--config=folder", "--workdir=run", *(f"--config.{x}" for x in settings))
    assert "--input=test:0" in cli(CLASSIFICATION, *ATTRIBUTE, code=2).err
    assert "does not exist" in cli(CLASSIFICATION, *ATTRIBUTE, "--input=none.png", code=2).err
    file = min((root / "test/red").iterdir())
    cli(CLASSIFICATION, *ATTRIBUTE, f"--input={file}")
    of_file = scores(tmp_path / "run")
    most_helpful = json.loads((tmp_path / "run/attribution.jsonl").read_text().splitlines()[-1])
    assert (
        "/train/red/" in most_helpful["input"] and "<img" in (tmp_path / "run/attribution.html").read_text()
    )

    assert runs.load("run").predict(file)[0]["label"] == "red"
    (tmp_path / "copy.png").write_bytes(file.read_bytes())
    assert "as the model predicts" in cli(CLASSIFICATION, *ATTRIBUTE, "--input=copy.png").out
    np.testing.assert_allclose(scores(tmp_path / "run"), of_file, rtol=1e-4, atol=1e-8)


def test_the_best_weights_are_attributed_on_request(cli, tmp_path):
    project = project_of(dropout=0.1, best=(Best("loss"),))  # The loss falls, so the first epoch is the best.
    cli(project, "--workdir=run")
    cli(project, "--workdir=short", "--config.train.stop_at_step=6")
    assert "steps 1 to 6 on best.safetensors" in cli(project, *ATTRIBUTE, "--weights=best").out
    cli(project, "--workdir=short", "--mode=attribute")
    assert np.array_equal(scores(tmp_path / "run"), scores(tmp_path / "short"))
    assert "--retrain" in cli(project, *ATTRIBUTE, "--leave_out=2", code=2).err


def gradient_of_target(source, **changes):
    task = toy_task(norm=True, **changes)
    run = SimpleNamespace(task=task, job=SimpleNamespace(config=base_config()))
    return Target(run, source, "").gradient(init_state(task))


def test_a_target_changes_with_what_its_loss_detaches():
    def gradient(stop):
        def example_loss(model, batch):
            return (model(batch["x"]) - stop(model(-batch["x"]))).square().sum(1)

        return gradient_of_target(DATA.splits["val"], example_loss=example_loss)

    torch.testing.assert_close(gradient(torch.detach), gradient(torch.clone))


def test_a_target_has_each_example_once_although_its_source_has_sampling_weights():
    val = DATA.splits["val"]
    torch.testing.assert_close(gradient_of_target(Weighted(val, np.arange(9))), gradient_of_target(val))


def test_a_target_that_lacks_what_the_loss_reads_is_refused(cli):
    data = Data({**DATA.splits, "unlabelled": ArraySource(x=DATA.splits["val"].columns["x"])})
    project = dataclasses.replace(project_of(epochs=1), load_data=lambda *_: data)
    cli(project, "--workdir=run")
    assert "'y', which the unlabelled split" in cli(project, *ATTRIBUTE, "--input=unlabelled", code=2).err
