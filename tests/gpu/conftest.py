import sys
import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture
def waits():
    """Counts how often a function waits for the device."""

    def count(function):
        if stand_in := sys.modules.get("fake_cuda"):
            stand_in.WAITS.clear()
            function()
            return stand_in.WAITS.total()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    return count
