"""The quicker of the GPU's tests on a stand-in, where there is one."""

import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.stand_in import TOOLS


@pytest.mark.skipif(not (TOOLS / "fake_cuda.py").exists(), reason="there is no stand-in GPU in $STAND_IN_DIR")
@pytest.mark.parametrize(
    "chosen", ["donating or evaluation_waits", "never_waits or agree_with", "a_smoke_run"]
)
def test_on_the_stand_in(chosen, tmp_path):
    line = [sys.executable, "-m", "tests.stand_in", "tests/gpu", "-q", "-k", chosen, f"--basetemp={tmp_path}"]
    result = subprocess.run([*line, "-p", "no:cacheprovider"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, (
        result.stdout[-4000:] + result.stderr[-2000:]
    )
