"""Sweeps as studies: exact members, shared folders and successive halving."""

import contextlib
import dataclasses
import os
import signal
import sys

import pytest

from core import runs
from core.errors import UserError
from core.launch import run as run_line
from core.launch import torch_settings
from core.launch.modes.evaluate import make_runner
from core.launch.modes.sweep import halving, lockstep
from core.launch.modes.train.recorder import Recorder
from core.task import Best
from projects.classification.main import PROJECT
from projects.colored_mnist.main import PROJECT as COLORED_MNIST
from tests.helpers import read_json, write_image_folder
from tests.processes import Ranks, run_script, wait_for
from tests.runs import assert_same_run, last_step
from tests.toy_project import PROJECT as TOY

SWEEP = ("--mode=sweep", "--workdir=sweep")
RATES = "optim.lr=0,1e-4,1e-3,3e-3,0.01,0.03,0.1,0.2,1e38"


def entries(folder):
    return {entry["workdir"]: entry for entry in read_json(folder / "sweep.json")["runs"]}


@pytest.mark.parametrize("vmap", ["", "auto", "on"])
def test_a_member_with_dropout_is_its_lone_run(cli, tmp_path, vmap):
    result = cli(TOY, *SWEEP, "--sweep=seed=0,1", f"--vmap={vmap}")
    assert ("as dropout does" in result.err) == (vmap == "on")
    cli(TOY, "--config.seed=1", "--workdir=alone")
    assert_same_run(tmp_path / "sweep/seed=1", tmp_path / "alone")


@pytest.mark.thorough
def test_groups_are_capped_start_no_more_readers_and_ignore_who_is_left(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(lockstep, "MAX_GROUP", 3)
    monkeypatch.setattr("core.data.loader.read_ahead", None)
    flags = ("--config.model.dropout=0", "--config.data.workers=1", "--sweep=seed=0,1,2,3,4", "--vmap=on")
    monkeypatch.setattr("core.launch.modes.train.training.make_runner", without_readers)
    log = cli(TOY, *SWEEP, *flags).err
    assert "Training 3 of the 5" in log and "Training 2 of the 5" in log
    (tmp_path / "sweep/seed=1").rename(tmp_path / "with_others")
    assert "Training 1 of the 5 runs, vmapped" in cli(TOY, *SWEEP).err
    assert_same_run(tmp_path / "sweep/seed=1", tmp_path / "with_others")


def without_readers(job, task, tensors):
    runner = make_runner(job, task, tensors)
    runner.workers = 0
    return runner


@pytest.mark.parametrize("way", ["flag", "file", "swept"])
def test_relative_paths_resume_from_another_folder(cli, tmp_path, monkeypatch, way):
    write_image_folder(tmp_path / "data")
    (tmp_path / "my.yaml").write_text("base: folder\ndata: {root: data}")
    flags = {
        "flag": ("--config=folder", "--config.data.root=data", "--sweep=seed=0,1"),
        "file": ("--config=my.yaml", "--sweep=seed=0,1"),
        "swept": ("--config=folder", "--sweep=seed=0,1;data.root=data"),
    }[way]
    small = ("--config.model.name=mlp", "--config.model.hidden_channels=4", "--config.data.workers=0")
    cli(PROJECT, *SWEEP, *flags, *small, "--config.train.stop_at_step=1")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    cli(PROJECT, "--mode=sweep", "--workdir=../sweep", "--config.train.stop_at_step=0")
    assert [entry["status"] for entry in entries(tmp_path / "sweep").values()] == ["finished"] * 2


def test_a_changed_sweep_keeps_its_earlier_runs_and_counts_none_twice(cli, tmp_path):
    cli(TOY, *SWEEP, "--config.optim.lr=0.1", "--sweep=seed=0,1")
    cli(TOY, *SWEEP, "--sweep=optim.lr=0.05;seed=0")
    printed = cli(TOY, *SWEEP, "--sweep=optim.lr=0.1,0.10;seed=1,2").out.splitlines()
    assert list(entries(tmp_path / "sweep")) == [
        "seed=0",
        "seed=1",
        "optim.lr=0.05,seed=0",
        "optim.lr=0.1,seed=2",
    ]
    assert sorted(line.split()[:2] for line in printed[1:3]) == [
        ["optim.lr=0.05", "1/1"],
        ["optim.lr=0.1", "3/3"],
    ]


def test_a_sweep_that_diverges_throughout_fails_and_says_so(cli, tmp_path):
    for _ in range(2):
        error = cli(TOY, *SWEEP, "--sweep=optim.lr=1e38,2e38", code=3).err
        assert (
            "Every run" in error and "validation" not in error + (tmp_path / "sweep/report.html").read_text()
        )
    assert (tmp_path / "sweep/optim.lr=1e38/log.txt").read_text().count("Training in") == 1


def test_each_member_trains_under_its_own_gpu_settings(cli, monkeypatch):
    in_force = []
    at_steps = []

    @contextlib.contextmanager
    def chosen(settings, device):
        in_force.append(settings.tf32)
        yield
        in_force.pop()

    monkeypatch.setattr(torch_settings, "chosen", chosen)
    monkeypatch.setattr(Recorder, "on_step", lambda *_: at_steps.append(in_force[-1]))
    cli(TOY, *SWEEP, "--config.train.steps=1", "--sweep=train.tf32=true,false")
    assert at_steps == [True, False]


def test_a_config_file_that_is_edited_during_a_sweep_is_refused(cli, tmp_path, monkeypatch):
    file = tmp_path / "my.yaml"
    file.write_text("optim: {lr: 0.1}")
    monkeypatch.setattr(Recorder, "on_step", lambda *_: file.write_text("optim: {lr: 0.2}"))
    error = cli(TOY, *SWEEP, "--config=my.yaml", "--config.train.steps=1", "--sweep=seed=0,1", code=2).err
    assert "my.yaml has changed in optim.lr" in error


def test_a_run_whose_first_model_diverges_is_tried_once(cli, tmp_path):
    flags = ("--config=smoke", "--config.robust.infer=eiil", "--config.robust.infer_share=0.9")
    cli(COLORED_MNIST, *SWEEP, *flags, "--sweep=optim.lr=1e30", code=3)
    assert entries(tmp_path / "sweep")["optim.lr=1e30"]["status"] == "diverged"


def test_more_epochs_alone_cannot_extend_a_run_that_ended_early(cli, refused, tmp_path):
    cli(TOY, "--workdir=run", "--config.optim.lr=0", "--config.train.patience=1", "--config.train.epochs=9")
    stopped = last_step(tmp_path / "run")
    longer = ("--workdir=run", "--config.train.epochs=12", "--extend")
    assert "train.patience" in cli(TOY, *longer, code=2).err
    cli(TOY, *longer, "--config.train.patience=2")
    assert last_step(tmp_path / "run") > stopped


# Several processes


def worker(arguments, dies_at=None, gate=None):
    """A command that is killed at some (seed, step), or waits in its first step until a file exists."""
    on_step = Recorder.on_step

    def watched(self, state, *args):
        on_step(self, state, *args)
        if (state["seed"], state["step"]) == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if gate:
            gate.with_suffix(".reached").touch()
            wait_for(gate.exists)

    Recorder.on_step = watched
    sys.exit(run_line(TOY, arguments))


def test_commands_share_a_folder_and_the_last_writes_the_table(cli, tmp_path):
    flags = ["--mode=sweep", "--sweep=seed=0,1,2", f"--workdir={tmp_path / 'sweep'}"]
    with Ranks(1, worker, flags, None, tmp_path / "gate") as slow:
        wait_for((tmp_path / "gate.reached").exists)
        with Ranks(1, worker, flags, (1, 8)) as killed:
            assert killed.codes() == [-9]
        assert "The last to end" in cli(TOY, *flags).out
        assert not (tmp_path / "sweep/report.html").exists()
        (tmp_path / "gate").touch()
        slow.succeed()
        assert " 3/3 " in slow.output() and (tmp_path / "sweep/report.html").exists()
    assert "Resuming" in (tmp_path / "sweep/seed=1/log.txt").read_text()
    assert (tmp_path / "sweep/seed=0/log.txt").read_text().count("Training in") == 1
    cli(TOY, "--config.seed=1", "--workdir=alone")
    assert_same_run(tmp_path / "sweep/seed=1", tmp_path / "alone")


SCRIPT = """
import dataclasses, os, pathlib, sys
from core import runs
from core.launch import launch
from tests.toy_project import PROJECT as TOY

def build(config, spec):
    task = TOY.build(config, spec)
    def loss(model, batch, context):
        pathlib.Path("{folder}", f"trainer-{{os.getpid()}}").touch()
        if (config.seed, context.clock.step) == (1, 7) and not os.path.exists("{folder}/killed"):
            pathlib.Path("{folder}/killed").touch()
            os.kill(os.getpid(), 9)
        return task.loss(model, batch, context)
    return dataclasses.replace(task, loss=loss)

PROJECT = dataclasses.replace(TOY, build=build)
pathlib.Path("{folder}", f"script-{{os.getpid()}}").touch()
sys.orig_argv = [sys.executable, *sys.argv]
{call}
"""


@pytest.mark.parametrize(
    "call",
    [
        "launch(PROJECT)",
        pytest.param(
            "runs.sweep(PROJECT, 'demo', {'seed': range(4)}, sys.argv[1][10:], parallel=2)",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_parallel_workers_give_the_lone_runs_although_one_is_killed(cli, tmp_path, monkeypatch, call):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    (tmp_path / "study.py").write_text(SCRIPT.format(folder=tmp_path, call=call))
    flags = (f"--workdir={tmp_path / 'sweep'}", "--mode=sweep", "--sweep=seed=0,1,2,3", "--parallel=2")
    run_script(tmp_path / "study.py", *flags)
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("trainer-*"))) >= 2
    assert len(list(tmp_path.glob("script-*"))) == (3 if "launch" in call else 1)
    assert [entry["status"] for entry in entries(tmp_path / "sweep").values()] == ["finished"] * 4
    cli(TOY, "--config.seed=1", "--workdir=alone")
    assert_same_run(tmp_path / "sweep/seed=1", tmp_path / "alone")


# Successive halving


def test_halving_promotes_by_the_mean_over_seeds_and_survivors_are_their_lone_runs(cli, tmp_path):
    length = "--config.train.steps=12"
    cli(TOY, *SWEEP, length, f"--sweep={RATES};seed=0,1", "--halving=3")
    found = entries(tmp_path / "sweep")
    at_rung = {}
    for rate in RATES.partition("=")[2].split(",")[:-1]:
        overrides = {"optim.lr": rate, "train.steps": 12, "train.stop_at_step": 4}
        lone = [runs.train(TOY, "demo", f"{rate}-{x}", overrides=overrides | {"seed": x}) for x in (0, 1)]
        at_rung[rate] = sum(run.metrics["val/loss"] for run in lone)
    best = sorted(at_rung, key=at_rung.get)[:3]
    finished = {name for name, entry in found.items() if entry["status"] == "finished"}
    assert finished == {f"optim.lr={rate},seed={seed}" for rate in best for seed in (0, 1)}
    assert {last_step(tmp_path / "sweep" / name) for name in found.keys() - finished} == {4}
    cli(TOY, length, f"--config.optim.lr={best[0]}", "--config.seed=1", "--workdir=alone")
    assert_same_run(tmp_path / f"sweep/optim.lr={best[0]},seed=1", tmp_path / "alone")

    before = read_json(tmp_path / "sweep/sweep.json")
    other = ("--halving=2", "--sweep=optim.lr=0.1,0.2,0.03")
    assert "has gone past step 6" in cli(TOY, *SWEEP, *other, code=2).err
    assert read_json(tmp_path / "sweep/sweep.json") == before


def killed_before_a_score(arguments):
    halving.save_score = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    run_line(TOY, arguments)


def test_halving_ends_the_same_with_kills_and_two_commands(cli, tmp_path):
    flags = ["--mode=sweep", "--config.train.steps=16", f"--sweep={RATES}", "--halving=2"]
    cli(TOY, *flags, "--workdir=calm")
    flags.append(f"--workdir={tmp_path / 'sweep'}")
    for work in ((killed_before_a_score, flags), (worker, flags, (0, 7)), (worker, flags, (0, 13))):
        with Ranks(1, *work) as killed:
            assert killed.codes() == [-9], killed.output()
        if work[0] is killed_before_a_score:
            with Ranks(1, worker, flags, (0, 6)) as one, Ranks(1, worker, flags, (0, 6)) as other:
                assert one.codes() + other.codes() == [-9, -9]
    cli(TOY, *SWEEP)
    assert entries(tmp_path / "sweep") == entries(tmp_path / "calm")
    assert sorted(last_step(tmp_path / "calm" / name) for name in entries(tmp_path / "calm"))[-6:] == [
        4,
        8,
        8,
        16,
        16,
        16,
    ]
    for name, entry in entries(tmp_path / "calm").items():
        if entry["status"] == "finished":
            assert_same_run(tmp_path / "sweep" / name, tmp_path / "calm" / name)


def test_halving_follows_a_goal_that_rises(cli, tmp_path):
    def build(config, spec):
        return dataclasses.replace(TOY.build(config, spec), best=(Best("loss", higher_is_better=True),))

    rows = runs.sweep(
        dataclasses.replace(TOY, build=build), "demo", {"optim.lr": [0, 0.02]}, "sweep", halving=2
    )
    assert [row["status"] for row in rows] == ["finished", "paused"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--sweep=seed=0,1",), "other than the seed"),
        ((f"--sweep={RATES}", "--vmap=on"), "no --vmap=on"),
        ((f"--sweep={RATES}", "--config.train.stop_at_step=3"), "by itself"),
        ((f"--sweep={RATES}", "--output=table.txt"), ".md, .tex, .csv"),
    ],
)
def test_what_halving_cannot_do_is_refused(refused, flags, message):
    assert message in refused(TOY, *SWEEP, "--halving=3", *flags)


def test_halving_never_chooses_on_test_data(refused):
    flags = ("--config=digits_mlp", "--config.data.holdout=0", "--sweep=optim.lr=0.1,0.2", "--halving=2")
    assert "needs validation" in refused(PROJECT, *SWEEP, *flags)


# From Python


def test_named_configs_are_swept_from_python(tmp_path):
    pandas = pytest.importorskip("pandas")
    axes = {"config": ["digits_mlp", "smoke"], "seed": (0, 1)}
    overrides = {"model.name": "mlp", "train.steps": 2}
    table = pandas.DataFrame(runs.sweep(PROJECT, None, axes, tmp_path / "sweep", overrides=overrides))
    assert table.groupby("config")["test/top1"].count().to_dict() == {"digits_mlp": 2, "smoke": 2}
    alone = runs.train(PROJECT, "smoke", tmp_path / "alone", overrides=overrides | {"seed": 1})
    assert_same_run(tmp_path / "sweep/config=smoke,seed=1", alone.path)
    assert runs.sweep(PROJECT, None, workdir=tmp_path / "sweep") == table.to_dict("records")
    with pytest.raises(UserError, match="comma"):
        runs.sweep(PROJECT, None, {"data.root": ["a,b"]})


def test_a_config_object_is_needed_again_to_resume(tmp_path):
    config = TOY.defaults()
    config.train.steps = 2
    assert [row["step"] for row in runs.sweep(TOY, config, "seed=0,1", tmp_path)] == [2, 2]
    assert len(runs.sweep(TOY, config, "seed=2", tmp_path)) == 3
    with pytest.raises(UserError, match="config object"):
        runs.sweep(TOY, None, "seed=3", tmp_path)
