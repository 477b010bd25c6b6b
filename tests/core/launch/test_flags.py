"""What users of absl and ml_collections type, for a packaged project and one outside the repository."""

import dataclasses
import functools
import os
import subprocess
import sys

import pytest
from ml_collections import ConfigDict

from core import runs
from core.config import Key, extended
from core.errors import UserError
from core.launch import flags
from core.launch.job import resolve
from tests import toy_project
from tests.conftest import ROOT
from tests.helpers import read_json
from tests.processes import run_script
from tests.projects.registry import PROJECTS
from tests.runs import rows

TOY = toy_project.PROJECT
BOTH = {"classification": PROJECTS["classification"], "toy": TOY}
LINK = 'c.optim.lr = c.train.get_ref("epochs").to_float() * 0.01'


@pytest.fixture(params=BOTH)
def project(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return BOTH[request.param]


def job_of(project, *arguments):
    with flags.restored():
        return resolve(project, flags.parse(project, arguments))


def write_config(folder, project, *lines, argument=""):
    base = "demo" if project.name == "toy" else "smoke"
    head = [f"from {project.configs.__name__} import {base}", f"def get_config({argument}):"]
    body = [f"c = {base}.get_config()", *lines, "return c"]
    (folder / "my.py").write_text("\n".join([*head, *(f"    {line}" for line in body)]))


def test_a_link_follows_an_override(project, tmp_path):
    write_config(tmp_path, project, LINK)
    assert job_of(project, "--config.train.epochs=10", "--config=my.py").config.optim.lr == 0.1
    config = job_of(project, "--config=my.py", "--config.optim.lr=0.5", "--config.train.epochs=10").config
    assert (config.optim.lr, config.train.epochs) == (0.5, 10)


def test_an_alias_follows_its_source_and_never_changes_it(project, tmp_path):
    lines = (
        'c.eval.batch_size = c.train.get_ref("batch_size")',
        'c.data.limit = c.eval.get_ref("batch_size") * 2',
    )
    write_config(tmp_path, project, "c.train.batch_size = 6", *lines)
    for key, expected in (("train", (5, 5, 10)), ("eval", (6, 5, 10))):
        config = job_of(project, "--config=my.py", f"--config.{key}.batch_size=5").config
        assert (config.train.batch_size, config.eval.batch_size, config.data.limit) == expected


def test_a_linked_rate_is_trained_with_swept_and_saved(cli, tmp_path):
    write_config(tmp_path, PROJECTS["classification"], LINK, "c.optim.warmup_steps = 0")
    sweep = ("--mode=sweep", "--sweep=train.epochs=2,10", "--config.train.stop_at_step=1", "--workdir=sweep")
    cli(PROJECTS["classification"], "--config=my.py", *sweep)
    for epochs, rate in ((2, 0.02), (10, 0.1)):
        workdir = tmp_path / f"sweep/train.epochs={epochs}"
        assert read_json(workdir / "config.json")["optim"]["lr"] == rate
        assert rows(workdir)[0]["train/lr"] == pytest.approx(rate, rel=0.02)


def test_links_from_python_leave_the_callers_config_alone(tmp_path):
    config = ConfigDict({"train": {"epochs": 3}, "optim": {}})
    config.optim.lr = config.train.get_ref("epochs").to_float() * 0.25
    run = runs.train(TOY, config, tmp_path, overrides={"train.epochs": 1})
    assert (run.config.optim.lr, config.optim.lr) == (0.25, 0.75)


def test_a_link_that_divides_by_zero(cli, tmp_path):
    write_config(tmp_path, TOY, 'c.optim.lr = 1.0 / c.train.get_ref("epochs").to_float()')
    assert "linked" in cli(TOY, "--config=my.py", "--config.train.epochs=0", code=2).err


@pytest.mark.parametrize(
    ("stray", "meant"),
    [("optim.learning_rate", "optim.lr"), ("train.lr", "optim.lr"), ("train.epoch", "train.epochs")],
)
def test_an_unknown_key_is_refused(project, tmp_path, stray, meant):
    write_config(tmp_path, project, "c.unlock()", f"c.{stray} = 0.3")
    with pytest.raises(UserError, match=rf"no key {stray}. Did you mean {meant}"):
        job_of(project, "--config=my.py")


def test_keys_that_are_declared_or_followed_are_known(tmp_path):
    declared = ["from core.config import Key, extended", "extended(c, optim={'l1': Key(1, 'A weight.')})"]
    followed = ["c.unlock()", "c.base_lr = 0.2", "c.optim.lr = c.get_ref('base_lr') / 2"]
    write_config(tmp_path, TOY, *declared, *followed, "c.train.drop_last = True")
    config = job_of(TOY, f"--config={tmp_path / 'my.py'}", "--config.base_lr=0.5").config
    assert (config.optim.lr, config.optim.l1) == (0.25, 1)


@pytest.mark.parametrize("name", PROJECTS)
def test_a_misspelt_key_of_a_packaged_model_is_refused(cli, tmp_path, name):
    write_config(tmp_path, PROJECTS[name], "c.unlock()", "c.model.widht = 8")
    assert "no key model.widht" in cli(PROJECTS[name], "--config=my.py", code=2).err
    assert not (tmp_path / "runs").exists()


def test_a_config_takes_an_argument(project, cli, tmp_path):
    write_config(tmp_path, project, "c.data.root = arg", argument="arg")
    assert job_of(project, "--config=my.py:/a:b,c=1").config.data.root == "/a:b,c=1"
    assert "--config=my.py:ARGUMENT" in cli(project, "--config=my.py", code=2).err
    assert "takes 0 positional" in cli(project, "--config=demo:x", code=2).err


def test_absls_spellings(project, tmp_path):
    (tmp_path / "flags.txt").write_text("--config.seed=4\n--config.train.compile\n")
    line = "--config demo --config.optim.lr 0.3 --noconfig.init.strict --flagfile=flags.txt"
    line += " --config.train.sync_bn"
    more = "--noconfig.train.sync_bn --config.train.freeze=a --config.train.freeze b,c --verbosity 1"
    config = job_of(project, *line.split(), *more.split(), "--config.data.skip_corrupt=yes").config
    assert (config.optim.lr, config.seed, config.train.freeze) == (0.3, 4, ("b", "c"))
    assert (
        config.train.compile and config.data.skip_corrupt and not (config.init.strict or config.train.sync_bn)
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--config.train.sync_bn False", "--config.train.sync_bn=False"),
        ("--noconfig.optim.lr", "not a switch"),
        ("--config.optim.lr", "needs a value"),
        ("--config.data.root --config.seed=1", "needs a value"),
        ("--config.init.weights --workdir=x", "needs a value"),
        ("--config.optim.lr -0.1", "at least 0"),
        ("--config.optim.lr 0.1 0.2", "Unexpected argument '0.2'"),
        ("--verbosity=loud", "verbosity"),
    ],
)
def test_what_stays_refused(project, cli, line, message):
    assert message in cli(project, *line.split(), code=2).err


def test_yaml_gives_what_json_gives(project, tmp_path):
    base = project.config_names()[-1]
    (tmp_path / "my.json").write_text(
        f'{{"base": "{base}", "optim": {{"lr": 0.001}}, "train": {{"epochs": 10, "compile": true, '
        '"freeze": ["no"]}, "data": {"root": "/off"}}'
    )
    (tmp_path / "my.yaml").write_text(
        f"base: {base}\noptim: {{lr: 1e-3}}\n"
        "train:\n  epochs: 010\n  compile: yes\n  freeze: [no]\ndata.root: /off\n",
        encoding="utf-16",
    )
    flagged = ("optim.lr=0.001", "train.epochs=10", "train.compile", "train.freeze=no", "data.root=/off")
    expected = job_of(project, f"--config={base}", *(f"--config.{x}" for x in flagged)).config
    assert (
        job_of(project, "--config=my.yaml").config == job_of(project, "--config=my.json").config == expected
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim: {learning_rate: 1}", "Did you mean optim.lr?"),
        ("optim: {lr: fast}", "not a finite number"),
        ("optim: {lr: [1]}", "should be like"),
        ("optim:", "is a section"),
        ("seed:", "is empty"),
        ("- 1", "should hold sections"),
        ("a: [", "as YAML"),
        ("a: &a {b: *a}", "as YAML"),
        ("base: dmeo", "Did you mean demo?"),
        ("seed: !!python/object/apply:os.getpid []", "as YAML"),
    ],
)
def test_bad_yaml(cli, tmp_path, text, message):
    (tmp_path / "my.yml").write_text(text)
    assert message in cli(TOY, "--config=my.yml", code=2).err


def test_a_new_key_keeps_its_meaning_in_help(cli):
    def defaults():
        return extended(toy_project.defaults(), loss={"l1": Key(0.5, "The penalty's weight.")})

    lines = cli(
        dataclasses.replace(TOY, defaults=defaults), "--help", "--config.loss.l1", "2"
    ).out.splitlines()
    assert ["loss.l1=2.0", "The", "penalty's", "weight."] in [line.split() for line in lines]


PROGRAM = """
import dataclasses, logging
from absl import flags, logging as absl_logging
from core.launch import launch
from tests import toy_project

WORD = flags.DEFINE_string("word", "none", "A word of my own.")

def build(config, spec=None):
    absl_logging.info("The word is %s, in %s.", WORD.value, flags.FLAGS.workdir)
    logging.getLogger(__name__).debug("A detail.")
    logging.getLogger("library").info("Chatter.")
    if WORD.value == "fail":
        raise KeyError("on purpose")
    return toy_project.build(config, spec)

launch(dataclasses.replace(toy_project.PROJECT, build=build))
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PROGRAM)
    return functools.partial(run_script, "mine.py")


def test_a_users_flag_and_absls_logging(program, tmp_path):
    first = program("--word=hunter2", "--workdir=run", "--alsologtostderr", "--config.train.stop_at_step=1")
    assert "mine.py:10] The word is hunter2, in run." in first
    assert "A detail" not in first and "Chatter" not in first
    assert "The word is" in (tmp_path / "run/log.txt").read_text()
    assert "hunter2" not in (tmp_path / "run/run.json").read_text()
    second = program("--workdir=run", "--verbosity=1")
    assert "A detail" in second and "Chatter" in second and "began with another --word" in second


def test_helpfull_lists_everyones_flags(program):
    text = program("--helpfull", code=1)
    assert all(f"--{name}" in text for name in ("word", "resume_from", "[no]pdb_post_mortem", "verbosity"))


@pytest.mark.thorough
def test_the_debugger_opens_where_the_error_was(program):
    reader, terminal = os.openpty()
    line = [sys.executable, "mine.py", "--word=fail", "--pdb_post_mortem"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(line, env=environment, input=b"p config.seed + 41\nq\n", stdout=terminal)
    shown = os.read(reader, 2**16).decode()
    os.close(reader)
    os.close(terminal)
    assert "build()" in shown and "41" in shown


@pytest.mark.thorough
@pytest.mark.parametrize("name", PROJECTS)
def test_each_binary_is_an_absl_program(name):
    line = [
        sys.executable,
        "-m",
        f"projects.{name}.main",
        "--only_check_args",
        "-v",
        "1",
        "--pdb_post_mortem",
    ]
    assert subprocess.run([*line, "--config.optim.lr", "0.3"], cwd=ROOT).returncode == 0
