"""Every pair of features agrees with a plain run, or is refused clearly.

Freezing, clipping and EMA change what a run computes, so the plain run has them too: it is a module with
`torch.optim`. The other features must change nothing but rounding.
"""

import itertools
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

from core import distributed, optim, rng
from core.launch import main
from core.launch.modes.sweep.stacking import StackedStep, program_of
from core.model import materialize
from core.storage.checkpoints import Checkpoints
from core.task import Average
from core.testing import assert_identical
from core.train import init_state, make_train_step
from projects.classification.main import PROJECT
from tests.helpers import relative_error, toy_task, vector
from tests.processes import results

FEATURES = {
    "accumulation": {},
    "ema": {"average": Average(0.5)},
    "freezing": {"freeze": ("blocks.0.*",), "freeze_statistics": True},
    "clipping": {"clip_norm": 0.2},
    "bfloat16": {"precision": "bfloat16"},
    "float16": {"precision": "float16"},
    "recompute": {"recompute": True},
    "compile": {"compile": True},
    "two processes": {"sync_bn": True},
    "vmap": {},
    "resume": {},
}
PAIRS = [pair for pair in itertools.combinations(FEATURES, 2) if pair != ("bfloat16", "float16")]
SHARED = [pair for pair in PAIRS if "two processes" in pair and "vmap" not in pair]
ALONE = [pair for pair in PAIRS if "two processes" not in pair and pair != ("recompute", "vmap")]
STEPS = 4
SIZE = 16
# Half precision keeps 8 and 11 bits, and the error is of how far the weights have moved.
TOLERANCES = {"bfloat16": 0.05, "float16": 0.005}


def task_with(features):
    settings = {key: value for feature in features for key, value in FEATURES[feature].items()}
    return toy_task(norm=True, optimizer=optim.sgd(0.1, momentum=0.9, weight_decay=0.01), **settings)


def micro_batches(task, number, features):
    return [task.example(rng.key(number, part), SIZE) for part in range(1 + ("accumulation" in features))]


def make_step(task, features):
    if "vmap" not in features:
        # Tracing the backward pass too takes three times as long, and only some features reach it.
        reaches_backward = {"bfloat16", "float16", "recompute", "two processes"} & set(features)
        return make_train_step(task, backend="aot_eager" if reaches_backward else "eager")
    stacked = StackedStep(task)
    other = init_state(task, seed=1)
    return lambda state, batches: stacked([other, state], [batches] * 2)[1]


def train_here(features):
    torch.compiler.reset()
    task = task_with(features)
    state = init_state(task)
    step = make_step(task, features)
    if state["loss_scale"]:
        state["loss_scale"]["scale"] = torch.tensor(256.0)  # Or the first steps would go to finding it.
    rows = distributed.own_rows(SIZE // distributed.world_size(), "cpu")
    for number in range(STEPS):
        if "resume" in features and number == STEPS // 2:
            task = task_with(features)
            state = through_a_file(state, init_state(task))
            step = make_step(task, features)
        batches = [
            {name: x[rows] for name, x in batch.items()} for batch in micro_batches(task, number, features)
        ]
        state, _ = step(state, batches)
    return state


def through_a_file(state, like):
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder))
        checkpoints.save(state, {})
        checkpoints.wait()
        return checkpoints.newest().restore(like)


def train_in_torch(features):
    task = task_with([])
    module = materialize(task.model, init_state(task)).train()
    if "freezing" in features:
        module.blocks[0].requires_grad_(False).eval()
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    average = {name: x.clone() for name, x in module.state_dict().items()}
    for number in range(STEPS):
        optimizer.zero_grad()
        batches = micro_batches(task, number, features)
        for batch in batches:
            (nn.functional.cross_entropy(module(batch["x"]), batch["y"]) / len(batches)).backward()
        if "clipping" in features:
            assert nn.utils.clip_grad_norm_(module.parameters(), 0.2) > 0.2
        optimizer.step()
        average = {name: (x + module.state_dict()[name]) / 2 for name, x in average.items()}
    return module.state_dict(), average


def assert_agrees(state, features):
    start = init_state(task_with([]))
    expected, average = train_in_torch(features)
    tolerance = max(TOLERANCES.get(feature, 1e-4) for feature in features)
    compared = [(state, expected)] + [(state["ema"], average)] * ("ema" in features)
    for (ours, theirs), part in itertools.product(compared, ("params", "buffers")):
        names = [name for name, x in ours[part].items() if x.is_floating_point()]
        moves = [
            vector({name: side[name] - start[part][name] for name in names}) for side in (ours[part], theirs)
        ]
        assert relative_error(*moves) < tolerance, (features, part)
    assert [x for x in state["buffers"].values() if x.ndim == 0] == [
        x for x in expected.values() if x.ndim == 0
    ]


def checked(features):
    state = train_here(features)
    assert_agrees(state, features)
    if "resume" in features:
        assert_identical(state, train_here([feature for feature in features if feature != "resume"]))
    return state


@pytest.mark.parametrize("pair", ALONE, ids="+".join)
def test_a_pair_agrees_with_plain_torch(pair):
    checked(pair)


def all_shared():
    return {"+".join(pair): checked(pair) for pair in SHARED}


@pytest.mark.thorough
def test_each_feature_on_two_processes_agrees_with_plain_torch():
    assert_identical(*results(2, all_shared), "The processes differ")


def test_recomputation_is_not_vmapped():
    task = task_with(["recompute"])
    with pytest.raises(ValueError, match="recomputes"):
        program_of(task, init_state(task), task.example_batch())


def test_a_sweep_is_not_vmapped_over_processes(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main.run(PROJECT, ["--mode=sweep", "--sweep=seed=0,1", "--vmap=on"]) == 2
    assert "runs in one process" in capsys.readouterr().err
