"""Faults are planted in a user's own task. Each is noted at its step, and traced to its example and layer."""

import dataclasses
import json
import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from core import optim, rng, runs, tree
from core.config import base_config
from core.data import ArraySource, Data
from core.data.sampling import Weighted
from core.launch import Project
from core.metrics import Term
from core.reporting.events import StepLog, events_in, read_steps
from core.storage import read_checkpoint
from core.task import Recipe, Task
from core.testing import assert_identical
from core.train import init_state, make_train_step
from projects.classification.main import PROJECT as CLASSIFICATION
from tests.helpers import read_json, snapshot, toy_data, toy_loss, toy_task
from tests.processes import run_command
from tests.runs import rows
from tests.toy_project import PROJECT as TOY

SIZE = 512
CULPRIT = 77
FAULTY_EPOCH = 4


class Logarithm(nn.Module):
    def forward(self, x):
        return x.abs().log()


class Root(nn.Module):
    def forward(self, x):
        return x.abs().sqrt()


class Net(nn.Module):
    def __init__(self, norm, fault):
        super().__init__()
        self.gain = nn.Linear(1, 1, bias=False)
        self.loudness = Root() if fault == "root" else Logarithm()
        self.first = nn.Linear(3, 16)
        self.norm = nn.BatchNorm1d(16) if norm else nn.Identity()
        self.head = nn.Linear(17, 3)
        self.is_inline = fault == "inline"

    def forward(self, x):
        level = self.gain(x[:, 3:])
        level = level.abs().log() if self.is_inline else self.loudness(level)
        return self.head(torch.cat([self.norm(self.first(x[:, :3])).relu(), level / 10], 1))


class Planted(ArraySource):
    """One example is wrong in one epoch."""

    def __init__(self, fault):
        y = np.arange(SIZE) % 3
        x = 0.3 * rng.normal(rng.key(0), (SIZE, 4)).numpy() + 2 * np.eye(4, dtype=np.float32)[y]
        x[:, 3] = 1 + x[:, 3] ** 2
        if fault == "rate":  # Or a huge step could separate the classes perfectly.
            y = np.where(np.arange(SIZE) % 4, y, 0)
        super().__init__(x=x, y=y)
        self.fault = fault

    def name(self, index):
        return f"file-{index}"

    def read(self, indices, draw):
        batch = super().read(indices, draw)
        if draw and draw.epoch_key == rng.key(0, "epoch", FAULTY_EPOCH, "read"):
            row = torch.from_numpy(indices == CULPRIT)
            if self.fault == "label":
                batch["y"][row] = (batch["y"][row] + 1) % 3
            elif self.fault in ("nan", "huge"):
                batch["x"][row, 0] = math.nan if self.fault == "nan" else 3000
            elif self.fault in ("log", "inline", "root"):
                batch["x"][row, 3] = 0
        return batch


def defaults():
    train = {"epochs": 5, "batch_size": 16, "log_every": 1000, "checkpoint_every": 0}
    return base_config(train=train, model={"norm": False, "fault": ""}, optim={"lr": 0.1})


def build(config, spec=None):
    def schedule(value, clock):
        is_too_high = (clock.step == 6) & (config.model.fault == "rate")
        return torch.where(is_too_high, 1e4 * value, value)

    return Task(
        lambda: Net(config.model.norm, config.model.fault),
        toy_loss,
        optim.sgd(config.optim.lr, schedule, momentum=0.9),
        Recipe.from_config(config, SIZE),
        lambda key, size: {"x": rng.normal(key, (size, 4)), "y": rng.randint(key, 3, (size,))},
    )


PROJECT = Project("planted", None, defaults, lambda c, _: Data({"train": Planted(c.model.fault)}), build)


def faulty_step(accumulate):
    position = rng.permutation(rng.key(0, "order", FAULTY_EPOCH), SIZE).tolist().index(CULPRIT)
    return (FAULTY_EPOCH * SIZE + position) // (16 * accumulate) + 1


@pytest.mark.parametrize(
    ("norm", "accumulate"), [pytest.param(False, 1, marks=pytest.mark.thorough), (True, 2)]
)
@pytest.mark.parametrize(
    ("fault", "kind", "layer"),
    [
        ("nan", "withheld", ["first", "output"]),
        ("huge", "spike", ["first", "output"]),
        ("label", "loss spike", ["gradient"]),
        ("log", "withheld", ["loudness", "output"]),
        ("inline", "withheld", ["(model)", "output"]),
        ("root", "withheld", ["loudness", "gradient"]),
    ],
)
def test_a_fault_in_a_batch(cli, tmp_path, norm, accumulate, fault, kind, layer):
    settings = (f"model.fault={fault}", f"model.norm={norm}", f"train.accumulate={accumulate}")
    log = cli(PROJECT, "--workdir=run", *(f"--config.{x}" for x in settings)).err
    step = faulty_step(accumulate)
    assert f"--mode=replay --step={step}" in log
    assert f"--step={step}" in (tmp_path / "run/report.html").read_text()
    first = read_json(tmp_path / "run/summary.json")["events"][0]
    assert first["step"] == step and kind in first["kind"]

    before = snapshot(tmp_path / "run")
    assert f"healthy without file-{CULPRIT}." in cli(PROJECT, "--workdir=run", "--mode=replay").out
    found = read_json(tmp_path / "run/replay.json")
    assert (found["step"], found["blame"], found["exact"]) == (step, "batch", True)
    assert found["examples"] == [{"index": CULPRIT, "input": f"file-{CULPRIT}", "at_fault": True}]
    assert list(found["layers"][0].values())[:2][-len(layer) :] == layer
    for name in ("replay.json", "replay.html"):
        (tmp_path / "run" / name).unlink()
    assert snapshot(tmp_path / "run") == before


@pytest.mark.parametrize(("norm", "accumulate"), [(False, 1), (True, 2)])
def test_a_rate_that_is_too_high_is_the_states_fault(cli, tmp_path, norm, accumulate):
    settings = ("model.fault=rate", f"model.norm={norm}", f"train.accumulate={accumulate}")
    cli(PROJECT, "--workdir=run", "--config.train.stop_at_step=10", *(f"--config.{x}" for x in settings))
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert "lower optim.lr" in cli(PROJECT, "--workdir=run", "--mode=replay").out
    found = read_json(tmp_path / "run/replay.json")
    assert (found["step"], found["blame"], found["examples"]) == (8, "state", [])
    assert found["exact"] and found["checked_steps"] == 8


def test_a_run_that_diverged_before_any_checkpoint(cli, tmp_path):
    assert "--mode=replay" in cli(PROJECT, "--workdir=run", "--config.optim.lr=1e30", code=3).err
    cli(PROJECT, "--workdir=run", "--mode=replay")
    found = read_json(tmp_path / "run/replay.json")
    assert (found["step"], found["blame"], found["event"]) == (2, "state", "withheld")


def test_a_layer_that_fails_at_every_step_is_named(cli, tmp_path):
    def model():
        return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), Logarithm(), nn.Linear(8, 3))

    project = dataclasses.replace(
        PROJECT, build=lambda *given: dataclasses.replace(build(*given), model=model)
    )
    cli(project, "--workdir=run", code=3)
    assert "output leaves its range is '2'" in cli(project, "--workdir=run", "--mode=replay").out
    assert read_json(tmp_path / "run/replay.json")["layers"][0]["usual"] is None


def test_a_healthy_run_has_no_event_and_what_cannot_be_replayed_is_refused(cli, refused, tmp_path):
    assert "--workdir of a run" in refused(PROJECT, "--mode=replay")
    assert "Warning" not in cli(PROJECT, "--workdir=run").err
    replay = ("--workdir=run", "--mode=replay")
    assert "--step" in refused(PROJECT, *replay)
    assert "1 to 160" in refused(PROJECT, *replay, "--step=161") + refused(PROJECT, *replay, "--step=0")
    assert "optim.lr" in refused(PROJECT, *replay, "--step=5", "--config.optim.lr=1")
    cli(PROJECT, *replay, "--step=1")
    assert not any(example["at_fault"] for example in read_json(tmp_path / "run/replay.json")["examples"])


def test_no_example_is_blamed_for_a_healthy_step_but_one_is_for_a_spike_that_is_not_on_record(cli, tmp_path):
    cli(PROJECT, "--workdir=run", "--config.model.fault=label")
    steps = read_steps(tmp_path / "run/steps.bin")
    highest = steps[100:128][steps["loss"][100:128].argmax()]["step"]
    (tmp_path / "run/steps.bin").unlink()
    for step, blame in ((highest, "nothing"), (faulty_step(1), "batch")):
        cli(PROJECT, "--workdir=run", "--mode=replay", f"--step={step}")
        assert read_json(tmp_path / "run/replay.json")["blame"] == blame


def test_a_last_step_soon_after_a_checkpoint_is_compared_with_as_many_steps_as_any(cli, tmp_path):
    cli(TOY, "--workdir=run")
    cli(TOY, "--workdir=run", "--mode=replay", "--step=18")
    found = read_json(tmp_path / "run/replay.json")
    assert (found["blame"], found["checked_steps"]) == ("nothing", 6)


def test_a_bad_example_that_most_batches_draw_is_not_the_states_fault(cli, tmp_path):
    source = toy_data().splits["train"]
    source.columns["x"][7] = np.nan
    data = Data({"train": Weighted(source, np.where(np.arange(22) == 7, 12, 1))})
    project = dataclasses.replace(TOY, load_data=lambda *_: data)
    cli(project, "--workdir=run")
    cli(project, "--workdir=run", "--mode=replay")
    found = read_json(tmp_path / "run/replay.json")
    assert found["blame"] == "batch" and {example["index"] for example in found["examples"]} == {7}


def test_a_loss_that_creeps_up_is_nobodys_fault(cli, tmp_path):
    def loss(model, batch, context):
        count = context.extras["count"]
        total, size = toy_loss(model, batch, context)["loss"]
        return {"loss": Term(1e-4 * total + (1 + count / 100) * size, size)}, {"count": count + 1}

    task = toy_task(loss=loss, extras=lambda key: {"count": torch.zeros(())})
    project = dataclasses.replace(TOY, build=lambda *_: task)
    cli(project, "--workdir=run")
    cli(project, "--workdir=run", "--mode=replay", "--step=3")
    assert read_json(tmp_path / "run/replay.json")["blame"] == "nothing"


def test_events_survive_a_resume_and_an_earlier_releases_run_is_searched(cli, tmp_path):
    fault = "--config.model.fault=nan"
    cli(PROJECT, fault, "--workdir=whole")
    cli(PROJECT, fault, "--workdir=run", f"--config.train.stop_at_step={faulty_step(1) + 1}")
    with (tmp_path / "run/steps.bin").open("ab") as file:
        file.write(b"torn")
    cli(PROJECT, "--workdir=run")
    assert (tmp_path / "run/steps.bin").read_bytes() == (tmp_path / "whole/steps.bin").read_bytes()
    (tmp_path / "run/steps.bin").unlink()
    cli(PROJECT, "--workdir=run", "--mode=replay")
    assert read_json(tmp_path / "run/replay.json")["examples"][0]["index"] == CULPRIT


def test_a_heavy_tailed_loss_is_no_spike_but_a_leap_is(tmp_path):
    steps = np.arange(1, 3001)
    losses = (2.3 * np.exp(-steps / 100) + 0.01) * np.random.default_rng(0).lognormal(0, 0.1 + steps / 3000)
    losses[[2, 2000, 2001]] = 30, 1.5, 1.5
    StepLog(tmp_path / "steps", 0).write(
        (x, [y, 1.0, math.nan], False, 1) for x, y in zip(steps, losses, strict=True)
    )
    found = events_in(read_steps(tmp_path / "steps"))
    assert [(event["step"], event["steps"]) for event in found] == [(3, 1), (2001, 2)]


@pytest.mark.parametrize(("loss", "share", "events"), [(1.0, 1, 1), (1.0, 0.2, 0), (5.0, 0.2, 1)])
def test_a_short_batch_must_leap_further(tmp_path, loss, share, events):
    usual = [(step, [0.5 if step else 2.3, 1.0, math.nan], False, 1) for step in range(200)]
    records = StepLog(tmp_path / "steps", 0).write([*usual, (200, [loss, 1.0, math.nan], False, share)])
    assert len(events_in(records)) == events


def test_python_gets_the_state_and_the_batch_of_any_step(cli, tmp_path):
    cli(TOY, "--workdir=run")
    cli(
        TOY, "--workdir=branch", "--resume_from=run/checkpoints/step-000000012.safetensors", "--config.seed=1"
    )
    for name, number in (("run", 3), ("run", 16), ("branch", 14)):
        task, state, batch = runs.replay(name, number, TOY)
        after, logged = make_train_step(task)(state, batch)
        assert float(logged["loss"]) == {x["step"]: x["train/loss"] for x in rows(tmp_path / name)}[number]
        if number == 16:
            saved = read_checkpoint(tmp_path / "run/checkpoints/step-000000016.safetensors")
            assert_identical(tree.flatten(after), saved.tensors)


def test_a_run_of_two_processes_is_said_to_be_inexact(cli, tmp_path):
    flags = ("--config=smoke", "--config.train.sync_bn=false", "--config.train.stop_at_step=3")
    run_command(2, "classification", *flags, f"--workdir={tmp_path / 'run'}")
    result = cli(CLASSIFICATION, "--workdir=run", "--mode=replay", "--step=2")
    assert "not exact" in result.out and "processes: 2 then, 1 now" in result.out


def test_a_picture_is_shown_as_its_file_before_and_after_augmentation(cli, tmp_path):
    for number in range(24):
        file = tmp_path / "data" / "ab"[number % 2] / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (number, 200 * (number % 2), 0) if number != 5 else "white").save(file)

    def build(config, spec):
        task = CLASSIFICATION.build(config, spec)

        def augment(batch, context):
            is_white = (batch["image"] == 255).flatten(1).all(1)[:, None, None, None]
            batch = task.augment(batch, context)
            return batch | {"image": batch["image"].masked_fill(is_white, math.nan)}

        return dataclasses.replace(task, augment=augment)

    project = dataclasses.replace(CLASSIFICATION, build=build)
    settings = (
        "data.root=data",
        "data.workers=0",
        "model.name=convnet",
        "train.batch_size=4",
        "train.epochs=1",
    )
    cli(project, "--config=folder", "--workdir=run", *(f"--config.{x}" for x in settings))
    assert "image, augmented" in cli(project, "--workdir=run", "--mode=replay").out
    [example] = read_json(tmp_path / "run/replay.json")["examples"]
    assert example["input"] == str(tmp_path / "data/b/5.png")
    assert (tmp_path / "run/replay.html").read_text().count("<img") == 2


def test_each_layers_norms_are_logged_and_change_nothing(cli, tmp_path):
    every = "--config.train.log_every=4"
    cli(TOY, every, "--workdir=plain")
    cli(TOY, every, "--workdir=run", "--config.log.layers")
    assert_identical(
        *(read_checkpoint(max(tmp_path.glob(f"{x}/checkpoints/*"))).tensors for x in ("plain", "run"))
    )
    first, *others = (row for row in rows(tmp_path / "run") if "train/grad_norm/head" in row)
    assert [row["step"] for row in others] == [4, 8, 12, 16]
    squares = [x**2 for name, x in first.items() if name.startswith("train/grad_norm/")]
    assert len(squares) == 6 and sum(squares) == pytest.approx(first["train/grad_norm"] ** 2)
    params = init_state(TOY.build(TOY.defaults()))["params"]
    norm = float(torch.cat([params["head.weight"].flatten(), params["head.bias"]]).norm())
    assert first["train/weight_norm/head"] == pytest.approx(norm)
    assert first["train/update_ratio/head"] == pytest.approx(
        0.3 * first["train/grad_norm/head"] / norm, rel=1e-5
    )


def test_a_profile_has_a_trace(cli, tmp_path):
    cli(TOY, "--mode=profile", "--workdir=run")
    events = json.loads((tmp_path / "run/trace.json").read_text())["traceEvents"]
    assert {"train step", "aten::linear"} <= {event["name"] for event in events if event["ph"] == "X"}
