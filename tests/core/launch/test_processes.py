"""Signals, failures and restarts across real processes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

from core.launch.modes.train.recorder import Recorder
from tests.helpers import read_json, write_image_folder
from tests.processes import LOOPBACK, PATIENCE, Ranks, command, run_command, wait_for
from tests.runs import assert_same_run, final_state, last_step

SMOKE = ("classification", "--config=smoke", "--config.model.dropout=0.1")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    run_command(2, *SMOKE, f"--workdir={workdir}")
    return workdir


def pausing(step, resume, *arguments):
    """Rank 0 waits after `step` until the file `resume` exists, and the others wait for it."""
    on_step = Recorder.on_step

    def pause(self, state, *args):
        on_step(self, state, *args)
        if state["step"] == step:
            wait_for(resume.exists)

    Recorder.on_step = pause
    command(*arguments)


@pytest.mark.parametrize(
    ("number", "rank"), [(signal.SIGTERM, 1), pytest.param(signal.SIGINT, 0, marks=pytest.mark.thorough)]
)
def test_a_signal_to_one_rank_and_its_workers_stops_all_after_a_save(whole, tmp_path, number, rank):
    run = tmp_path / "run"
    resume = tmp_path / "resume"
    with Ranks(2, pausing, 5, resume, *SMOKE, f"--workdir={run}", "--config.data.workers=1") as ranks:
        wait_for(lambda: last_step(run) == 5)
        os.killpg(ranks.processes[rank].pid, number)
        resume.touch()
        assert ranks.codes() == [128 + number] * 2
        assert "Traceback" not in ranks.output(0) + ranks.output(1)
    summary = read_json(run / "summary.json")
    # The processes read each vote a step after it was cast, so that none waits for it.
    assert not summary["finished"] and summary["step"] in (5, 6, 7)
    assert summary["step"] == final_state(run)["step"] == last_step(run)
    assert (run / "last.safetensors").exists()
    run_command(2, *SMOKE, f"--workdir={run}")
    assert_same_run(run, whole)


def test_one_ranks_bad_file_ends_the_job_with_its_name(tmp_path):
    root = write_image_folder(tmp_path / "data")
    (root / "test/red/5.png").write_bytes(b"not an image")
    flags = ("--config=folder", "--config.model.name=convnet", f"--config.data.root={root}")
    with Ranks(2, command, "classification", *flags, f"--workdir={tmp_path / 'run'}") as ranks:
        assert ranks.codes() == [1, 2]
        assert "[rank 1] Error: " in ranks.output(1) and "red/5.png is not an image" in ranks.output(1)
        assert "Lost contact" in ranks.output(0) and "Traceback" not in ranks.output(0)


def test_a_stalled_rank_is_given_up_after_the_timeout(tmp_path):
    flags = (f"--workdir={tmp_path / 'run'}", "--config.train.timeout_minutes=0.05")
    with Ranks(2, pausing, 1, tmp_path / "never", *SMOKE, *flags) as ranks:
        ranks.processes[1].join(PATIENCE)
        assert ranks.processes[1].exitcode == 1
        assert "train.timeout_minutes" in ranks.output(1)


@contextlib.contextmanager
def agents(folder, *arguments):
    """Two torchrun agents on loopback, each standing for a node with one process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    torchrun += ["--rdzv-id=test", "--local-addr=127.0.0.1"]
    started = []
    try:
        for node in range(2):
            with (folder / f"node{node}.txt").open("w") as log:
                line = [*torchrun, f"--rdzv-conf=is_host={1 - node}", *arguments]
                started.append(subprocess.Popen(line, env=os.environ | LOOPBACK, stdout=log, stderr=log))
        yield started
    finally:
        for agent in started:
            agent.terminate()
            agent.wait()


DYING = """
import os, pathlib, sys
from core import distributed, signals
from core.launch import launch
from projects.classification.main import PROJECT

check, steps, marker = signals.check, iter(range(1, 10**6)), pathlib.Path(__file__).with_suffix(".killed")

def check_or_die():
    if next(steps) == 10 and distributed.rank() == 1 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), 9)
    check()

signals.check = check_or_die
launch(PROJECT)
"""


@pytest.mark.thorough
def test_two_agents_finish_by_themselves_after_a_worker_is_killed(whole, tmp_path):
    script = tmp_path / "dying.py"
    script.write_text(DYING)
    with agents(tmp_path, script, *SMOKE[1:], f"--workdir={tmp_path / 'run'}") as nodes:
        assert [node.wait(PATIENCE) for node in nodes] == [0, 0], (tmp_path / "node0.txt").read_text()
    assert script.with_suffix(".killed").exists()
    assert "Resuming from" in (tmp_path / "run/log.txt").read_text()
    assert_same_run(tmp_path / "run", whole)
