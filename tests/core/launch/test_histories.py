"""Whatever is done to a run, no weights are lost, and each result is the uninterrupted run's or a refusal."""

import contextlib
import functools
import io
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from safetensors.torch import load_file

from core.inference import Runner
from core.launch import run
from core.state import replace
from core.storage.checkpoints import Checkpoints
from core.testing import assert_identical
from core.train import Observer, evaluate, fit, init_state
from tests import toy_project
from tests.helpers import quick_first, read_json, snapshot

STEPS_AN_EPOCH = 6
FILES = [
    "checkpoints",
    "checkpoints/newest",
    "best.safetensors",
    "last.safetensors",
    "summary.json",
    "config.json",
    "run.json",
    "metrics.jsonl",
    "report.html",
    "outputs",
    ".branched-from",
]


class KeepsTheBest(Observer):
    best = None

    def on_evaluated(self, state, metrics, improved):
        if improved:
            self.best = state


@functools.cache
def uninterrupted(lineage, epochs):
    """The final weights and results, by `fit` alone, of training at each (rate, first step) in turn."""
    config = toy_project.defaults()
    data = toy_project.load_data(None)
    state = None
    config.train.epochs = epochs
    for (rate, _), (_, stop) in itertools.pairwise([*lineage, (None, 0)]):
        config.optim.lr = rate
        task = toy_project.build(config)
        observer = KeepsTheBest()
        fresh = init_state(task)
        if state is not None:
            rates = state["opt"]["rate"] | {"hyper": fresh["opt"]["rate"]["hyper"]}
            fresh = replace(state, best=fresh["best"], opt=state["opt"] | {"rate": rates})
        state = fit(task, fresh, data, stop_at_step=stop, observer=observer)
    return state["params"], evaluate(task, Runner(task.model, observer.best), data, data.reported)


class Histories(RuleBasedStateMachine):
    results = 0

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.commands = {}
        self.lineages = {}

    def teardown(self):
        shutil.rmtree(self.folder)

    def pick(self, number):
        return list(self.commands)[number % len(self.commands)]

    def command(self, path, *flags, kill=None):
        """Runs it. A kill leaves the workdir as it was at that sync of a file, counting from 0."""
        before = snapshot(path)
        syncs = itertools.count()
        image = self.folder / "image"
        save = Checkpoints.save
        fsync = os.fsync

        def synced(descriptor):
            if next(syncs) == kill:
                shutil.copytree(path, image)

        def save_now(checkpoints, *args):
            save(checkpoints, *args)
            checkpoints.wait()

        with (
            mock.patch("os.fsync", synced),
            mock.patch.object(Checkpoints, "save", save_now),
            contextlib.redirect_stderr(io.StringIO()) as log,
            contextlib.redirect_stdout(io.StringIO()),
        ):
            code = run(toy_project.PROJECT, [f"--workdir={path}", *flags])
        assert os.fsync is fsync and code in (0, 2), log.getvalue()
        if code == 2:
            assert snapshot(path) == before, log.getvalue()
        if image.exists():
            shutil.rmtree(path)
            image.rename(path)
            code = None
        assert all(file.exists() for file in before if file.parent == path and file.suffix == ".safetensors")
        return code

    def expected(self, path):
        """The uninterrupted run's weights and results, if this one says that it has finished."""
        summary = read_json(path / "summary.json") if (path / "summary.json").exists() else {}
        return uninterrupted(self.lineages[path], summary["epochs"]) if summary.get("finished") else None

    def check(self, path, code):
        if code == 0 and self.expected(path):
            params, metrics = self.expected(path)
            assert read_json(path / "summary.json")["metrics"] == metrics
            assert (path / "report.html").exists()
            if (path / "last.safetensors").exists():
                saved = load_file(path / "last.safetensors")
                assert_identical({name: saved[name] for name in params}, params)
            Histories.results += 1

    @initialize(stop=st.integers(0, 17), kill=st.none() | st.integers(4, 30))
    def begin(self, stop, kill):
        path = self.folder / "first"
        self.commands[path] = ["--config=demo"]
        self.lineages[path] = ((0.3, 0),)
        self.check(
            path, self.command(path, "--config=demo", f"--config.train.stop_at_step={stop}", kill=kill)
        )

    @rule(
        number=st.integers(0, 3),
        whole=st.booleans(),
        stop=st.integers(0, 25),
        kill=st.none() | st.integers(0, 25),
    )
    def resume(self, number, whole, stop, kill):
        path = self.pick(number)
        flags = self.commands[path] if whole or not (path / "run.json").exists() else []
        stop = f"--config.train.stop_at_step={stop if stop % 2 else 0}"
        self.check(path, self.command(path, *flags, stop, kill=kill))

    @rule(number=st.integers(0, 3), epochs=st.integers(3, 5), kill=st.none() | st.integers(0, 12))
    def extend(self, number, epochs, kill):
        path = self.pick(number)
        flags = ("--extend", f"--config.train.epochs={epochs}", "--config.train.stop_at_step=0")
        self.check(path, self.command(path, *flags, kill=kill))

    @rule(number=st.integers(0, 3), rate=st.sampled_from([0.05, 0.3]), kill=st.none() | st.integers(4, 12))
    def branch(self, number, rate, kill):
        parent = self.pick(number)
        path = self.folder / f"branch{len(self.commands)}"
        steps = Checkpoints(parent / "checkpoints").paths()
        # A checkpoint at an epoch's last step may be from before or after its evaluation.
        steps = [step for step in steps if step % STEPS_AN_EPOCH]
        if steps:
            source = f"--resume_from={parent}/checkpoints/step-{steps[-1]:09d}.safetensors"
            flags = [source, f"--config.optim.lr={rate}", "--config.train.epochs=5"]
            self.commands[path] = flags
            self.lineages[path] = (*self.lineages[parent], (rate, steps[-1]))
            self.check(path, self.command(path, *flags, kill=kill))

    @rule(number=st.integers(0, 3))
    def score(self, number):
        path = self.pick(number)
        if self.command(path, "--mode=eval") == 0 and self.expected(path):
            assert read_json(path / "eval.json")["metrics"] == self.expected(path)[1]

    @rule(number=st.integers(0, 3), name=st.sampled_from(FILES))
    def delete(self, number, name):
        path = self.pick(number) / name
        if name == "checkpoints/newest":
            path = max(path.parent.glob("step-*"), default=path)
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@pytest.mark.parametrize("number", quick_first(0, 1))
def test_histories(number):
    options = settings(
        max_examples=int(os.environ.get("HISTORIES", "12")),
        stateful_step_count=12,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    Histories.results = 0
    with torch.random.fork_rng():
        run_state_machine_as_test(seed(number)(Histories), settings=options)
    assert Histories.results >= 5
