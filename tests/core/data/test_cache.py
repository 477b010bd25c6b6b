import os
import shutil
import time

import numpy as np
import pytest

from core.data.cache import cached_folder, mapped, take_rows
from tests.processes import Ranks, wait_for


@pytest.mark.parametrize("shape", [(50,), (50, 3), (50, 4, 9)])
def test_rows_read_from_a_mapped_file_are_numpys(tmp_path, shape):
    array = np.random.default_rng(0).normal(size=shape)
    array.tofile(tmp_path / "rows")
    file = mapped(tmp_path / "rows", array.dtype, shape)
    rows = np.array([7, 0, 7, 40])
    np.testing.assert_array_equal(take_rows(file, rows), array[rows])
    np.testing.assert_array_equal(take_rows(file[5:], rows), array[5 + rows])
    np.testing.assert_array_equal(take_rows(file, rows[3:], run=10), array[40:])


def write_three(folder):
    (folder / "inner").mkdir()
    for name in ("a", "b", "inner/c"):
        (folder / name).write_text(name)


def overwrite_keeping_the_time(path):
    status = path.stat()
    path.write_text("x")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


DAMAGE = {
    "a file is gone": lambda folder: (folder / "a").unlink(),
    "a folder is gone": lambda folder: shutil.rmtree(folder / "inner"),
    "a file is cut": lambda folder: (folder / "inner/c").write_text(""),
    "a byte has changed": lambda folder: overwrite_keeping_the_time(folder / "b"),
    "a file is added": lambda folder: (folder / "d").touch(),
    "it has no list of its files": lambda folder: (folder / ".manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again(tmp_path, damage):
    folder = cached_folder(str(tmp_path), "entry", write_three)
    (folder / "a").chmod(0o600)  # That changes no content.
    cached_folder(str(tmp_path), "entry", pytest.fail)
    time.sleep(0.02)  # The system's clock for files moves in ticks.
    DAMAGE[damage](folder)
    cached_folder(str(tmp_path), "entry", write_three)
    files = {
        str(path.relative_to(folder)): path.read_text() for path in folder.rglob("[!.]*") if path.is_file()
    }
    assert files == {name: name for name in ("a", "b", "inner/c")}
    assert list(tmp_path.iterdir()) == [folder]


def build_for_ever(cache):
    cached_folder(cache, "endless", lambda draft: (draft / "begun").touch() or time.sleep(600))


@pytest.mark.thorough
def test_a_draft_is_removed_once_its_process_is_dead(tmp_path):
    with Ranks(1, build_for_ever, str(tmp_path)):
        wait_for(lambda: list(tmp_path.glob(".partial-*/endless/begun")))
        cached_folder(str(tmp_path), "entry", write_three)
        assert len(list(tmp_path.glob(".partial-*/endless/begun"))) == 1
    unlocked = tmp_path / ".partial-old"
    unlocked.mkdir()
    os.utime(unlocked, (0, 0))
    cached_folder(str(tmp_path), "entry", write_three)
    assert [path.name for path in tmp_path.iterdir()] == ["entry"]
