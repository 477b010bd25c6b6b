"""The robust objectives in a user's own task: over processes, in whole runs, and on inferred environments."""

import base64
import dataclasses
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from core import losses, metrics, optim, rng, robust, runs, testing
from core.config import base_config, extended
from core.data import ArraySource, Data, Subset, WithEnvironments, training_batches
from core.data.environments import group_balanced
from core.data.sampling import epoch_order
from core.errors import InvalidArgument
from core.inference import Runner
from core.launch import Project, run
from core.launch.modes.train.recorder import Recorder
from core.robust import Robust
from core.storage import read_weights
from core.task import Recipe, Task
from core.train import fit, init_state, make_gradient_fn, make_train_step
from tests.helpers import double, read_json, vector
from tests.processes import Ranks, results
from tests.runs import final_state

METHODS = ("dro", "irm", "vrex", "fishr")
SIZE = 400


def draw(key, size, agreement=0.95):
    """A weak feature that always tells the label, and a strong one that tells the environment."""
    label = torch.arange(size) % 2
    environment = torch.where(rng.uniform(rng.key(key, "agrees"), (size,)) < agreement, label, 1 - label)
    signal = torch.stack([2.0 * label - 1, 6.0 * environment - 3], 1)
    return {"x": signal + rng.normal(key, (size, 2)), "label": label, "environment": environment}


def source(seed, size, agreement=0.95):
    return ArraySource(**{name: x.numpy() for name, x in draw(rng.key(seed), size, agreement).items()})


def defaults():
    config = base_config(train={"epochs": 10, "batch_size": 20, "checkpoint_every": 5}, optim={"lr": 0.03})
    return extended(config, **robust.options())


def judge(model, batch):
    logits = model(batch["x"])
    slopes = losses.loss_slopes(losses.cross_entropy, logits, batch["label"])
    return {"is_wrong": logits.argmax(1) != batch["label"], "slope": slopes}


def accuracy(model, batch):
    return {"top1": metrics.weighted(metrics.accuracy(model(batch["x"]), batch["label"]), batch["weight"])}


def build(config, spec=None, objective=None):
    objective = objective or Robust.from_config(config, {"classes": ["a", "b"]})

    def loss(model, batch, context):
        with objective.watching(model) as inputs:
            logits = model(batch["x"])
        return objective.loss(
            lambda x: losses.cross_entropy(x, batch["label"]), logits, batch, context, inputs=inputs
        )

    return Task(
        lambda: nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2)),
        loss,
        optim.adam(config.optim.lr),
        Recipe.from_config(config, SIZE),
        draw,
        evaluate=lambda runner, data, split: runner.means(accuracy, data.splits[split]),
        **objective.task_fields(judge),
    )


def load_data(config, spec=None):
    return Data({"train": source(0, SIZE), "test": source(1, SIZE, agreement=0)})


PROJECT = Project("shortcut", None, defaults, load_data, build)


def task_of(method):
    return build(extended(defaults(), robust={"method": method, "delay": 0.0}))


def gradients():
    """With 7 rows, shards are uneven and lack groups. With 2, one of three processes has no row."""
    found = {}
    order = {"seed": 0, "epoch": 0, "numbers": range(1), "batches_per_epoch": 1}
    for method in METHODS:
        task = task_of(method)
        for size in (7, 2):
            batch = next(training_batches(group_balanced(source(0, 40, 0.7)), size, **order))
            result = make_gradient_fn(task)(double(init_state(task)), [double(batch)])
            found[f"{method} {size}"] = vector(result.grads | dict(result.extras))
    return found


def test_three_processes_have_the_gradients_of_one():
    expected = gradients()
    assert all(x.isfinite().all() and x.any() for x in expected.values())
    for found in results(3, gradients):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_the_step_is_pure_and_refuses_micro_batches(method):
    task = task_of(method)
    testing.check_purity(task)
    testing.check_no_host_sync(task)
    with pytest.raises(InvalidArgument, match="not a sum over micro-batches"):
        make_train_step(task)(init_state(task), [task.example_batch(), task.example_batch()])


@pytest.mark.parametrize(
    ("method", "column", "value"),
    [("irm", "environment", 2), ("vrex", "environment", -1), ("dro", "environment", 2), ("dro", "label", 1)],
)
def test_an_example_outside_the_declared_groups_is_refused(method, column, value):
    task = build(defaults(), objective=Robust(method, classes=2 - (column == "label")))
    batch = task.example_batch()
    batch[column][0] = value
    with pytest.raises(InvalidArgument, match="but a batch has"):
        make_train_step(task)(init_state(task), batch)


def test_a_weight_of_zero_is_no_penalty():
    def terms(**keys):
        task = build(extended(defaults(), robust={"method": "irm", "delay": 0.0} | keys))
        return make_train_step(task)(init_state(task), task.example_batch())[1]

    unset, zero = terms(), terms(weight=0.0)
    assert unset["penalty"] > 1
    torch.testing.assert_close(zero["loss"], unset["loss"] - unset["penalty"])  # Unset, λ is 1.


def test_dro_adjusts_each_groups_loss_by_its_size():
    task = task_of("dro")
    state = init_state(task)
    state["params"] = {name: 0 * x for name, x in state["params"].items()}  # Every loss is log 2.
    batch = task.example_batch(size=4) | {"environment": torch.tensor([0, 0, 1, 0])}
    batch["group_size"] = torch.tensor([1, 9, 36, 9])
    logits = make_train_step(task)(state, batch)[0]["extras"]["group_logits"]
    risks = torch.tensor([np.log(2) + 3, np.log(2) + 0.5, np.log(2) + 1, 0])
    torch.testing.assert_close(logits, (0.03 * risks).log_softmax(0).float())


def test_groups_are_drawn_equally_often():
    skewed = source(0, 4000)
    columns = skewed.columns
    groups = (2 * columns["label"] + columns["environment"])[epoch_order(group_balanced(skewed), 0, 0)]
    assert np.bincount(groups) / 4000 == pytest.approx([0.25] * 4, abs=0.025)
    with pytest.raises(InvalidArgument, match="an integer environment for each of 4,000"):
        WithEnvironments(skewed, np.zeros(3, int))


def test_a_shortcut_is_unlearned_with_known_and_with_inferred_environments(tmp_path):
    def score(name, **keys):
        overrides = {f"robust.{key}": value for key, value in keys.items()}
        runs.train(PROJECT, defaults(), tmp_path / name, overrides=overrides)
        return read_json(tmp_path / name / "summary.json")["metrics"]["test/top1"]

    # The weak feature alone can give 84.
    assert score("plain") < 45
    assert score("known", method="dro") > 70
    assert score("inferred", method="dro", infer="mistakes") > 70
    assert runs.replay(tmp_path / "inferred", 3, PROJECT).batch["group_size"].unique().numel() == 4


@pytest.mark.parametrize("method", METHODS)
def test_at_its_defaults_a_method_still_learns_where_there_is_no_shortcut(method):
    digits = load_digits()
    objective = Robust.from_config(extended(defaults(), robust={"method": method}), {"classes": range(10)})
    task = dataclasses.replace(
        build(defaults(), objective=objective),
        model=lambda: nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)),
        optimizer=optim.sgd(0.05, momentum=0.9),
    )
    columns = {"x": digits.data / 16, "label": digits.target, "environment": np.arange(1797) // 7 % 2}
    whole = ArraySource(**columns)
    train = group_balanced(Subset(whole, np.arange(SIZE)))
    state = fit(task, init_state(task), Data({"train": train}))
    assert Runner(task.blueprint, state).means(accuracy, Subset(whole, np.arange(SIZE, 1797)))["top1"] > 75


def test_eiils_partition_is_the_optimum_that_gradient_ascent_finds(tmp_path):
    keys = {"robust.method": "irm", "robust.infer": "eiil", "train.stop_at_step": 1}
    runs.train(PROJECT, defaults(), tmp_path, overrides=keys)
    saved = read_weights(str(tmp_path / "last.safetensors")).spec["inferred_environments"]
    ours = np.unpackbits(np.frombuffer(base64.b64decode(saved), np.uint8)).astype(bool)

    batch = draw(rng.key(0), SIZE)
    scales = torch.ones(SIZE, 1, requires_grad=True)
    logits = runs.load(tmp_path / "reference", PROJECT).module(batch["x"])
    loss = nn.functional.cross_entropy(scales * logits, batch["label"], reduction="sum")
    slopes = torch.autograd.grad(loss, scales)[0].flatten()
    membership = rng.normal(rng.key(0), (SIZE,)).requires_grad_()
    optimizer = torch.optim.Adam([membership], 0.05, maximize=True, eps=1e-16)
    for _ in range(300):
        optimizer.zero_grad()
        q = membership.sigmoid()
        ((q * slopes).mean() ** 2 + ((1 - q) * slopes).mean() ** 2).backward()
        optimizer.step()
    assert ((membership > 0).numpy() == ours).mean() in (0, 1)


def killed_at(step, in_reference, *flags):
    on_step = Recorder.on_step

    def dying(self, state, *args, **kwargs):
        if int(state["step"]) == step and (self._workdir.path.name == "reference") == in_reference:
            os.kill(os.getpid(), signal.SIGKILL)
        on_step(self, state, *args, **kwargs)

    Recorder.on_step = dying
    return run(PROJECT, flags)


def test_kills_in_the_first_model_and_after_it(cli, tmp_path):
    flags = ["--config.robust.method=dro", "--config.robust.infer=mistakes", "--config.train.epochs=2"]
    flags.append("--config.robust.infer_share=0.5")
    cli(PROJECT, *flags, "--workdir=whole")
    flags.append(f"--workdir={tmp_path / 'killed'}")
    for step, in_reference in ((17, True), (3, False), (27, False)):
        with Ranks(1, killed_at, step, in_reference, *flags) as ranks:
            assert ranks.codes() == [-signal.SIGKILL], ranks.output()
    shutil.rmtree(tmp_path / "killed/reference")  # The checkpoints have what it found.
    cli(PROJECT, *flags)
    testing.assert_identical(final_state(tmp_path / "killed"), final_state(tmp_path / "whole"))
    flags = [
        "--resume_from=whole",
        "--workdir=branch",
        "--config.train.epochs=3",
        "--config.robust.infer=eiil",
    ]
    assert "robust.infer=mistakes" in cli(PROJECT, *flags, code=2).err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("robust.method=irm train.accumulate=2", "train.accumulate=1"),
        ("robust.infer=eiil", "robust.method=dro"),
        ("robust.method=drop", "Did you mean dro"),
        ("robust.method=irm robust.delay=5", "a share of the run"),
    ],
)
def test_refusals(cli, keys, message):
    assert message in cli(PROJECT, *(f"--config.{key}" for key in keys.split()), code=2).err


def test_fishr_watches_the_layer_that_runs_last():
    model = nn.ModuleDict({"head": nn.Linear(4, 2), "body": nn.Linear(2, 4)})
    with Robust("fishr").watching(model) as inputs:
        features = model.body(torch.ones(3, 2))
        model.head(features)
    assert inputs[-1] is features


def test_a_first_model_that_always_gives_one_answer_is_refused(cli):
    def one_answer(config, spec=None):
        task = build(config)
        constant = task.inference and task.inference._replace(
            judge=lambda model, batch: judge(lambda x: 0 * model(x), batch)
        )
        return dataclasses.replace(task, inference=constant)

    flags = ["--config.robust.method=dro", "--config.robust.infer=mistakes", "--config.train.steps=2"]
    project = dataclasses.replace(PROJECT, build=one_answer)
    assert "would only be the classes" in cli(project, *flags, code=2).err


@pytest.mark.parametrize("names", [{"method": "balanced"}, {"method": "irm", "inference": "EIIL"}])
def test_a_misspelt_name_is_not_taken_for_another(names):
    with pytest.raises(InvalidArgument, match="takes a method of"):
        Robust(**names)
