import pytest

from tests.helpers import snapshot


@pytest.fixture
def refused(cli, tmp_path):
    """Runs a command that must exit 2 and change no file, and returns its message."""

    def attempt(project, *flags):
        before = snapshot(tmp_path)
        message = cli(project, *flags, code=2).err
        assert snapshot(tmp_path) == before
        return message

    return attempt
