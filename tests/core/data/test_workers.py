"""Worker processes end with their reader, however that ends."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pytest

from core.data import ArraySource, evaluation_batches
from core.errors import UserError
from tests.processes import results

half_read = []


class Failing(ArraySource):
    def __init__(self, error):
        super().__init__(x=np.arange(99))
        self.error = error

    def read(self, indices, draw):
        if 5 in indices:
            raise self.error
        return super().read(indices, draw)


def test_closing_ends_the_workers():
    before = set(multiprocessing.active_children())
    batches = evaluation_batches(ArraySource(x=np.arange(99)), 1, workers=2)
    next(batches)
    workers = set(multiprocessing.active_children()) - before
    batches.close()
    assert [worker.exitcode for worker in workers] == [0, 0]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (UserError("Record 5 is damaged."), r"^Record 5 is damaged\.$"),
        (ZeroDivisionError("A bug."), "(?s)Traceback.*in read.*A bug"),
    ],
)
def test_an_error_arrives_and_ends_the_workers_while_it_is_still_held(error, message):
    before = set(multiprocessing.active_children())
    with pytest.raises(type(error), match=message) as held:
        list(evaluation_batches(Failing(error), 1, workers=2))
    assert held.value.__traceback__ is not None
    assert set(multiprocessing.active_children()) <= before


def test_a_program_exits_although_its_workers_are_still_reading():
    script = (
        "import numpy; from core.data import ArraySource, evaluation_batches\n"
        "batches = evaluation_batches(ArraySource(x=numpy.zeros(99)), 1, workers=2); next(batches)"
    )
    finished = subprocess.run([sys.executable, "-c", script], check=True, timeout=120, capture_output=True)
    assert finished.stderr == b""


def read_one_batch():
    half_read.append(evaluation_batches(ArraySource(x=np.arange(99)), 1, workers=2))
    return next(half_read[0])["x"].tolist()


def test_so_does_a_child_of_multiprocessing():
    assert results(1, read_one_batch) == [[0]]
