"""The manual's code runs as it is printed, and its commands and keys exist."""

import importlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from core import optim, rng, runs, testing
from core.config import apply_override, base_config, flatten
from core.inference import Runner
from core.launch import flags as command_line
from core.launch.config_files import load_config
from core.model import initialize
from tests import key_tables, tiny_models
from tests.helpers import read_json, write_image_folder
from tests.processes import run_script, wait_for
from tests.projects.registry import PROJECTS
from tests.runs import rows

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("projects/*/README.md")]


def test_the_readmes_unit_test_of_a_step():
    names = {}
    exec(blocks("../README.md")[0], names)
    names["test_step"]()


def test_every_link_within_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in [*PAGES, *ROOT.glob("third_party/*/README.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_the_worked_project_outside_the_repository(tmp_path, monkeypatch):
    page = (ROOT / "WORKSPACE.md").read_text()
    for name, code in re.findall(
        r"^`(spiral/\S+\.py)`.*?```python\n(.*?)```", page, re.DOTALL | re.MULTILINE
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    subprocess.run([sys.executable, "-m", "spiral.main", "--workdir=run"], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("spiral.test_task").test_task()
    assert read_json(tmp_path / "run/summary.json")["metrics"]["test/top1"] > 95


def test_the_tutorial(cli, tmp_path, monkeypatch):
    *steps, project = blocks("tutorial.md")
    names = {}
    exec("".join(steps), names)
    assert names["scores"]["top1"] > 90
    (tmp_path / "circle.py").write_text(project)
    run_script("circle.py", "--workdir=run", "--config.train.stop_at_step=9")
    monkeypatch.syspath_prepend(tmp_path)
    circle = importlib.import_module("circle").PROJECT
    assert runs.train(circle, None, "run").metrics["test/top1"] > 90
    for line in blocks("tutorial.md", "sh")[0].splitlines()[1:]:
        cli(circle, *shlex.split(line, comments=True)[2:], "--config.train.epochs=1")


def documented_commands():
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        for name, arguments in re.findall(r"-m projects\.(\w+)\.main([^`\n]*)", text):
            yield name, shlex.split(re.split(" [>&]", arguments)[0], comments=True)
        if page.parent.name in PROJECTS:
            yield from ((page.parent.name, shlex.split(x)) for x in re.findall(r"`(--config=[^`]*)`", text))


def test_every_documented_command_names_real_flags_configs_and_keys(tmp_path):
    commands = list(documented_commands())
    assert len(commands) > 30
    for name, arguments in commands:
        with command_line.restored():
            request = command_line.parse(PROJECTS[name], arguments)
        config = load_config(PROJECTS[name], request.config or "demo")
        for key, text in request.overrides.items():
            apply_override(config, key, "1" if text in ("S", "W") else text)
        PROJECTS[name].build(tiny_models.replace_hub_models(config, tmp_path), None)


def test_every_documented_key_exists():
    for page in set(PAGES) - {ROOT / "docs/api.md", ROOT / "CHANGELOG.md"}:
        text = page.read_text()
        if page.parent.name == "originals":
            # A table's first column has the original's keys.
            text = re.sub(r"^\|[^|]*", "", text, flags=re.MULTILINE)
            owners = [PROJECTS[page.stem]]
        elif page.parent.name in PROJECTS:
            owners = [PROJECTS[page.parent.name]]
        else:
            owners = PROJECTS.values()
        keys = {key for project in owners for key in flatten(project.defaults())}
        sections = "|".join({key.partition(".")[0] for key in keys} - {"seed"})
        mentioned = set(re.findall(rf"`((?:{sections})\.(?!csv|json|onnx|rec|idx|py|txt)\w+)[`=]", text))
        assert mentioned <= keys | {f"optim.{name}" for name in optim.__all__}, page


def test_the_key_tables_are_those_of_the_code():
    assert (ROOT / "docs/keys.md").read_text() == key_tables.page(), "Run `make pages`."


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_page_on_configs(cli, tmp_path):
    (tmp_path / "my.py").write_text(blocks("configs.md")[0])
    (tmp_path / "my.yaml").write_text(blocks("configs.md", "yaml")[0])
    project = PROJECTS["classification"]
    shown = cli(project, "--config=my.py:resnet20", "--config.train.batch_size", "256", "--help").out
    assert "model.name='resnet20'" in shown and "optim.lr=0.2 " in shown
    shown = cli(project, "--config=my.yaml", "--help").out
    assert "model.name='resnet20'" in shown and "optim.lr=0.03 " in shown and "milestones=(60,90)" in shown


def test_the_writer_of_the_page_on_trackers(cli, tmp_path):
    names = {"__name__": "mine"}
    exec(blocks("trackers.md")[0], names)
    cli(names["PROJECT"], "--config=smoke", "--config.log.writers=tensorboard,results", "--workdir=run")
    assert read_json(tmp_path / "run/results.json")["test/top1"] == runs.load("run").metrics["test/top1"]


def test_the_pages_on_replay_and_robustness(cli):
    cli(PROJECTS["classification"], "--config=smoke", "--workdir=runs/mine", "--config.train.stop_at_step=3")
    names = {}
    exec(blocks("replay.md")[0], names)
    logged = [row["train/loss"] for row in rows(Path("runs/mine")) if "train/loss" in row]
    assert float(names["metrics"]["loss"]) == logged[-1]
    exec(blocks("robustness.md")[0], names)
    testing.check_purity(names["task"])
    testing.check_gradients(names["task"])


def test_the_example_of_data_on_disk(tmp_path):
    names = {"torch": torch}
    exec(blocks("../WORKSPACE.md")[-1], names)
    write_image_folder(tmp_path, ["photos"], count=4)
    (tmp_path / "cut.png").touch()
    config = base_config(data={"root": str(tmp_path), "skip_corrupt": True})
    data = names["load_data"](config)
    assert data.spec == {"examples": 12 - len(data.splits["val"])} and len(data.skipped) == 1

    def model():
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 2))

    found = names["predict"](config, Runner(model, initialize(model, rng.key(0))), tmp_path, {})
    assert [len(row["output"]) for row in found] == [2] * 12


def test_the_page_on_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    training, using, extension = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL
    )
    names = {}
    exec(training + using, names)
    assert names["run"].metrics["test/top1"] > 50 and len(names["features"]) == 2

    (tmp_path / "mine.py").write_text(extension)
    flags = ["--config=smoke", "--config.loss.l1=0.001", "--workdir=tiny", "--config.train.stop_at_step=3"]
    run_script("mine.py", *flags)
    run = runs.train(importlib.import_module("mine").PROJECT, None, "tiny")
    assert type(run.module).__name__ == "Tiny" and run.embed(names["image"]).shape == (1, 256)
    assert all(row["train/loss"] > 0.001 * row["train/l1"] > 0 for row in rows(run.path))


STAND_INS = {
    "srun": 'trap "sleep 0.2; echo saved >> calls; exit 1" TERM; echo $$ > step; '
    "while [ ! -e done ]; do sleep 0.02; done",
    "scancel": "kill -TERM $(cat step)",
    "scontrol": 'echo "$1" >> calls',
}


@pytest.mark.parametrize("out_of_time", [False, True])
def test_the_slurm_script_requeues_after_the_save_and_only_when_out_of_time(tmp_path, out_of_time):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script = re.search(r"```bash\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[1]
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(["bash", "-c", script], cwd=tmp_path, env=environment) as shell:
        wait_for(lambda: (tmp_path / "step").exists() and (tmp_path / "step").read_text())
        if out_of_time:
            shell.send_signal(signal.SIGUSR1)
        else:
            (tmp_path / "done").touch()
    assert shell.returncode == 0
    expected = ["show", "saved", "requeue"] if out_of_time else ["show"]
    assert (tmp_path / "calls").read_text().split() == expected
