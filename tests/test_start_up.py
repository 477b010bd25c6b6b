"""Heavy libraries are imported when they are needed, so that every command starts quickly."""

import subprocess
import sys

from tests.conftest import ROOT
from tests.projects.registry import PROJECTS

LATE = {
    "torch._dynamo",
    "jinja2",
    "tensorboard",
    "sklearn",
    "scipy",
    "h5py",
    "trimesh",
    "pooch",
}


def test_no_binary_imports_them_before_it_runs():
    imports = "".join(f"import projects.{name}.main\n" for name in PROJECTS)
    program = f"import sys\n{imports}print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert LATE.intersection(imported) == set()
