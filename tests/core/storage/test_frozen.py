"""What never changes is stored once, and a tied tensor once in each file."""

import dataclasses
import shutil

import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn

from core import runs
from core.storage import read_weights, save_weights, tensor_files
from core.testing import assert_identical
from tests import toy_project
from tests.runs import assert_same_run, final_state

FROZEN_BYTES = 4 * 600 * 600


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 600), nn.Linear(600, 3)
        self.first, self.second = (nn.Linear(600, 600, bias=False).requires_grad_(False) for _ in range(2))
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.head(self.second(self.first(self.stem(x)).tanh()))


def project(after_epoch=None):
    def build(config, spec=None):
        return dataclasses.replace(toy_project.build(config), model=Adapted, after_epoch=after_epoch)

    return dataclasses.replace(toy_project.PROJECT, build=build)


def test_a_workdir_has_one_copy_for_all_checkpoints_and_can_move(cli, tmp_path):
    log = cli(project(), "--workdir=whole").err
    assert "364,803 parameters, of which 4,803 train" in log
    cli(project(), "--workdir=first", "--config.train.stop_at_step=7")
    (tmp_path / "first").rename(tmp_path / "moved")
    cli(project(), "--workdir=moved", "--config.train.stop_at_step=0")
    assert_same_run(tmp_path / "moved", tmp_path / "whole")
    sizes = sorted(x.stat().st_size for x in tmp_path.glob("moved/checkpoints/**/*.safetensors"))
    assert len(sizes) == 4 and sizes[-2] < FROZEN_BYTES / 20 and sizes[-1] > FROZEN_BYTES

    cli(project(), "--workdir=branch", "--resume_from=moved", "--config.train.epochs=4")
    alone = shutil.copy(tmp_path / "moved/last.safetensors", tmp_path)
    expected = runs.load("moved", project(), "last").module.state_dict()
    shutil.rmtree(tmp_path / "moved")
    assert final_state(tmp_path / "branch")["params/first.weight"].equal(expected["first.weight"])
    assert not list(tmp_path.glob("branch/frozen-*"))

    assert "second.weight" not in load_file(alone) and tensor_files.peek(alone)["format_version"] == 3
    model = Adapted()
    load_model(model, alone, strict=True)
    assert_identical(dict(model.state_dict()), dict(expected))
    assert_identical(read_weights(str(alone)).tensors, dict(expected))


def test_a_frozen_tensor_that_a_hook_changes_behind_autograds_back_is_saved(cli, tmp_path):
    def halving(state, end):
        state["params"]["first.weight"].data.mul_(0.5)
        return state

    cli(project(halving), "--workdir=whole")
    for stop in (5, 14, 0):
        cli(project(halving), "--workdir=stopped", f"--config.train.stop_at_step={stop}")
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")
    last = load_file(tmp_path / "whole/last.safetensors")["first.weight"]
    assert torch.equal(final_state(tmp_path / "whole")["params/first.weight"], last)


@pytest.mark.parametrize("damage", ["flipped", "deleted"])
def test_damage_to_the_one_copy_is_refused(cli, tmp_path, damage):
    cli(project(), "--workdir=run", "--config.train.stop_at_step=7")
    (file,) = tmp_path.glob("run/checkpoints/frozen-*/*")
    file.write_bytes(file.read_bytes()[:-1] + b"\xff") if damage == "flipped" else file.unlink()
    assert "is damaged" in cli(project(), "--workdir=run", "--config.train.stop_at_step=0", code=2).err


def test_a_tensor_that_two_untied_parameters_share_is_stored_for_both(tmp_path):
    def twins():
        return nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))

    variables = {"params": dict.fromkeys(("0.weight", "1.weight"), torch.eye(2)), "buffers": {}}
    save_weights(tmp_path / "twins.safetensors", variables, {}, twins)
    load_model(twins(), tmp_path / "twins.safetensors", strict=True)


def test_a_missing_folder_is_named_as_the_cause(cli, tmp_path):
    cli(project(), "--workdir=run", "--config.train.stop_at_step=4")
    (folder,) = tmp_path.glob("run/checkpoints/frozen-*")
    (tmp_path / "copy").mkdir()
    shutil.move(folder, tmp_path / "copy")
    assert "lacks the frozen-" in cli(project(), "--workdir=run", "--config.train.stop_at_step=0", code=2).err
    source = "run/checkpoints/step-000000004.safetensors"
    assert f"needs the folder {folder.name}" in cli(project(), f"--resume_from={source}", code=2).err
    # A branch would copy its source's folder into its workdir, and later delete it there.
    copied = shutil.copy(tmp_path / source, tmp_path / "copy")
    refusal = cli(project(), "--workdir=copy", f"--resume_from={copied}", code=2).err
    assert f"already has {folder.name}" in refusal
