"""The manual's code runs as it is printed, and its commands and keys exist."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from core import rng
from core.config import apply_override, base_config, flatten
from core.inference import Runner
from core.launch.flags import parse
from core.launch.job import load_config
from core.model import initialize
from tests.helpers import read_json, write_image_folder
from tests.projects.registry import PROJECTS

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("projects/*/README.md")]
WORKSPACE = (ROOT / "WORKSPACE.md").read_text()


def test_the_step_example():
    names = {}
    exec(re.search(r"```python\n(.*?)```", WORKSPACE, re.DOTALL)[1], names)
    assert names["new_state"]["step"] == 1


def test_the_worked_project_outside_the_repository(tmp_path):
    for name, code in re.findall(
        r"^`(spiral/\S+\.py)`.*?```python\n(.*?)```", WORKSPACE, re.DOTALL | re.MULTILINE
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    for command in (["spiral.main", "--workdir=run"], ["pytest", "--quiet", "spiral/test_task.py"]):
        subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, check=True)
    assert read_json(tmp_path / "run/summary.json")["metrics"]["test/top1"] > 95


def documented_commands():
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        for name, arguments in re.findall(r"-m projects\.(\w+)\.main([^`\n]*)", text):
            yield name, shlex.split(arguments, comments=True)
        if page.parent.name in PROJECTS:
            yield from ((page.parent.name, shlex.split(x)) for x in re.findall(r"`(--config=[^`]*)`", text))


def test_every_documented_command_names_real_flags_configs_and_keys():
    commands = list(documented_commands())
    assert len(commands) > 30
    for name, arguments in commands:
        options = parse(PROJECTS[name], arguments)
        config = load_config(PROJECTS[name], options.config or "demo")
        for key, text in options.overrides.items():
            apply_override(config, key, "1" if text in ("S", "W") else text)
        PROJECTS[name].build(config, None)


def test_every_documented_key_exists():
    for page in PAGES:
        owners = [PROJECTS[page.parent.name]] if page.parent.name in PROJECTS else PROJECTS.values()
        keys = {key for project in owners for key in flatten(project.defaults())}
        sections = "|".join({key.partition(".")[0] for key in keys} - {"seed"})
        mentioned = set(re.findall(rf"`((?:{sections})\.(?!json|onnx|rec|idx|py)\w+)[`=]", page.read_text()))
        assert mentioned <= keys, page


def test_the_example_of_data_on_disk(tmp_path):
    exec(re.findall(r"```python\n(.*?)```", WORKSPACE, re.DOTALL)[-1], names := {"torch": torch})
    write_image_folder(tmp_path, ["photos"], count=4)
    (tmp_path / "cut.png").touch()
    config = base_config(data={"root": str(tmp_path), "skip_corrupt": True})
    data = names["load_data"](config)
    assert (data.spec, len(data.splits["val"]), len(data.skipped)) == ({"examples": 11}, 1, 1)

    def model():
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 2))

    found = names["predict"](config, Runner(model, initialize(model, rng.key(0))), tmp_path, {})
    assert [len(row["output"]) for row in found] == [2] * 12
