import numpy as np
import pytest

from core.data.cache import mapped, take_rows


@pytest.mark.parametrize("shape", [(50,), (50, 3), (50, 4, 9)])
def test_rows_read_from_a_mapped_file_are_numpys(tmp_path, shape):
    array = np.random.default_rng(0).normal(size=shape)
    array.tofile(tmp_path / "rows")
    file, rows = mapped(tmp_path / "rows", array.dtype, shape), np.array([7, 0, 7, 40])
    np.testing.assert_array_equal(take_rows(file, rows), array[rows])
    np.testing.assert_array_equal(take_rows(file[5:], rows), array[5 + rows])
    np.testing.assert_array_equal(take_rows(file, rows[3:], run=10), array[40:])
