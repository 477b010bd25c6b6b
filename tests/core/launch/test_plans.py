"""The combinations around resuming: each goes on to the right result, or is refused and changes nothing."""

import dataclasses
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from core import report, runs
from core.config import extended
from core.launch import run, training
from core.launch.holdings import Holdings
from core.launch.plan import Action, Lookups, decide
from core.launch.recorder import Recorder
from core.launch.request import Request
from core.metrics import Term
from core.storage import read_checkpoint, tensor_files
from projects.classification.configs import smoke
from projects.classification.main import PROJECT
from tests import toy_project
from tests.helpers import read_json, snapshot, write_image_folder
from tests.processes import Ranks, command, run_command, wait_for
from tests.runs import assert_same_run, final_state, last_step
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


@pytest.fixture
def refused(cli, tmp_path):
    def attempt(project, *flags):
        before = snapshot(tmp_path)
        message = cli(project, *flags, code=2).err
        assert snapshot(tmp_path) == before
        return message

    return attempt


def edit(path, change):
    values = read_json(path)
    change(values)
    path.write_text(json.dumps(values))


def test_the_decision_needs_no_disk():
    lookups = Lookups(lambda name: toy_project.defaults(), pytest.fail, pytest.fail)
    plan = decide(TOY, Request(overrides={"optim.lr": "0.5"}), Holdings(), lookups)
    assert (plan.action, plan.description["changes"]) == (Action.START, {"optim.lr": (0.3, 0.5)})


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
    for mode in ("audit", "export"):
        assert "tensors from tuned/" in cli(PROJECT, *tuning, f"--mode={mode}").err
    other = "--config.init.weights=first/last.safetensors"
    assert cli(PROJECT, "--workdir=tuned", other, *asked).lines == first


def test_resume_from_is_never_ignored(cli, refused):
    for name in ("run", "other"):
        cli(TOY, f"--workdir={name}", STOP)
    assert "neither a checkpoint nor a run" in refused(TOY, "--workdir=run", "--resume_from=NOWHERE")
    assert "did not branch from other" in refused(TOY, "--workdir=run", "--resume_from=other")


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
        edit(tmp_path / "sweep/sweep.json", lambda saved: saved.pop("recipe"))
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


def slow_to_load(*arguments):
    def load_data(config, spec):
        time.sleep(5 * (os.environ["RANK"] == "0"))
        return toy_project.load_data(config)

    sys.exit(run(dataclasses.replace(TOY, load_data=load_data), arguments))


def test_the_others_wait_for_as_long_as_rank_0_builds_its_cache(tmp_path):
    flags = (f"--workdir={tmp_path}", "--config.train.timeout_minutes=0.05", "--config.train.stop_at_step=1")
    with Ranks(2, slow_to_load, *flags) as ranks:
        ranks.succeed()


def signalled(number, owner, name, call, *arguments):
    """Sends itself a signal at that call of a function."""
    owner = {"Recorder": Recorder, "training": training}[owner]
    original, calls = getattr(owner, name), []

    def send(*args, **kwargs):
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), number)
        return original(*args, **kwargs)

    setattr(owner, name, send)
    sys.exit(run(TOY, arguments))


@pytest.mark.parametrize(
    ("number", "place", "step"),
    [
        (signal.SIGHUP, ("Recorder", "on_step", 5), 5),
        (signal.SIGUSR1, ("Recorder", "on_step", 5), 5),
        (signal.SIGTERM, ("training", "evaluate", 1), 18),
        (signal.SIGTERM, ("training", "write_report", 1), 18),
    ],
)
def test_a_signal_saves_and_says_how_to_go_on(cli, tmp_path, number, place, step):
    workdir = f"--workdir={tmp_path / 'run'}"
    with Ranks(1, signalled, number, *place, workdir) as ranks:
        assert ranks.codes() == [128 + number]
        assert f"Stopped by {number.name}. Go on with {workdir}" in ranks.output()
    assert final_state(tmp_path / "run")["step"] == read_json(tmp_path / "run/summary.json")["step"] == step
    cli(TOY, workdir)
    cli(TOY, "--workdir=whole")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("vmap", ["off", "on"])
@pytest.mark.parametrize(
    "place", [("Recorder", "save", 1), ("training", "write_report", 1), ("training", "load_data", 2)]
)
def test_a_signal_ends_a_whole_sweep(cli, tmp_path, place, vmap):
    flags = ("--mode=sweep", f"--workdir={tmp_path / 'sweep'}")
    with Ranks(1, signalled, signal.SIGTERM, *place, *flags, "--sweep=seed=0,1", f"--vmap={vmap}") as ranks:
        assert ranks.codes() == [143], ranks.output()
        assert ranks.output().endswith(f"Go on with {' '.join(flags)}\n")
    assert read_json(tmp_path / "sweep/sweep.json")["runs"][1]["status"] == "unfinished"
    assert "2/2" in cli(TOY, *flags).out


def test_a_closed_terminal_saves_the_run(tmp_path):
    reader, terminal = os.openpty()
    line = [sys.executable, "-m", "projects.classification.main", "--config=smoke", f"--workdir={tmp_path}"]
    # The program takes the terminal as its own, and so gets the system's SIGHUP when that closes.
    adopt = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    adopt += "os.execv(sys.argv[1], sys.argv[1:])"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    arguments = [sys.executable, "-c", adopt, *line, "--config.train.epochs=9999"]
    with subprocess.Popen(arguments, start_new_session=True, **streams) as process:
        os.close(terminal)
        wait_for(lambda: os.read(reader, 2**16) and last_step(tmp_path))
        os.close(reader)
    assert process.returncode == 128 + signal.SIGHUP
    assert (
        read_json(tmp_path / "summary.json")["step"] == final_state(tmp_path)["step"] == last_step(tmp_path)
    )


def test_a_missing_report_is_written_again(cli, tmp_path):
    cli(PROJECT, "--config=smoke", "--workdir=run")
    page = (tmp_path / "run/report.html").read_bytes()
    (tmp_path / "run/report.html").unlink()
    cli(PROJECT, "--workdir=run")
    assert (tmp_path / "run/report.html").read_bytes() == page


@pytest.mark.parametrize("path", ["~nouser/x", "x" * 300], ids=["no such user", "too long"])
@pytest.mark.parametrize(
    "flags",
    [
        "--workdir={}",
        "--config={}",
        "--resume_from={}",
        "--config.data.root={}",
        "--config.data.cache_dir={}",
        "--config.init.weights={}",
        "--config.init.weights=run --mode=predict --input={}",
        "--workdir=run --mode=predict --input=x.png --output={}.npy",
    ],
)
def test_a_path_that_cannot_be(cli, refused, flags, path):
    if "=run" in flags:
        cli(PROJECT, "--config=smoke", "--workdir=run", "--config.train.stop_at_step=1")
    assert f"Cannot use {path}" in refused(PROJECT, *flags.format(path).split())


@pytest.mark.parametrize(
    "flag", ["--output=.", "--output=~nouser/x", "~nouser/x", "x" * 300], ids=lambda x: x[:18]
)
def test_the_report_tool_refuses_such_paths_too(cli, capsys, flag):
    cli(TOY, "--workdir=run", STOP)
    assert report.main(["run", flag]) == 2
    assert flag.removeprefix("--output=") in capsys.readouterr().err


def without_root(function, *args):
    """Permissions do not bind root, so this gives that up once everything is imported."""
    function(*args, warming_up=True)
    if os.geteuid() == 0:
        os.setuid(65534)
    return function(*args, warming_up=False)


def use_read_only(folder, warming_up):
    os.chdir(folder)
    if warming_up:
        shutil.copytree("run", "copy")
        (folder / "copy/report.html").unlink(missing_ok=True)
    workdir = "--workdir=copy" if warming_up else "--workdir=run"
    codes = [run(PROJECT, [workdir]), run(PROJECT, [workdir, "--mode=predict", "--input=data"])]
    assert codes == [0, 0] and runs.load("run").predict("data")
    if not warming_up:
        assert run(PROJECT, ["--workdir=unreadable"]) == 2
        assert run(PROJECT, [workdir, "--extend", "--config.train.epochs=9"]) == 2


def test_a_read_only_run_is_used_and_an_unreadable_one_is_refused(open_folder):
    write_image_folder(open_folder / "data", ["test"], count=1)
    run_command(1, "classification", "--config=smoke", f"--workdir={open_folder / 'run'}")
    (open_folder / "run/report.html").unlink()
    (open_folder / "unreadable").mkdir(0)
    for path in (open_folder / "run", *(open_folder / "run").rglob("*")):
        path.chmod(0o555)
    with Ranks(1, without_root, use_read_only, open_folder) as ranks:
        ranks.codes()
        assert f"Cannot use unreadable: {os.strerror(errno.EACCES)}" in ranks.output().replace(
            "read ", "use "
        )
        assert "Cannot write run/.lock" in ranks.output() and "AssertionError" not in ranks.output()


@pytest.fixture
def open_folder():
    """Unlike pytest's own temporary folders, any user may enter it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", "[]"),
        ("config.json", "{}"),
        ("config.json", '{"seed": 0, "train": {}, "optim": 3}'),
        ("config.json", '{"seed": 0, "train": {"epochs": {"a": 1}}}'),
        ("config.json", '{"seed": 0, "train": {"epochs": null}}'),
        ("config.json", '{"seed": 0, "train": {"epochs": "three"}}'),
        ("run.json", '{"format_version": "1"}'),
        ("run.json", '{"project": "toy", "recipe": "demo", "changes": {"seed": 1}}'),
        ("summary.json", '{"finished": true}'),
        ("summary.json", '{"step": "8", "finished": false, "metrics": {}}'),
        ("summary.json", '{"step": 8, "finished": true, "metrics": {"test/loss": []}}'),
        ("summary.json", '{"step": 8, "finished": true, "metrics": {}, "goal": {}}'),
        ("metrics.jsonl", "[1]\n"),
        ("metrics.jsonl", '{"time": 1}\n'),
        ("metrics.jsonl", '{"step": 1, "train/loss": "high"}\n'),
    ],
)
def test_json_of_the_wrong_shape(cli, refused, tmp_path, name, content):
    cli(TOY, "--workdir=run", "--config.train.stop_at_step=1")
    (tmp_path / "run" / name).write_text(content)
    assert name in refused(TOY, "--workdir=run")
    assert report.main(["run"]) == 2 or name == "config.json"


@pytest.mark.parametrize("content", ["{}", '{"command": 1, "runs": []}', '{"command": {}, "runs": [1]}'])
def test_a_sweep_file_of_the_wrong_shape(refused, tmp_path, content):
    (tmp_path / "sweep.json").write_text(content)
    assert "sweep.json" in refused(TOY, "--workdir=.", "--mode=sweep")


def test_a_misspelt_key_of_the_model_in_a_config_file(refused, tmp_path):
    lines = [
        f"from {smoke.__package__} import defaults",
        "def get_config():",
        "    return defaults(data={'dataset': 'digits'}, model={'dropuot': 0.1})",
    ]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    assert "Did you mean model.dropout?" in refused(PROJECT, "--config=mine.py")


@pytest.mark.parametrize("size", [10**13, 10**18, 10**30])
def test_a_size_that_cannot_be_allocated(refused, size):
    assert "not enough memory" in refused(
        PROJECT, "--config=digits_mlp", f"--config.model.hidden_channels={size}"
    )
