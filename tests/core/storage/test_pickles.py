import collections
import io
import os
import pickle
import sys
import types
import typing

import numpy as np
import pytest
import torch

from core.errors import UserError
from core.storage import as_state_dict, load_pickle, load_torch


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


def settings_class(monkeypatch, module, name):
    """A class that pickles under OmegaConf's name for it, and notes whether it is ever rebuilt."""
    kind = type(name, (), {"__module__": module, "__setstate__": lambda *_: pytest.fail("Its code ran.")})
    monkeypatch.setitem(sys.modules, "omegaconf", types.ModuleType("omegaconf"))
    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(**{name: kind}))
    return kind


@pytest.mark.parametrize("zipped", [True, False])
def test_a_trainers_settings_are_read_as_inert_data(tmp_path, monkeypatch, zipped):
    betas = settings_class(monkeypatch, "omegaconf.listconfig", "ListConfig")()
    metadata = settings_class(monkeypatch, "omegaconf.base", "ContainerMetadata")()
    metadata.types = [typing.Any, dict, list, int, str]
    metadata.resolver_cache = collections.defaultdict(dict, {"oc.env": {}})
    betas.__dict__.update(_metadata=metadata, _parent=betas, _content=[0.9, 0.98])
    checkpoint = {"state_dict": {"w": torch.ones(2)}, "optimizer": {"param_groups": [{"betas": betas}]}}
    path = tmp_path / "last.pth"
    torch.save(checkpoint, path, _use_new_zipfile_serialization=zipped)
    content = load_torch(path)
    assert as_state_dict(content, path)["w"].tolist() == [1, 1]
    assert content["optimizer"]["param_groups"][0]["betas"]._content == [0.9, 0.98]

    betas._content = MakesAFolder(tmp_path / "made")
    torch.save(checkpoint, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match="allow-list"):
        load_torch(path)
    assert not (tmp_path / "made").exists()
