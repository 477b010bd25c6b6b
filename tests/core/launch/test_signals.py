"""A run that is told to stop saves its state, wherever it is; and processes wait for a slow one."""

import dataclasses
import os
import re
import signal
import subprocess
import sys
import termios
import time

import pytest

from core.launch import run
from core.launch.modes.train import training
from core.launch.modes.train.recorder import Recorder
from tests import toy_project
from tests.helpers import read_json
from tests.processes import Ranks, wait_for
from tests.runs import assert_same_run, final_state, last_step

TOY = toy_project.PROJECT


def slow_to_load(*arguments):
    def load_data(config, spec):
        time.sleep(5 * (os.environ["RANK"] == "0"))
        return toy_project.load_data(config)

    sys.exit(run(dataclasses.replace(TOY, load_data=load_data), arguments))


@pytest.mark.thorough
def test_the_others_wait_for_as_long_as_rank_0_builds_its_cache(tmp_path):
    flags = (f"--workdir={tmp_path}", "--config.train.timeout_minutes=0.05", "--config.train.stop_at_step=1")
    with Ranks(2, slow_to_load, *flags) as ranks:
        ranks.succeed()


def signalled(number, owner, name, call, *arguments):
    """Sends itself a signal at that call of a function."""
    owner = {"Recorder": Recorder, "training": training}[owner]
    original = getattr(owner, name)
    calls = []

    def send(*args, **kwargs):
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), number)
        return original(*args, **kwargs)

    setattr(owner, name, send)
    sys.exit(run(TOY, arguments))


@pytest.mark.parametrize(
    ("number", "place", "step"),
    [
        (signal.SIGHUP, ("Recorder", "on_step", 5), 5),
        (signal.SIGUSR1, ("Recorder", "on_step", 5), 5),
        (signal.SIGTERM, ("training", "evaluate", 1), 18),
        (signal.SIGTERM, ("training", "write_report", 1), 18),
    ],
)
def test_a_signal_saves_and_says_how_to_go_on(cli, tmp_path, number, place, step):
    workdir = f"--workdir={tmp_path / 'run'}"
    with Ranks(1, signalled, number, *place, workdir) as ranks:
        assert ranks.codes() == [128 + number]
        assert f"Stopped by {number.name}. Go on with {workdir}" in ranks.output()
    assert final_state(tmp_path / "run")["step"] == read_json(tmp_path / "run/summary.json")["step"] == step
    cli(TOY, workdir)
    cli(TOY, "--workdir=whole")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def hung_up_under_nohup(*arguments):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signalled(signal.SIGHUP, "Recorder", "on_step", 5, *arguments)


def test_a_run_under_nohup_outlives_its_terminal(tmp_path):
    with Ranks(1, hung_up_under_nohup, f"--workdir={tmp_path}") as ranks:
        ranks.succeed()
    assert last_step(tmp_path) == 18


@pytest.mark.parametrize("vmap", ["off", "on"])
@pytest.mark.parametrize(
    "place", [("Recorder", "save", 1), ("training", "write_report", 1), ("training", "training_data", 2)]
)
def test_a_signal_ends_a_whole_sweep(cli, tmp_path, place, vmap):
    flags = ("--mode=sweep", f"--workdir={tmp_path / 'sweep'}")
    with Ranks(1, signalled, signal.SIGTERM, *place, *flags, "--sweep=seed=0,1", f"--vmap={vmap}") as ranks:
        assert ranks.codes() == [143], ranks.output()
        assert ranks.output().endswith(f"Go on with {' '.join(flags)}\n")
    assert read_json(tmp_path / "sweep/sweep.json")["runs"][1]["status"] == "unfinished"
    assert "2/2" in cli(TOY, *flags).out


def test_a_terminal_gets_a_progress_bar_and_closing_it_saves_the_run(tmp_path):
    reader, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    bar = re.compile(rb"\repoch \d+/9999, step \d+ +\d+%\|.*left, loss [\d.]+, lr .* examples/s")
    shown = bytearray()
    line = [sys.executable, "-m", "projects.classification.main", "--config=smoke", f"--workdir={tmp_path}"]
    # The program takes the terminal as its own, and so gets the system's SIGHUP when that closes,
    # even if the tests run under nohup.
    adopt = "import fcntl, os, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    adopt += "signal.signal(signal.SIGHUP, signal.SIG_DFL); "
    adopt += "os.execv(sys.argv[1], sys.argv[1:])"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    arguments = [sys.executable, "-c", adopt, *line, "--config.train.epochs=9999"]
    with subprocess.Popen(arguments, start_new_session=True, **streams) as process:
        os.close(terminal)
        try:
            wait_for(lambda: shown.extend(os.read(reader, 2**16)) or bar.search(shown))
        finally:
            os.close(reader)
    assert process.returncode == 128 + signal.SIGHUP
    assert (
        read_json(tmp_path / "summary.json")["step"] == final_state(tmp_path)["step"] == last_step(tmp_path)
    )
