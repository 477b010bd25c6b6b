"""Paths that cannot be used, workdirs whose files are not as we write them, and impossible sizes."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from core import report, runs
from core.launch import run
from projects.classification.configs import smoke
from projects.classification.main import PROJECT
from tests import toy_project
from tests.helpers import write_image_folder
from tests.processes import Ranks, run_command

TOY = toy_project.PROJECT
STOP = "--config.train.stop_at_step=8"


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
@pytest.mark.curves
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
