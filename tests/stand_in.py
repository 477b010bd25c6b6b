"""Runs pytest on a stand-in CUDA device: `python -m tests.stand_in tests/gpu`.

It has real values, and finds mixed devices, waits and faults of autocast. It runs no real kernel, stream or
NCCL call. Its module must be imported before torch.
"""

import os
import sys
from pathlib import Path

TOOLS = Path(os.environ.get("STAND_IN_DIR", Path(__file__).parents[2] / "shared" / "tools"))


def installed():
    """The context in which there is a cuda:0."""
    sys.path.append(str(TOOLS))
    import fake_cuda

    return fake_cuda.installed()


if __name__ == "__main__":
    with installed():
        import pytest

        sys.exit(pytest.main(sys.argv[1:]))
