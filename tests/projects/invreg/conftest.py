import pytest

from core import runs
from projects.invreg.configs import smoke
from projects.invreg.main import PROJECT


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A finished run of the smoke config, which no test changes."""
    return runs.train(PROJECT, smoke.get_config(), tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="session")
def trained(run):
    """Its workdir."""
    return run.path
