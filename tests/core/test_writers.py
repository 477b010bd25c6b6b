"""The real trackers' clients, W&B offline and MLflow on a local store, and writers of one's own."""

import contextlib
import dataclasses
import io
import json
import math
import os
import signal
import socket
import sqlite3
import struct
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from core.data.images import encode_png
from core.launch import run
from core.launch.modes.train.recorder import Recorder
from core.reporting.metrics_log import MetricsLog
from core.writers import RunInfo, Writer, follower
from core.writers.mlflow import allowed_name
from tests import toy_project
from tests.helpers import read_json
from tests.processes import Ranks, wait_for
from tests.projects.registry import PROJECTS
from tests.runs import rows

ODD_NAMES = ("top1@café (x)", "top1#café (x)", "a/../b", "x" * 300)
BOTH = "--config.log.writers=tensorboard,wandb,mlflow"
PATIENT = "--config.log.wait_seconds=280"


def build(config, spec=None):
    task = toy_project.build(config, spec)

    def evaluate(runner, data, split):
        odd = dict.fromkeys(ODD_NAMES, 1.0) | {"nan": math.nan}
        return (
            task.evaluate(runner, data, split) | odd | {"dot.png": encode_png(np.zeros((5, 7, 3), np.uint8))}
        )

    return dataclasses.replace(task, evaluate=evaluate)


PROJECT = dataclasses.replace(toy_project.PROJECT, build=build)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Opens the MLflow store that runs write to."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))

    def runs():
        from mlflow import MlflowClient

        client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
        return client, client.search_runs([x.experiment_id for x in client.search_experiments()])

    return runs


def wandb_records(workdir):
    """The client's protocol buffers, from its files: LevelDB logs, of 32 KiB blocks, after a header."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(workdir.glob("wandb/offline-run-*/*.wandb")):
        content = path.read_bytes()
        place = 7
        pieces = b""
        while place + 7 <= len(content):
            if (left := -place % 2**15) in range(1, 7):
                place += left
                continue
            _, length, kind = struct.unpack_from("<IHB", content, place)
            pieces += content[place + 7 : place + 7 + length]
            place += 7 + length
            if kind in (1, 4):  # A whole record, or the last piece of one.
                yield Record.FromString(pieces)
                pieces = b""


def items(entries):
    return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in entries}


def logged(workdir):
    """(step, name, value) of all that metrics.jsonl has, but for what depends on the clock."""
    return [(row["step"], name, x) for row in rows(workdir) for name, x in row.items() if name != "step"]


def comparable(triples):
    kept = [x for x in triples if not x[1].startswith(("_", "perf/", "final", "images/", "media/"))]
    return sorted((step, name, "nan" if x is None or x != x else float(x)) for step, name, x in kept)


def in_wandb(workdir):
    history = [items(x.history.item) for x in wandb_records(workdir) if x.HasField("history")]
    steps = [row["_step"] for row in history]
    assert steps == sorted(set(steps))
    return comparable((row["_step"], name, x) for row in history for name, x in row.items())


def in_mlflow(client, found):
    histories = [client.get_metric_history(found.info.run_id, name) for name in found.data.metrics]
    return comparable((x.step, x.key, x.value) for history in histories for x in history)


def mlflow_has_params(folder):
    address = f"file:{folder}/mlflow.db?mode=ro"
    with contextlib.suppress(sqlite3.OperationalError), sqlite3.connect(address, uri=True) as store:
        return store.execute("select count(*) from params").fetchone()[0] > 0
    return False


def killed_at_step_11(folder, *arguments):
    on_step = Recorder.on_step

    def kill(self, state, *args):
        on_step(self, state, *args)
        if state["step"] == 11:
            wait_for(lambda: list(folder.glob("run/wandb/offline-run-*")) and mlflow_has_params(folder))
            os.kill(os.getpid(), signal.SIGKILL)

    Recorder.on_step = kill
    os.chdir(folder)
    run(PROJECT, arguments)


@pytest.mark.thorough
def test_a_killed_and_extended_run_is_one_run_with_each_step_once(cli, tmp_path, store, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "from-the-environment")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from-the-environment")
    workdir = tmp_path / "run"
    cli(PROJECT, "--workdir=run", "--config.train.stop_at_step=2")  # Without trackers, at first.
    with Ranks(1, killed_at_step_11, tmp_path, "--workdir=run", BOTH) as ranks:
        assert ranks.codes() == [-signal.SIGKILL]
    log = cli(PROJECT, "--workdir=run", PATIENT, "--extend", "--config.train.epochs=4").err
    assert all("spike" in line for line in log.splitlines() if "Warning" in line)
    assert "Sending" not in cli(PROJECT, "--workdir=run").err
    results = read_json(workdir / "summary.json")["metrics"]

    assert in_wandb(workdir) == comparable(logged(workdir))
    records = list(wandb_records(workdir))
    starts = [x.run for x in records if x.HasField("run")]
    assert len({x.run_id for x in starts}) == 1 and len(list(workdir.glob("wandb/offline-run-*"))) == 2
    assert (starts[0].project, starts[0].display_name) == ("from-the-environment", "run")
    assert items(x for record in records for x in record.config.update)["train.epochs"] == 4
    assert items(x for record in records for x in record.summary.update)["test/loss"] == results["test/loss"]
    assert {Image.open(path).size for path in workdir.glob("wandb/offline-run-*/files/**/*.png")} == {(7, 5)}

    client, [found] = store()
    renamed = [(step, allowed_name(name), x) for step, name, x in logged(workdir)]
    assert in_mlflow(client, found) == comparable(renamed)
    assert client.get_experiment(found.info.experiment_id).name == "from-the-environment"
    assert (found.info.status, found.data.metrics["final/test/loss"]) == ("FINISHED", results["test/loss"])
    assert (found.data.params["train.epochs"], found.data.tags["resumed.train.epochs"]) == ("3", "4")
    assert "images/test_dot.png" in [x.path for x in client.list_artifacts(found.info.run_id, "images")]


@pytest.mark.thorough
def test_a_sweeps_runs_are_grouped(cli, tmp_path, store):
    flags = ("--mode=sweep", "--sweep=seed=0,1", "--vmap=on", "--workdir=grid", "--config.train.epochs=1")
    flags += ("--config.model.dropout=0",)
    assert "2 runs were vmapped" in cli(toy_project.PROJECT, *flags, BOTH, PATIENT).out
    members = [tmp_path / f"grid/seed={seed}" for seed in (0, 1)]
    starts = [next(x.run for x in wandb_records(path) if x.HasField("run")) for path in members]
    assert starts[0].run_group == starts[1].run_group and starts[0].run_group.startswith("grid-")
    assert starts[0].run_id != starts[1].run_id
    client, found = store()
    by_name = {x.info.run_name: x for x in found}
    assert len(found) == 3
    for path in members:
        assert by_name[path.name].data.tags["mlflow.parentRunId"] == by_name["grid"].info.run_id
        assert in_mlflow(client, by_name[path.name]) == in_wandb(path) == comparable(logged(path))


@pytest.mark.thorough
def test_a_tracker_that_never_answers_is_warned_of_once_and_catches_up_later(
    cli, tmp_path, store, monkeypatch
):
    flags = (
        "--mode=sweep",
        "--sweep=seed=0,1",
        "--vmap=off",
        "--workdir=grid",
        "--config.log.writers=mlflow",
    )
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        result = cli(PROJECT, *flags, "--config.log.wait_seconds=1")
    assert result.err.count("The writer mlflow failed") == 1 and "2/2" in result.out
    member = tmp_path / "grid/seed=1"
    assert "Sending the run to mlflow" in cli(PROJECT, f"--workdir={member}", PATIENT).err
    client, [found] = store()
    assert len(in_mlflow(client, found)) == len(logged(member)) and not (member / "tensorboard").exists()


def test_a_failure_shows_no_secret(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://me:swordfish@127.0.0.1/tok3n-value")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "tok3n-value")
    log = cli(PROJECT, "--workdir=run", "--config.log.writers=mlflow", PATIENT).err
    assert log.count("The writer mlflow failed") == 1 and "nonsense://***@127.0.0.1/***" in log
    written = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert b"nonsense" in written and b"swordfish" not in written and b"tok3n" not in written


def test_a_tracker_is_started_again_after_a_failure_and_catches_up(tmp_path, store, monkeypatch):
    monkeypatch.setattr(follower, "RETRY_SECONDS", 0)
    tracker = follower.Follower("wandb", RunInfo("toy", tmp_path, "id", 0))
    tracker.call("config", {"seed": 3})
    wait_for(lambda: tracker.call("scalars", 1, {}) or tracker.problem)  # There is no file to follow yet.
    log = MetricsLog(tmp_path / "metrics.jsonl", 0)
    log.write(1, {"loss": 2.0})
    tracker.call("summary", {"step": 1, "finished": True})
    tracker.call("close")
    assert tracker.wait(280) and "metrics.jsonl" in tracker.problem
    assert in_wandb(tmp_path) == [(1, "loss", 2.0)] and follower.receipt(tmp_path, "wandb", 1).exists()
    assert items(x for record in wandb_records(tmp_path) for x in record.config.update)["seed"] == 3


def test_a_follower_misses_nothing_of_a_row_that_grows_or_is_half_written(tmp_path):
    path = tmp_path / "metrics.jsonl"
    first = b'{"step": 1, "a": 1, "b": 2}\n'
    with io.FileIO(path, "w+") as log:

        def seen(content, is_growing=True):
            path.write_bytes(content)
            return [(row.step, row.values) for row in follower.new_rows(log, is_growing=is_growing)]

        assert seen(b'{"step": 1, "a": 1}\n"b": 2}\n{"step": 2}\n') == [(1, {"a": 1})]
        assert seen(first + b'{"step": 2}\n{"ste') == [(1, {"a": 1, "b": 2}), (2, {})]
        assert seen(first + b'{"step": 2}\n{"ste\n{"step": 3}\n', False) == [(2, {}), (3, {})]


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_client_names_its_install_command(cli, tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    assert f"pip install {name}" in cli(PROJECT, f"--config.log.writers={name}", code=2).err
    assert "Did you mean" in cli(PROJECT, f"--config.log.writers={name}x", code=2).err
    assert not list(tmp_path.iterdir())


class Diary(Writer):
    def __init__(self, run):
        self.path = run.workdir / f"diary-{os.environ.get('RANK', 0)}.jsonl"

    def config(self, values):
        self.scalars(0, {"seed": values["seed"]})

    def scalars(self, step, values):
        with self.path.open("a") as file:
            file.writelines(json.dumps([step, name, x]) + "\n" for name, x in values.items())


def with_a_diary(name, *arguments):
    project = PROJECTS.get(name, toy_project.PROJECT)
    sys.exit(run(dataclasses.replace(project, writers={"diary": Diary}), arguments))


@pytest.mark.parametrize(
    ("name", "size"), [("toy", 2), *(pytest.param(name, 1, marks=pytest.mark.thorough) for name in PROJECTS)]
)
def test_ones_own_writer_gets_every_row_on_rank_0_only(tmp_path, name, size):
    flags = (f"--workdir={tmp_path}", "--config.log.writers=diary", "--config.train.stop_at_step=2")
    with Ranks(
        size, with_a_diary, name, "--config=demo" if name == "toy" else "--config=smoke", *flags
    ) as ranks:
        ranks.succeed()
    [path] = tmp_path.glob("diary-*")
    first, *found = map(json.loads, path.read_text().splitlines())
    assert first[1] == "seed" and comparable(found) == comparable(logged(tmp_path))


@pytest.mark.parametrize("hangs", [False, True])
def test_ones_own_writer_cannot_stop_or_stall_training(cli, hangs):
    released = threading.Event()

    class Broken(Writer):
        def scalars(self, step, values):
            released.wait(300 * hangs)
            raise OSError("no route")

    project = dataclasses.replace(PROJECT, writers={"mine": lambda run: Broken()})
    result = cli(project, "--config.log.writers=mine", "--config.log.wait_seconds=0.5")
    released.set()
    assert "Finished" in result.out and result.err.count("The writer mine failed") == 1


def test_each_evaluations_pictures_and_texts_reach_every_tracker(cli, tmp_path, store):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def with_text(config, spec):
        task = build(config, spec)
        return dataclasses.replace(task, evaluate=lambda *args: task.evaluate(*args) | {"said.txt": "<b>*a*"})

    project = dataclasses.replace(PROJECT, build=with_text)
    cli(project, "--workdir=run", "--config.train.stop_at_step=8")
    cli(project, "--workdir=run", BOTH, PATIENT)
    steps = [6, 12, 18]
    events = EventAccumulator(str(tmp_path / "run/tensorboard"), {"images": 0, "tensors": 0}).Reload()
    assert [event.step for event in events.Images("val/dot")] == steps
    texts = events.Tensors("val/said/text_summary")
    assert [(x.step, x.tensor_proto.string_val[0]) for x in texts] == [
        (step, b"    <b>*a*") for step in steps
    ]

    history = [items(x.history.item) for x in wandb_records(tmp_path / "run") if x.HasField("history")]
    for name in ("media/val/dot", "media/val/said"):
        assert [row["_step"] for row in history if any(key.startswith(name) for key in row)] == steps
    client, [found] = store()
    for step in steps:
        listed = client.list_artifacts(found.info.run_id, f"media/step-{step:09d}/val")
        assert [each.path.rpartition("/")[2] for each in listed] == ["dot.png", "said.txt"]
