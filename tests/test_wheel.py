"""What `pip install` delivers."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("core", "projects", "third_party")
PROGRAM = """
import sys
from third_party import ntu
from projects.parallelformer.main import PROJECT
from core.launch import run
assert ntu.__file__.startswith(sys.argv[1]) and len(ntu.missing_recordings()) == 535
sys.exit(run(PROJECT, ["--config=smoke"]))
"""


def test_the_wheel_has_every_file_and_trains_away_from_the_checkout(tmp_path):
    source = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        site = tmp_path / "site"
        wheel.extractall(site)
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", PROGRAM, site], cwd=tmp_path, env=environment, check=True)
