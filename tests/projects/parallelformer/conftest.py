import logging
import logging.handlers

import pytest


@pytest.fixture
def warned():
    """A function that gives the warnings logged since it was last called, as one text."""
    handler = logging.handlers.BufferingHandler(capacity=10_000)
    handler.setLevel(logging.WARNING)
    loggers = [logging.getLogger(name) for name in ("core", "projects")]
    for logger in loggers:
        logger.addHandler(handler)

    def take():
        text = "\n".join(record.getMessage() for record in handler.buffer)
        handler.flush()
        return text

    yield take
    for logger in loggers:
        logger.removeHandler(handler)
