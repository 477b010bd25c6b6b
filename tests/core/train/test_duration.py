"""train.steps, eval.every_steps, train.patience, and epochs of one step."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from core import optim
from core.data import loader
from core.launch.config_files import load_config
from core.storage.checkpoints import Checkpoints
from core.task import Best, Evaluation, Recipe
from core.testing import assert_identical
from core.train import Observer, evaluate, fit, init_state, make_train_step
from tests import toy_project
from tests.helpers import read_json, toy_data, toy_task
from tests.projects.registry import PROJECTS, SMOKES
from tests.runs import assert_same_run, rows


class Diary(Observer):
    def __init__(self):
        self.states = []
        self.scored = []
        self.rates = []

    def on_step(self, state, metrics, examples, waited):
        self.states.append(state)
        self.rates.append(float(metrics["lr"]))

    def on_evaluated(self, state, metrics, improved):
        self.states.append(state)
        self.scored += [int(state["step"])] * any(name.startswith("val/") for name in metrics)

    on_step_evaluated = on_evaluated


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(
    steps=st.integers(1, 14), size=st.sampled_from([4, 9, 30]), accumulate=st.sampled_from([1, 2, 9, "ramp"])
)
def test_a_run_ends_at_its_step_and_its_schedule_with_it(steps, size, accumulate):
    accumulate = (lambda batch: 1 + batch // 4) if accumulate == "ramp" else accumulate
    task = toy_task(steps=steps, batch_size=size, accumulate=accumulate, epochs=7)
    diary = Diary()
    state = fit(task, init_state(task), toy_data(val=3), observer=(diary), eval_every_steps=5)
    assert state["step"] == diary.scored[-1] == steps and len(set(diary.scored)) == len(diary.scored)
    assert set(range(5, steps, 5)) <= set(diary.scored)
    assert task.recipe.clock(state["step"], state["batches"]).epoch == 7


def test_a_cosine_in_epochs_follows_the_steps():
    task = toy_task(steps=8, optimizer=optim.sgd(0.1, optim.schedules.cosine(2, "epoch")))
    diary = Diary()
    fit(task, init_state(task), toy_data(), observer=(diary))
    assert diary.rates == pytest.approx([0.05 * (1 + math.cos(math.pi * step / 8)) for step in range(8)])


@pytest.mark.parametrize(("name", "label"), [x for x in SMOKES if x[1] == "smoke"])
def test_a_projects_rate_is_the_same_at_the_same_share_of_any_length(name, label):
    def rate(steps):
        config = load_config(PROJECTS[name], label)
        config.train.update(steps=steps, accumulate=1)
        for section, key in (("train", "nominal_batch_size"), ("optim", "warmup_steps")):
            config[section].update({key: 0} if key in config[section] else {})
        config.optim.update(
            {"invreg": {"schedule": "cosine"}, "vipformer": {"schedule": "cos"}}.get(name, {})
        )
        task = PROJECTS[name].build(config, None)
        state = init_state(task) | dict.fromkeys(("step", "batches"), torch.tensor(9 * steps // 10))
        return float(make_train_step(task)(state, task.example_batch(size=2))[1]["lr"]), config.optim.lr

    short, peak = rate(10)
    long, _ = rate(10_000)
    assert short == pytest.approx(long) and (short < 0.9 * peak or name == "colored_mnist")


SCORES = {2: 1.0, 4: 3.0, 6: 2.0, 8: 4.0, 10: 4.0, 12: math.nan, 14: 1.0, 16: 9.0}


def scored_by_step(**recipe):
    """A task whose weights count its steps, and whose score at each is in the table."""

    def evaluate(runner, data, split):
        return Evaluation({"score": SCORES[runner(lambda model: round(model.count.item()))]})

    def model():
        module = toy_task().model()
        module.register_buffer("count", torch.tensor(0.0))
        module.register_forward_pre_hook(lambda self, _: self.count.add_(1) is None or None)
        return module

    return toy_task(model=model, evaluate=evaluate, best=(Best("score"),), **{"epochs": 9} | recipe)


def test_patience_ends_a_run_from_whichever_state_it_resumes():
    task = scored_by_step(patience=3)
    data = toy_data(val=3)
    diary = Diary()
    final = fit(task, init_state(task), data, observer=(diary), eval_every_steps=2)
    assert diary.scored == [2, 4, 6, 8, 10, 12, 14] and final["best"]["best"] == 4
    for state in diary.states:
        assert_identical(fit(task, state, data, eval_every_steps=2), final)


def project_with(make):
    def build(config, spec=None):
        return dataclasses.replace(make(), recipe=Recipe.from_config(config, 22))

    return dataclasses.replace(toy_project.PROJECT, build=build)


def test_a_run_out_of_patience_has_finished_and_can_be_given_more(cli, tmp_path):
    project = project_with(scored_by_step)
    flags = ("--config.eval.every_steps=2", "--config.train.steps=16")
    assert "Ended early" in cli(project, *flags, "--config.train.patience=1", "--workdir=run").err
    summary = read_json(tmp_path / "run/summary.json")
    assert (summary["finished"], summary["step"], summary["weights"]["step"]) == (True, 6, 4)
    assert "has finished" in cli(project, "--workdir=run").err
    assert "--extend" in cli(project, "--workdir=run", "--config.train.patience=0", code=2).err
    cli(project, "--workdir=run", "--config.train.patience=0", "--extend")
    assert read_json(tmp_path / "run/summary.json")["metrics"]["val/score"] == 9
    assert (
        "needs validation" in cli(project, "--config.train.patience=1", "--config.eval.every=0", code=2).err
    )


def test_steps_are_resumed_and_extended_exactly(cli, tmp_path):
    project = project_with(lambda: toy_project.build(toy_project.defaults()))
    every = "--config.eval.every_steps=4"
    cli(project, every, "--config.train.steps=15", "--workdir=whole")
    cli(project, every, "--config.train.steps=8", "--workdir=run", "--config.train.stop_at_step=4")
    assert "Finished at step 8" in cli(project, "--workdir=run").out
    for change in ("steps=7", "steps=0", "epochs=9"):
        assert (
            "different config"
            in cli(project, "--workdir=run", "--extend", f"--config.train.{change}", code=2).err
        )
    cli(project, "--workdir=run", "--extend", "--config.train.steps=15")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert [row["step"] for row in rows(tmp_path / "run") if "val/loss" in row] == [4, 6, 8, 12, 15]


def test_an_epoch_of_one_step_costs_no_checkpoint_loader_or_evaluation(cli, tmp_path, monkeypatch):
    saves = []
    starts = []
    save = Checkpoints.save
    read = loader._read
    monkeypatch.setattr(Checkpoints, "save", lambda *args: (saves.append(1), save(*args)))
    monkeypatch.setattr(
        loader, "_read", lambda shards, *args: (starts.append(len(shards)), read(shards, *args))[1]
    )
    sizes = ("train.batch_size=22", "train.steps=60", "train.checkpoint_every=0", "train.log_every=20")
    flags = [f"--config.{x}" for x in (*sizes, "eval.every_steps=30")]
    project = project_with(lambda: toy_project.build(toy_project.defaults()))
    cli(project, *flags, "--workdir=whole", "--config.data.workers=2")
    assert len(saves) == 2 and starts == [60, 1, 1, 1, 1]  # Two evaluations, and the last of two splits.
    assert [row["step"] for row in rows(tmp_path / "whole")] == [1, 20, 30, 40, 60]
    for stop in (31, 0):
        cli(project, *flags, "--workdir=run", f"--config.train.stop_at_step={stop}")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_typed_evaluation_gives_what_a_mapping_does(tmp_path):
    parts = {"top1": torch.tensor(2.0)}, {"x": torch.ones(2).numpy()}, {"a.txt": "é"}, {"f": lambda: ["<p>"]}
    for name, result in (
        ("typed", Evaluation(*parts)),
        ("plain", {k: x for part in parts for k, x in part.items()}),
    ):
        task = toy_task(evaluate=lambda *_, result=result: result)
        figures = []
        assert evaluate(task, None, None, ["val"], tmp_path / name, figures) == {"val/top1": 2}
        assert figures == ["<p>"] and {x.name for x in (tmp_path / name).iterdir()} == {
            "val.npz",
            "val_a.txt",
        }
    with pytest.raises(ValueError, match="not one number"):
        evaluate(toy_task(evaluate=lambda *_: Evaluation({"x": torch.ones(2)})), None, None, ["val"])
