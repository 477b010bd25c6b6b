import io
import logging

import pytest


@pytest.fixture
def warned():
    """A stream that receives what `core.data` warns of during the test."""
    stream = io.StringIO()
    handler = logging.StreamHandler(stream)
    handler.setLevel(logging.WARNING)
    logger = logging.getLogger("core.data")
    logger.addHandler(handler)
    yield stream
    logger.removeHandler(handler)
