"""The combinations around resuming: each goes on to the right result, or is refused and changes nothing."""

import dataclasses
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from core.config import extended
from core.errors import UserError
from core.launch.modes.train.recorder import Recorder
from core.launch.plan import Action, Lookups, decide
from core.launch.request import Request
from core.metrics import Term
from core.storage import read_checkpoint, tensor_files
from core.storage.workdir_contents import Saved, WorkdirContents
from projects.classification.main import PROJECT
from tests import toy_project
from tests.helpers import read_json, write_image_folder
from tests.processes import Ranks, command
from tests.runs import assert_same_run
from tests.toy_configs import demo

TOY = toy_project.PROJECT
STOP = "--config.train.stop_at_step=8"
PICTURES = (
    "--config=folder",
    "--config.model.name=mlp",
    "--config.model.hidden_channels=8",
    "--config.optim.layer_decay=1",
    "--config.train.batch_size=4",
    "--config.data.workers=0",
)


def edit(path, change):
    values = read_json(path)
    change(values)
    path.write_text(json.dumps(values))


def test_the_decision_needs_no_disk():
    lookups = Lookups(lambda name: toy_project.defaults(), pytest.fail, pytest.fail)
    plan = decide(TOY, Request(overrides={"optim.lr": "0.5"}), WorkdirContents(), lookups)
    assert (plan.action, plan.description["changes"]) == (Action.START, {"optim.lr": (0.3, 0.5)})


def plan_for(**flags):
    """The plan of a command on a toy run that has a checkpoint at step 8, and began from init.weights."""
    config = toy_project.defaults()
    config.init.weights = "/first"
    header = {"kind": "checkpoint", "config": config.to_dict()}
    contents = WorkdirContents(
        Path("/run"),
        description={"project": "toy", "recipe": "demo", "branch": None},
        config=config.to_dict(),
        checkpoints=(8,),
        trained=Saved(Path("/run/checkpoints/step-000000008.safetensors"), header),
    )
    lookups = Lookups(lambda name: toy_project.defaults(), lambda location: None, pytest.fail)
    return decide(TOY, Request(**flags), contents, lookups)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"overrides": {"optim.lr": "0.5", "seed": "4"}},
            r"(?s)(?=.*lr: 0.3 then, 0.5 now).*seed: 0 then, 4",
        ),
        ({"overrides": {"train.epochs": "5"}}, "Add --extend"),
        ({"overrides": {"train.epochs": "2"}, "extend": True}, "train.epochs: 3 then, 2 now"),
        ({"overrides": {"optim.lr": "0.5"}, "extend": True}, "optim.lr"),
        ({"resume_from": "other"}, "did not branch from other"),
    ],
)
def test_what_would_mix_two_runs_is_refused(flags, message):
    assert plan_for(overrides={"train.epochs": "5"}, extend=True).action is Action.RESUME
    with pytest.raises(UserError, match=message):
        plan_for(**flags)


@pytest.mark.parametrize("mode", ["eval", "predict", "export", "audit"])
def test_a_runs_own_weights_win_over_those_that_it_began_from(mode):
    for given, expected in (("/first", "/run"), ("/other", "/other")):
        assert plan_for(mode=mode, overrides={"init.weights": given}).weights == expected


def killed_at_its_first_step(*arguments):
    Recorder.on_step = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    command("classification", *arguments)


def test_a_branch_killed_before_its_first_checkpoint_goes_on_from_its_source(cli, tmp_path):
    cli(PROJECT, "--config=smoke", "--workdir=source", STOP)
    flags = (f"--resume_from={tmp_path / 'source'}", "--config.optim.lr=0.01")
    cli(PROJECT, *flags, "--workdir=whole")
    with Ranks(1, killed_at_its_first_step, *flags, f"--workdir={tmp_path / 'branch'}") as ranks:
        assert ranks.codes() == [-signal.SIGKILL]
    assert not (tmp_path / "branch/checkpoints").exists()
    cli(PROJECT, "--workdir=source")  # It moves on, and deletes the checkpoint that was branched from.
    assert not (tmp_path / "source/checkpoints/step-000000008.safetensors").exists()
    cli(PROJECT, "--workdir=branch")
    assert_same_run(tmp_path / "branch", tmp_path / "whole")
    shutil.rmtree(tmp_path / "source")
    assert "Finished" in cli(PROJECT, *flags, "--workdir=branch").out


def test_weights_without_checkpoints_are_kept(cli, refused, tmp_path):
    cli(TOY, "--workdir=run", STOP)
    shutil.rmtree(tmp_path / "run/checkpoints")
    for name in ("last.safetensors", "summary.json"):  # As a killed run has neither.
        (tmp_path / "run" / name).unlink()
    assert "best.safetensors) but no checkpoint" in refused(TOY, "--config=demo", "--workdir=run")


def test_a_run_that_has_lost_its_best_weights_does_not_pass_off_others(cli, refused, tmp_path):
    cli(TOY, "--workdir=run", STOP)
    (tmp_path / "run/best.safetensors").unlink()
    assert "lost its best.safetensors" in refused(TOY, "--workdir=run")
    assert "--weights=last" in refused(TOY, "--workdir=run", "--mode=eval")


def test_the_fine_tuning_command_with_another_mode_uses_the_runs_own_weights(cli, tmp_path):
    write_image_folder(tmp_path / "data")
    data = (*PICTURES, "--config.data.root=data")
    cli(PROJECT, *data, "--workdir=first", "--config.train.stop_at_step=1")
    tuning = (*data, "--config.init.weights=first", "--workdir=tuned")
    cli(PROJECT, *tuning)
    asked = ("--mode=predict", "--input=data/test")
    own, first = (cli(PROJECT, f"--workdir={name}", *asked).lines for name in ("tuned", "first"))
    assert cli(PROJECT, *tuning, *asked).lines == own != first
    cli(PROJECT, *tuning, "--mode=eval")
    assert read_json(tmp_path / "tuned/eval.json")["weights"].startswith("tuned/")
    assert "tensors from tuned/" in cli(PROJECT, *tuning, "--mode=audit").err
    other = "--config.init.weights=first/last.safetensors"
    assert cli(PROJECT, "--workdir=tuned", other, *asked).lines == first


def test_resume_from_is_never_ignored(cli, refused):
    cli(TOY, "--workdir=run", STOP)
    assert "neither a checkpoint nor a run" in refused(TOY, "--workdir=run", "--resume_from=NOWHERE")


def test_a_finished_runs_results_are_not_printed_for_other_data(cli, refused, tmp_path):
    write_image_folder(tmp_path / "data")
    write_image_folder(tmp_path / "other", count=5)
    cli(PROJECT, *PICTURES, "--config.data.root=data", "--workdir=run")
    assert "--mode=eval" in refused(PROJECT, "--workdir=run", "--config.data.root=other")
    (tmp_path / "data").rename(tmp_path / "moved")
    for flags in (["--config.data.root=moved"], [], [*PICTURES, "--config.data.root=data"]):
        assert "Finished" in cli(PROJECT, "--workdir=run", *flags).out
    (tmp_path / "other").rename(tmp_path / "data")
    assert "--mode=eval" in refused(PROJECT, "--workdir=run", "--config.data.root=data")


def test_swapped_class_folders_are_refused(cli, refused, tmp_path):
    root = write_image_folder(tmp_path / "data")
    cli(PROJECT, *PICTURES, "--config.data.root=data", "--workdir=run", "--config.train.stop_at_step=1")
    for old, new in (("red", "spare"), ("blue", "red"), ("spare", "blue")):
        (root / "train" / old).rename(root / "train" / new)
    assert "The data has changed" in refused(PROJECT, "--workdir=run")


def test_an_edited_config_file_is_refused(cli, refused, tmp_path):
    cli(TOY, "--workdir=run", STOP)
    edit(tmp_path / "run/config.json", lambda config: config["optim"].update(lr=0.01))
    for flags in ([], ["--config=demo"]):
        message = refused(TOY, "--workdir=run", *flags)
        assert "optim.lr: 0.3 then, 0.01 now" in message and "edited" in message


def build_with_a_penalty(config, spec=None):
    task = PROJECT.build(config, spec)

    def loss(model, batch, context):
        term = task.loss(model, batch, context)["loss"]
        return {"loss": Term(term.total + model.logits.weight.abs().sum(), term.size)}

    return dataclasses.replace(task, loss=loss)


def build_another_model(config, spec=None):
    task = PROJECT.build(config, spec)
    return dataclasses.replace(task, model=lambda: task.model())


def test_a_project_and_its_extension_do_not_resume_each_other(cli, refused):
    mine = dataclasses.replace(PROJECT, build=build_with_a_penalty)
    for project, other, name in ((mine, PROJECT, "mine"), (PROJECT, mine, "stock")):
        cli(project, "--config=smoke", f"--workdir={name}", "--config.train.stop_at_step=1")
        assert "test_plans.build_with_a_penalty" in refused(other, f"--workdir={name}")
        cli(project, f"--workdir={name}", "--config.train.stop_at_step=2")
    cli(PROJECT, "--workdir=mine", "--mode=eval")  # The model is the stock one.
    another = dataclasses.replace(PROJECT, build=build_another_model)
    cli(another, "--resume_from=stock", "--workdir=branch", "--config.train.stop_at_step=3")
    assert "another model" in refused(PROJECT, "--workdir=branch", "--mode=eval")


def change_the_recipe(monkeypatch):
    later = {"optim": {"lr": 0.07}, "model": {"dropout": 0.4}}
    monkeypatch.setattr(demo, "get_config", lambda: extended(toy_project.defaults(), **later))


def test_a_run_outlives_a_change_of_its_recipe(cli, refused, tmp_path, monkeypatch):
    flags = ("--config=demo", "--config.seed=3", "--config.model.dropout=0.2")
    cli(TOY, *flags, "--workdir=whole")
    cli(TOY, *flags, "--workdir=run", "--config.train.stop_at_step=3")
    change_the_recipe(monkeypatch)
    assert "seed: 3 then, 0 now" in refused(TOY, "--config=demo", "--workdir=run")
    for stop in (8, 0, 0):
        message = cli(TOY, *flags, "--workdir=run", f"--config.train.stop_at_step={stop}").err
        assert "demo has changed" in message and "optim.lr=0.3 (now 0.07)" in message
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("first_format", [False, True])
def test_a_sweep_outlives_a_change_of_its_recipe(cli, tmp_path, monkeypatch, first_format):
    flags = ("--config=demo", "--mode=sweep", "--sweep=seed=0,1", "--vmap=off")
    cli(TOY, *flags, "--workdir=whole")
    cli(TOY, *flags, "--workdir=sweep", STOP)
    shutil.rmtree(tmp_path / "sweep/seed=1")  # It has yet to start.
    if first_format:
        edit(tmp_path / "sweep/sweep.json", lambda saved: saved.pop("recipes"))
    change_the_recipe(monkeypatch)
    assert "demo has changed" in cli(TOY, *flags, "--workdir=sweep").err
    for name in ("seed=0", "seed=1"):
        assert_same_run(tmp_path / "sweep" / name, tmp_path / "whole" / name)


def test_a_checkpoint_with_the_first_kind_of_fingerprint_resumes_on_its_own_data_only(cli, refused, tmp_path):
    root = write_image_folder(tmp_path / "data")
    cli(PROJECT, *PICTURES, "--config.data.root=data", "--workdir=run", "--config.train.stop_at_step=1")
    checkpoint = read_checkpoint(max((tmp_path / "run/checkpoints").iterdir()))
    header = {key: x for key, x in checkpoint.header.items() if key not in ("fingerprint_version", "code")}
    # The hash that the first release gives these files.
    tensor_files.write(checkpoint.path, checkpoint.tensors, header | {"fingerprint": "fcc2dde67d58ba1d"})
    (root / "test/red/0.png").rename(root / "test/red/00.png")
    assert "The data has changed" in refused(PROJECT, "--workdir=run")
    (root / "test/red/00.png").rename(root / "test/red/0.png")
    assert "Finished" in cli(PROJECT, "--workdir=run").out
