"""The quicker of the GPU's tests on a stand-in, where there is one."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.helpers import quick_first
from tests.stand_in import TOOLS


@pytest.mark.skipif(not (TOOLS / "fake_cuda.py").exists(), reason="there is no stand-in GPU in $STAND_IN_DIR")
@pytest.mark.parametrize(
    "chosen",
    quick_first(
        "evaluation_waits or (a_smoke_run and classification)",
        "a_smoke_run and not classification",
        "donating or never_waits or agree_with",
        "is_vmapped and (simrec or classification)",
    ),
)
def test_on_the_stand_in(chosen, tmp_path):
    line = [sys.executable, "-m", "tests.stand_in", "tests/gpu", "-q", "-k", chosen, f"--basetemp={tmp_path}"]
    environment = os.environ | {"FAKE_CUDNN": "1"}  # Batch norm then takes the branch that a real card does.
    result = subprocess.run(
        [*line, "-p", "no:cacheprovider"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0 and "skipped" not in result.stdout, (
        result.stdout[-4000:] + result.stderr[-2000:]
    )
