import io
import shutil
import tarfile
import types
import zipfile

import pytest

from core.datasets import archives
from core.errors import UserError
from tests.helpers import snapshot


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_an_archive_and_its_neighbours_appear_in_the_cache(tmp_path, kind):
    (tmp_path / "source/a").mkdir(parents=True)
    (tmp_path / "source/a/x").write_text("packed")
    shutil.make_archive(tmp_path / "root/set", kind, tmp_path / "source")
    (tmp_path / "root/list.txt").write_text("loose")
    before = snapshot(tmp_path / "root")
    folder = archives.unpacked(tmp_path / "root", tmp_path / "cache")
    assert [(folder / name).read_text() for name in ("a/x", "list.txt")] == ["packed", "loose"]
    assert snapshot(tmp_path / "root") == before
    assert archives.unpacked(tmp_path / "source", tmp_path / "cache") == tmp_path / "source"


@pytest.mark.parametrize("suffix", ["tar", "zip"])
@pytest.mark.parametrize(("name", "size", "message"), [("../x", 1, "outside"), ("x", 9000, "larger disk")])
def test_escaping_and_oversized_entries_are_refused(tmp_path, monkeypatch, suffix, name, size, message):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=8000))
    root = tmp_path / "root"
    root.mkdir()
    if suffix == "zip":
        with zipfile.ZipFile(root / "set.zip", "w") as file:
            file.writestr(name, bytes(size))
    else:
        with tarfile.open(root / "set.tar", "w") as file:
            entry = tarfile.TarInfo(name)
            entry.size = size
            file.addfile(entry, io.BytesIO(bytes(size)))
    with pytest.raises(UserError, match=message):
        archives.unpacked(root, tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize("where", ["root/set.tar", "."])
def test_the_root_may_be_the_archive_or_lie_above_its_folder(tmp_path, where):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/x").write_text("packed")
    shutil.make_archive(tmp_path / "data/root/set", "tar", tmp_path / "source")
    assert (archives.unpacked(tmp_path / "data" / where, tmp_path / "cache") / "x").read_text() == "packed"


def test_a_tar_file_that_ends_between_two_entries_is_refused(tmp_path):
    with tarfile.open(path := tmp_path / "set.tar", "w") as file:
        for name in "ab":
            file.addfile(tarfile.TarInfo(name))
    path.write_bytes(path.read_bytes()[:512])
    with pytest.raises(UserError, match="cut short"):
        archives.unpacked(path, tmp_path / "cache")
