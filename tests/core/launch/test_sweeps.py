import dataclasses
import math
import os
import signal
import sys

import pytest
from safetensors.torch import load_file
from scipy import stats

from core.config import Key, extended
from core.launch import run as run_line
from core.launch.modes.sweep.search import points
from core.launch.modes.train.recorder import Recorder
from core.metrics import Term
from projects.classification.main import PROJECT
from tests import toy_project
from tests.helpers import quick_first, read_json, relative_error, snapshot, vector
from tests.processes import Ranks
from tests.runs import assert_same_run, last_step

SMALL = ("--config=smoke", "--config.model.name=mlp", "--config.model.hidden_channels=16")
SWEEP = (*SMALL, "--mode=sweep", "--workdir=sweep")
TOY = toy_project.PROJECT
TOY_SWEEP = ("--config.model.dropout=0", "--mode=sweep", "--workdir=sweep")


def runs(folder):
    return read_json(folder / "sweep.json")["runs"]


def test_a_grid_with_tuples():
    assert points("a=1, 2; config.b=(1,2),();") == [{"a": a, "b": b} for a in "12" for b in ("(1,2)", "()")]


@pytest.mark.parametrize("model", quick_first("convnet", "mlp"))
def test_a_vmapped_member_matches_the_same_run_alone(cli, tmp_path, model):
    flags = (f"--config.model.name={model}", "--config.train.batch_size=34", "--config.train.epochs=2")
    printed = cli(
        PROJECT, *SWEEP, *flags, "--sweep=seed=0,1;optim.lr=0.001,0.1", "--vmap=on"
    ).out.splitlines()
    cli(PROJECT, *SMALL, *flags, "--config.seed=1", "--config.optim.lr=0.1", "--workdir=alone")
    member = tmp_path / "sweep/seed=1,optim.lr=0.1"
    assert (
        relative_error(
            *(vector(load_file(path / "last.safetensors")) for path in (member, tmp_path / "alone"))
        )
        < 1e-5
    )
    assert (member / "log.txt").read_text().count("Training in") == 1

    found = runs(tmp_path / "sweep")
    assert [run["overrides"] for run in found] == [
        {"seed": s, "optim.lr": x} for s in (0, 1) for x in (0.001, 0.1)
    ]
    first, second = (run["metrics"]["val/top1"] for run in found[1::2])
    setting, finished, mean, _, deviation, *_ = printed[1].split()
    assert (setting, finished) == ("optim.lr=0.1", "2/2")
    expected = [(first + second) / 2, abs(first - second) / 2**0.5]
    assert [float(mean), float(deviation)] == pytest.approx(expected, abs=0.005)
    assert "4 runs were vmapped" in printed[-1]


@pytest.mark.parametrize(
    "key", ["model.hidden_channels=8,9", "optim.final_lr_ratio=0.1,0.5", "optim.weight_decay=0,0.1"]
)
def test_runs_that_differ_beyond_their_state_are_not_stacked(cli, key):
    result = cli(PROJECT, *SWEEP, f"--sweep={key}", "--vmap=on", "--config.train.stop_at_step=1")
    assert "0 runs were vmapped and 2 in sequence" in result.out


def test_a_task_that_cannot_be_vmapped_runs_in_sequence(cli):
    flags = ("--config.model.name=resnet20", "--config.train.recompute", "--config.train.stop_at_step=1")
    result = cli(PROJECT, *SWEEP, *flags, "--sweep=seed=0,1", "--vmap=on")
    assert "cannot be vmapped" in result.err and "2 in sequence" in result.out


@pytest.mark.parametrize("vmap", ["on", "off"])
def test_one_diverging_run_does_not_end_the_others(cli, tmp_path, vmap):
    printed = cli(TOY, *TOY_SWEEP, "--sweep=optim.lr=1e38,0.1", f"--vmap={vmap}").out.splitlines()
    assert [run["status"] for run in runs(tmp_path / "sweep")] == ["diverged", "finished"]
    assert printed[2].split()[1:3] == ["0/1", "n/a"]


def signalled(number, *arguments):
    on_step = Recorder.on_step

    def send(self, state, *args):
        on_step(self, state, *args)
        if (state["seed"], state["step"]) == (1, 8):
            os.kill(os.getpid(), number)

    Recorder.on_step = send
    sys.exit(run_line(TOY, arguments))


@pytest.mark.parametrize(("vmap", "number"), [("on", signal.SIGTERM), ("off", signal.SIGKILL)])
def test_an_interrupted_sweep_resumes_from_its_workdir_alone(cli, tmp_path, vmap, number):
    flags = (*TOY_SWEEP[:2], "--sweep=seed=0,1,2", f"--vmap={vmap}")
    cli(TOY, *flags, "--workdir=whole")
    with Ranks(1, signalled, number, *flags, f"--workdir={tmp_path / 'sweep'}") as ranks:
        assert ranks.codes()[0] in (143, -9), ranks.output()
    assert last_step(tmp_path / "sweep/seed=1") == 8
    cli(TOY, "--mode=sweep", "--workdir=sweep", f"--vmap={vmap}")
    for ours, theirs in zip(runs(tmp_path / "sweep"), runs(tmp_path / "whole"), strict=True):
        assert ours["status"] == "finished" and ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-5)
    if vmap == "off":
        assert_same_run(tmp_path / "sweep/seed=1", tmp_path / "whole/seed=1")
    before = snapshot(tmp_path / "sweep")
    assert "optim.lr" in cli(TOY, "--mode=sweep", "--workdir=sweep", "--config.optim.lr=1", code=2).err
    assert snapshot(tmp_path / "sweep") == before


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("", "needs a grid"),
        ("seed", "its values"),
        ("optim.lrr=1", "optim.lr?"),
        ("model.name=mlp,x", "one of"),
        ("optim.lr=uniform(0,1)", "--trials=16"),
        ("optim.lr=0.1,uniform(0,1)", "one range or a list"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_runs(cli, tmp_path, grid, message):
    assert message in cli(PROJECT, *SWEEP, f"--sweep={grid}", code=2).err
    assert not (tmp_path / "sweep").exists()


def test_an_optim_key_that_the_loss_reads_is_not_stacked(cli, tmp_path):
    def build(config, spec):
        task = TOY.build(config, spec)

        def loss(model, batch, context):
            term = task.loss(model, batch, context)["loss"]
            penalty = config.optim.l1 * sum(param.abs().sum() for param in model.parameters())
            return {"loss": Term(term.total + penalty * term.size, term.size)}

        return dataclasses.replace(task, loss=loss)

    def defaults():
        return extended(toy_project.defaults(), optim={"l1": Key(0.0, "A weight.")})

    project = dataclasses.replace(TOY, defaults=defaults, configs=None, build=build)
    gently = "--config.optim.lr=0.01"  # At the toy's own rate, a difference in rounding grows with each step.
    result = cli(project, *TOY_SWEEP, gently, "--sweep=optim.l1=0,0.1;seed=0,1", "--vmap=on")
    assert "4 runs were vmapped" in result.out and result.err.count("Training 2 of the 4 runs") == 2
    cli(project, TOY_SWEEP[0], gently, "--config.optim.l1=0.1", "--workdir=alone")
    weights = [load_file(tmp_path / x / "last.safetensors") for x in ("sweep/optim.l1=0.1,seed=0", "alone")]
    assert relative_error(*map(vector, weights)) < 1e-4


def test_draws_follow_their_distributions_and_their_seed():
    text = "a=loguniform(1e-4,1e-1);b=uniform(0.999,0.9999);c=randint(1,3);d=choice(x,(1,2))"
    drawn = points(text, 600)
    column = {key: [point[key] for point in drawn] for key in "abcd"}
    logs = [math.log10(float(x)) for x in column["a"]]
    assert stats.kstest(logs, stats.uniform(-4, 3).cdf).pvalue > 0.01
    assert stats.kstest([*map(float, column["b"])], stats.uniform(0.999, 0.0009).cdf).pvalue > 0.01
    assert stats.chisquare([column["c"].count(x) for x in "123"]).pvalue > 0.01
    assert set(column["c"]) == set("123") and set(column["d"]) == {"x", "(1,2)"}
    assert abs(stats.pearsonr(logs, [*map(float, column["b"])]).statistic) < 0.12
    assert points(text, 5) == drawn[:5] != points(text, 5, seed=1)


@pytest.mark.parametrize(
    "grid", ["loguniform(0,1)", "uniform(2,1)", "uniform(1)", "randint(0.5,2)", "uniform(0,inf)"]
)
def test_a_bad_range_is_refused(cli, grid):
    assert "takes two rising" in cli(PROJECT, *SWEEP, f"--sweep=optim.lr={grid}", "--trials=2", code=2).err


def test_a_random_search_is_vmapped_resumes_and_takes_more_trials(cli, tmp_path):
    search = ("--sweep=optim.lr=loguniform(1e-3,1e-1);seed=0,1", "--trials=2", "--sweep_seed=5", "--vmap=on")
    assert "4 runs were vmapped" in cli(TOY, *TOY_SWEEP, *search, "--config.train.stop_at_step=3").out
    first = [run["overrides"] for run in runs(tmp_path / "sweep")]
    assert [x["seed"] for x in first] == [0, 1, 0, 1] and len({x["optim.lr"] for x in first}) == 2
    cli(TOY, "--mode=sweep", "--workdir=sweep", "--config.train.stop_at_step=4")
    cli(TOY, "--mode=sweep", "--workdir=sweep", "--trials=3")
    found = runs(tmp_path / "sweep")
    assert len(found) == 6 and [run["overrides"] for run in found[:4]] == first
    assert "at step 3." in (tmp_path / "sweep" / found[0]["workdir"] / "log.txt").read_text()
