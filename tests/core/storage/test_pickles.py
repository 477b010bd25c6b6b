import io
import os
import pickle

import numpy as np
import pytest
import torch

from core.errors import UserError
from core.storage import load_pickle, load_torch


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_plain_data_opens(protocol):
    content = pickle.dumps({"x": np.arange(3), "y": [b"\xff", b"", {1}, np.float32(2)]}, protocol)
    loaded = load_pickle(io.BytesIO(content), "plain")
    assert (loaded["x"].tolist(), loaded["y"]) == ([0, 1, 2], [b"\xff", b"", {1}, 2])


@pytest.mark.parametrize("zipped", [True, False])
def test_both_torch_formats_open_and_neither_can_call_anything(tmp_path, zipped):
    torch.save({"w": torch.ones(2)}, tmp_path / "good.pt", _use_new_zipfile_serialization=zipped)
    assert load_torch(tmp_path / "good.pt")["w"].tolist() == [1, 1]
    torch.save(MakesAFolder(tmp_path / "made"), tmp_path / "bad.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match=r"bad\.pt.*mkdir, which is not on the allow-list"):
        load_torch(tmp_path / "bad.pt")
    with pytest.raises(UserError, match="allow-list"):
        load_pickle(io.BytesIO(pickle.dumps(MakesAFolder(tmp_path / "made"))), "bad")
    assert not (tmp_path / "made").exists()
