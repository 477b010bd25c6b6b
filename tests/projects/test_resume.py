"""Every smoke config ends in the same bits, however often it is stopped or killed."""

import itertools
import os
import random
import signal
import sys

import pytest
import safetensors.torch

from core.config import flatten
from core.launch.config_files import load_config
from core.launch.modes.train.recorder import Recorder
from tests.processes import Ranks, command, run_command
from tests.projects.registry import PROJECTS, smoke_pairs
from tests.runs import assert_same_run, last_step

KILLS = int(os.environ.get("KILLS", "3"))


@pytest.fixture(scope="module", params=smoke_pairs())
def whole(request, tmp_path_factory):
    """An uninterrupted run with dropout and accumulation on: (project, its flags, its workdir)."""
    name, config = request.param
    keys = flatten(load_config(PROJECTS[name], config))
    flags = [
        f"--config={config}",
        *(f"--config.{k}=0.1" for k in keys if k.endswith(("dropout", "drop_path"))),
    ]
    if not (keys.get("train.nominal_batch_size") or name == "colored_mnist"):  # Its penalty refuses it.
        flags.append("--config.train.accumulate=2")
    workdir = tmp_path_factory.mktemp("whole")
    run_command(1, name, *flags, f"--workdir={workdir}")
    return name, flags, workdir


@pytest.mark.thorough
def test_stopping_and_changing_the_workers(whole, tmp_path):
    name, flags, expected = whole
    for stop, workers in ((1, 0), (last_step(expected) // 2 + 1, 2), (0, 1)):
        changes = (f"--config.train.stop_at_step={stop}", f"--config.data.workers={workers}")
        run_command(1, name, *flags, *changes, f"--workdir={tmp_path}")
        assert last_step(tmp_path) == (stop or last_step(expected))
    assert_same_run(tmp_path, expected)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def doomed(step, calls, name, *arguments):
    """Runs until `step`, then for that many function calls or, if None, half way into the next save."""
    on_step = Recorder.on_step
    save_file = safetensors.torch.save_file
    counter = itertools.count()

    def write_half(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if path.name.startswith("step-"):
            os.truncate(path, path.stat().st_size // 2)
            die()

    def count_down(*_):
        if next(counter) >= calls:
            die()

    def arm(self, state, *args):
        if state["step"] >= step and calls is None:
            safetensors.torch.save_file = write_half
        elif state["step"] >= step:
            sys.setprofile(count_down)
        on_step(self, state, *args)

    Recorder.on_step = arm
    command(name, *arguments)


def test_sigkill_at_random_moments(whole, tmp_path):
    name, flags, expected = whole
    draws = random.Random(name)
    arguments = (name, *flags, f"--workdir={tmp_path}")
    for number, step in enumerate(sorted(draws.choices(range(1, last_step(expected) - 1), k=KILLS))):
        calls = None if number % 3 == 1 else draws.randrange(20_000)
        with Ranks(1, doomed, step, calls, *arguments) as ranks:
            assert ranks.codes() == [-signal.SIGKILL], ranks.output()
        assert calls is not None or list(tmp_path.glob("checkpoints/.*.partial"))
    run_command(1, *arguments)
    assert_same_run(tmp_path, expected)
    assert not list(tmp_path.rglob("*.partial"))
