"""Checkpoints as upstream's and MAMP's scripts save them. The tensors are the reference cases'."""

import argparse

import pytest
import torch

from core.errors import UserError
from projects.parallelformer.main import PROJECT
from projects.parallelformer.weights import import_weights
from tests.reference.golden import Golden

GOLDEN = Golden("parallelformer")
ONE_STEP = ("--config.init.weights=c.pth", "--config.train.stop_at_step=1")


def save(path, tensors, **arguments):
    torch.save({"model": tensors, "epoch": 399, "args": argparse.Namespace(**arguments)}, path)
    return path


def as_mamp_names_them(tensors):
    """MAMP has no prefixes, no gates, no teacher and no predictor."""
    renamed = {}
    for name, tensor in tensors.items():
        if not name.startswith(("teacher", "predictor", "adjust_para")) and "ts_attn" not in name:
            renamed[name.removeprefix("studentParallel.").removeprefix("decoder.")] = tensor
    return renamed


def test_an_upstream_checkpoint_of_another_length_and_with_unused_gates(cli, tmp_path):
    model_args = {"mode": "coupling", "num_heads": 4, "qk_scale": 0.25}
    save(tmp_path / "c.pth", GOLDEN.weights("pretrain_coupling"), model_args=model_args)
    log = cli(PROJECT, "--config=smoke_finetune", *ONE_STEP).err
    assert "model.heads=4" in log
    assert "model.qk_scale=0.25" in log
    assert "from 6 to 3 steps" in log
    assert "Left as initialised: head.fc1" in log


def test_a_mamp_checkpoint_gives_the_same_encoder_and_decoder(cli, tmp_path):
    tensors = GOLDEN.weights("pretrain_coupling")
    # MAMP's attention ignores its qk_scale.
    model_args = {"num_heads": 4, "qk_scale": 0.25}
    mamp = import_weights(save(tmp_path / "c.pth", as_mamp_names_them(tensors), model_args=model_args))
    upstream = import_weights(save(tmp_path / "upstream.pth", tensors)).tensors
    expected = {name: x for name, x in upstream.items() if "predictor" not in name and ".gate." not in name}
    torch.testing.assert_close(mamp.tensors, expected, atol=0, rtol=0)
    assert (mamp.config["model"]["mode"], mamp.config["model"]["qk_scale"]) == ("coupling", 0)
    log = cli(PROJECT, "--config=smoke_finetune", "--config.model.depth=2", *ONE_STEP).err
    assert "Left as initialised: head.fc1" in log


@pytest.mark.parametrize(("saved", "expected"), [(None, 0), ("None", 0), ("1e-1", 0.1), (0.5, 0.5)])
def test_qk_scale_as_yaml_leaves_it(tmp_path, saved, expected):
    path = save(tmp_path / "c.pth", GOLDEN.weights("pretrain_coupling"), model_args={"qk_scale": saved})
    assert import_weights(path).config["model"]["qk_scale"] == expected


def test_a_qk_scale_that_is_no_number_is_refused(tmp_path):
    path = save(tmp_path / "c.pth", GOLDEN.weights("pretrain_coupling"), model_args={"qk_scale": "auto"})
    with pytest.raises(UserError, match="qk_scale 'auto'"):
        import_weights(path)


def test_a_bare_state_dict_tells_its_biases_and_needs_the_rest_confirmed(cli, tmp_path):
    tensors = {name: x for name, x in GOLDEN.weights("pretrain_coupling").items() if "qkv.bias" not in name}
    torch.save(tensors, tmp_path / "c.pth")
    assert import_weights(tmp_path / "c.pth").config["model"]["qkv_bias"] is False
    for flags in (("--config=smoke_finetune", *ONE_STEP), ("--config=smoke", *ONE_STEP, "--mode=export")):
        assert "does not tell its model.mode and model.heads" in cli(PROJECT, *flags, code=2).err
    cli(PROJECT, "--config=smoke_finetune", *ONE_STEP, "--config.model.confirmed")


def test_a_checkpoint_of_another_stream_is_not_scored_and_is_fine_tuned_with_a_warning(cli, tmp_path):
    save(
        tmp_path / "c.pth",
        GOLDEN.weights("pretrain_coupling"),
        model_args={"mode": "coupling", "num_heads": 4},
        train_feeder_args={"bone": False, "vel": True},
    )
    refusal = cli(PROJECT, "--config=smoke", "--config.init.weights=c.pth", "--mode=eval", code=2).err
    assert "velocity, which the weights were trained on" in refusal
    log = cli(PROJECT, "--config=smoke_finetune", *ONE_STEP).err
    assert "was trained with data.stream=velocity, and this run has bone" in log
