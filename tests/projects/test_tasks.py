import pytest

from core import testing
from tests.projects.registry import SMOKES, smoke_task

CHECKS = [
    testing.check_purity,
    testing.check_determinism,
    testing.check_gradients,
    testing.check_no_host_sync,
    testing.check_overfits,
]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("name", "config"), SMOKES)
def test_every_smoke_task_is_sound(name, config, check):
    check(smoke_task(name, config))
