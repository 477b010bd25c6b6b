"""What a workdir allows and refuses, and what survives a failure."""

import errno
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file

from core.storage import read_checkpoint, tensor_files
from core.storage.checkpoints import Checkpoints
from core.train import init_state
from projects.classification.main import PROJECT
from tests.helpers import read_json, snapshot, toy_task, write_image_folder
from tests.processes import Ranks, command, run_command, wait_for
from tests.runs import assert_same_run, final_state, last_step

SMOKE = ("--config=smoke", "--workdir=run")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    run_command(1, "classification", "--config=smoke", f"--workdir={workdir}")
    return workdir


@pytest.fixture(scope="module")
def at_step_10(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("stopped")
    run_command(1, "classification", SMOKE[0], f"--workdir={workdir}", "--config.train.stop_at_step=10")
    assert not read_json(workdir / "summary.json")["finished"]
    return workdir


@pytest.fixture
def stopped(at_step_10, tmp_path):
    return shutil.copytree(at_step_10, tmp_path / "run")


def flip(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-9],
    "a bit of a tensor": lambda content: flip(content, len(content) - 20),
    "a bit of the header": lambda content: flip(content, content.index(b"smooth_cosine")),
    "a bit of the header's name": lambda content: flip(content, content.index(b"purestep")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(cli, stopped, whole, damage):
    newest = max((stopped / "checkpoints").iterdir())
    newest.write_bytes(DAMAGE[damage](newest.read_bytes()))
    message = cli(PROJECT, *SMOKE).err
    assert f"Warning: run/checkpoints/{newest.name}" in message and "at step 8" in message
    assert_same_run(stopped, whole)
    assert len(list((stopped / "checkpoints").iterdir())) == 3


def test_with_every_checkpoint_damaged_nothing_is_overwritten(cli, stopped):
    for path in (stopped / "checkpoints").iterdir():
        path.write_bytes(b"")
    before = snapshot(stopped)
    assert "Every checkpoint" in cli(PROJECT, *SMOKE, code=2).err
    assert snapshot(stopped) == before


def test_a_newer_format_is_refused_and_not_taken_for_damage(cli, stopped):
    newest = read_checkpoint(max((stopped / "checkpoints").iterdir()))
    tensor_files.write(newest.path, newest.tensors, newest.header | {"format_version": 99})
    assert "format version 99" in cli(PROJECT, *SMOKE, code=2).err


def test_a_full_disk_leaves_the_earlier_checkpoints(cli, stopped, whole, monkeypatch):
    before = snapshot(stopped / "checkpoints")

    def run_out(tensors, path, metadata):
        Path(path).write_bytes(safetensors.torch.save(tensors, metadata)[:20_000])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", run_out)
        message = cli(PROJECT, *SMOKE, code=1).err
    assert "Cannot write run/" in message and "No space left" in message
    assert snapshot(stopped / "checkpoints") == before
    cli(PROJECT, *SMOKE)
    assert_same_run(stopped, whole)


def test_saving_does_not_wait_for_the_disk_and_syncs_before_renaming(tmp_path, monkeypatch):
    disk = threading.Event()
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: disk.wait(60) and seen.append(list(checkpoints.paths())))
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(init_state(toy_task()), {})
    assert seen == []
    disk.set()
    checkpoints.wait()
    assert seen == [[], [0]]  # The file, then its folder.


def test_the_workdir_alone_resumes_past_its_stop(cli, stopped, whole):
    cli(PROJECT, "--workdir=run", "--config.train.checkpoint_every=3", "--config.train.keep_checkpoints=1")
    assert_same_run(stopped, whole)


def test_a_finished_run_trains_on_only_with_extend(cli, whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    before = snapshot(run)
    assert "top1" in cli(PROJECT, *SMOKE).out
    assert snapshot(run) == before
    cli(PROJECT, "--workdir=run", "--config.train.epochs=4", "--extend")
    summary = read_json(run / "summary.json")
    assert summary["finished"] and summary["step"] == last_step(whole) + 6
    assert read_json(run / "config.json")["train"]["epochs"] == 4


def test_a_branch_takes_new_settings_and_leaves_its_source(cli, stopped, whole, tmp_path):
    before = snapshot(stopped)
    cli(PROJECT, "--resume_from=run", "--workdir=same")
    cli(
        PROJECT,
        f"--resume_from={min(stopped.glob('checkpoints/*'))}",
        "--workdir=fast",
        "--config.optim.lr=1",
    )
    assert snapshot(stopped) == before
    name = "params/logits.weight"
    assert torch.equal(final_state(tmp_path / "same")[name], final_state(whole)[name])
    assert final_state(tmp_path / "fast")["opt/rate/hyper/lr"] == 1


def test_data_may_move_but_not_change(cli, tmp_path):
    write_image_folder(tmp_path / "here")
    small = ("--config.model.name=convnet", "--config.train.batch_size=4", "--config.data.workers=0")
    cli(
        PROJECT,
        "--config=folder",
        "--workdir=run",
        "--config.data.root=here",
        *small,
        "--config.train.stop_at_step=2",
    )
    moved = (tmp_path / "here").rename(tmp_path / "there")
    cli(PROJECT, "--workdir=run", "--config.data.root=there", "--config.train.stop_at_step=3")
    (moved / "train/red/0.png").unlink()
    assert "The data has changed" in cli(PROJECT, "--workdir=run", code=2).err


def test_a_live_run_holds_its_workdir_and_a_dead_one_does_not(cli, tmp_path):
    endless = ("--config=smoke", f"--workdir={tmp_path}", "--config.train.epochs=100000")
    with Ranks(1, command, "classification", *endless, "--config.data.workers=1") as first:
        wait_for(lambda: last_step(tmp_path))
        pid = first.processes[0].pid
        assert f"in use by process {pid}" in cli(PROJECT, *endless, code=2).err
        os.kill(pid, signal.SIGKILL)  # Its data worker lives on for a moment.
        first.codes()
        stop = last_step(tmp_path) + 2
        cli(PROJECT, *endless, f"--config.train.stop_at_step={stop}")
    assert last_step(tmp_path) == stop


def test_divergence_names_the_step_and_keeps_a_good_checkpoint(cli, tmp_path):
    wild = ("--config.optim.lr=1e30", "--config.train.checkpoint_every=1", "--config.train.epochs=9")
    message = cli(PROJECT, *SMOKE, *wild, code=3).err
    state = final_state(tmp_path / "run")
    step = last_step(tmp_path / "run") + 1
    assert f"diverged at step {step}" in message
    assert state["step"] == step - 10
    for tensors in (state, *map(load_file, (tmp_path / "run").glob("*.safetensors"))):
        assert all(x.isfinite().all() for name, x in tensors.items() if not name.startswith("best/"))
    for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
