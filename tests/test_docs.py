"""The code in WORKSPACE.md runs as it is printed."""

import re
import subprocess
import sys
from pathlib import Path

from tests.helpers import read_json

WORKSPACE = (Path(__file__).parents[1] / "WORKSPACE.md").read_text()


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
