import dataclasses
import gc
import json
import logging
import os
from pathlib import Path

import hypothesis
import pytest
import torch

from core.launch import run
from core.reporting import pages

# Tests run side by side, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# No test talks to a tracker's makers, or to the account of whoever runs it.
for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
    del os.environ[name]
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
# Nor does any download a model, or depend on one in the hub's cache.
if not os.environ.get("HUB_MODELS"):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=os.devnull)
# Property tests draw the same examples in every run, and are never timed.
hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")
ROOT = Path(__file__).parents[1]
# Looking for doctests there would import the modules again, and register a second copy of each.
collect_ignore = ["core/model/zoo"]


def pytest_collection_finish():
    gc.freeze()  # The collector then skips the libraries' many objects.


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def without_curves(request, monkeypatch):
    """Drawing a report's curves takes longer than most tests' training. The mark `curves` keeps them."""
    if not request.node.get_closest_marker("curves"):
        monkeypatch.setattr(pages, "_curves", lambda runs: [])


@pytest.fixture(autouse=True)
def brief_profiles(monkeypatch):
    """No test looks at a profile's times, so it takes its fewest steps."""
    monkeypatch.setattr("core.launch.modes.profile._SECONDS", 0)


@dataclasses.dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a project's command line in this process, from an empty folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)

    def command(project, *arguments, code=0):
        capsys.readouterr()
        result = Result(run(project, [str(argument) for argument in arguments]), *capsys.readouterr())
        assert result.code == code, result.err
        return result

    return command


@pytest.fixture
def caplog():
    """Collects our packages' log records. pytest's own plugin is off, since it takes over the root logger."""
    handler = LogCapture()
    loggers = [logging.getLogger(name) for name in ("core", "projects", "third_party")]
    for logger in loggers:
        logger.addHandler(handler)
    yield handler
    for logger in loggers:
        logger.removeHandler(handler)


class LogCapture(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)

    def clear(self):
        self.records.clear()

    @property
    def text(self):
        return "\n".join(record.getMessage() for record in self.records)


@pytest.fixture
def released():
    """The folder with the record of each release, or skips the test."""
    path = ROOT / os.environ.get("RELEASED", "../shared/released")
    if not path.exists():
        pytest.skip("there is no $RELEASED")
    return path


@pytest.fixture
def real_data():
    """Finds a data set made by others, or skips the test."""

    def find(name):
        path = Path(os.environ.get("REAL_DATA_DIR", ROOT.parent / "shared" / "data")) / name
        if not path.exists():
            pytest.skip(f"{name} is not in $REAL_DATA_DIR")
        return path

    return find
