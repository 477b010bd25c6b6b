"""Every smoke config computes the same on 1, 2 and 3 processes."""

import pytest
import torch

from core.data import training_batches
from core.distributed.group import node_leader_first
from core.inference import Runner
from core.launch.config_files import load_config
from core.storage.checkpoints import Checkpoints
from core.testing import assert_identical
from core.train import evaluate, inference_variables, init_state, make_gradient_fn
from tests.helpers import double, quick_first, read_json, vector
from tests.processes import results, run_command
from tests.projects.registry import PROJECTS, smoke_pairs
from tests.runs import last_step, rows

# Of 3 processes, 7 examples fill the shards unevenly and 4 leave one empty; 1 leaves one of 2 empty.
UPDATES = {"even": [6], "uneven": [7], "an empty rank": [4], "accumulated": [7, 4, 1]}


def gently(name, config):
    """At a smoke config's own rate, a difference in rounding can triple with each step."""
    rate = load_config(PROJECTS[name], config).optim.lr / 4
    # CIFP's margin jumps where a negative cosine passes the positive one, which rounding can decide.
    smooth_loss = ["--config.head.cifp=false"] if name == "invreg" else []
    return name, f"--config={config}", f"--config.optim.lr={rate}", *smooth_loss


@pytest.fixture(scope="module", params=smoke_pairs())
def alone(request, tmp_path_factory):
    """A run on one process: (project, config, workdir). Its last state has every phase behind it."""
    workdir = tmp_path_factory.mktemp("alone")
    run_command(1, *gently(*request.param), f"--workdir={workdir}")
    return *request.param, workdir


def gradients_and_metrics(name, config, workdir):
    config = load_config(PROJECTS[name], config)
    with node_leader_first():
        data = PROJECTS[name].load_data(config, None)
    task = PROJECTS[name].build(config, data.spec)
    state = Checkpoints(workdir / "checkpoints").newest().restore(init_state(task))
    metrics = evaluate(task, Runner(task.model, inference_variables(task, state), 7), data, data.reported)

    def shard(size):
        order = {"seed": 0, "epoch": 0, "numbers": range(1), "batches_per_epoch": 1}
        return next(training_batches(data.splits["train"], size, **order))

    gradient = make_gradient_fn(task)
    updates = {label: sizes for label, sizes in UPDATES.items() if len(sizes) == 1 or not task.whole_batches}
    found = {label: gradient(double(state), [*map(shard, sizes)]) for label, sizes in updates.items()}
    return {label: vars(result) for label, result in found.items()}, metrics


@pytest.mark.parametrize("size", quick_first(3, 2))
def test_gradients_and_metrics(alone, size):
    [(expected, expected_metrics)] = results(1, gradients_and_metrics, *alone)
    ranks = results(size, gradients_and_metrics, *alone)
    for label, reference in expected.items():
        found = ranks[0][0][label]
        assert vector(reference["grads"]).norm() > 0
        for part in ("grads", "buffers"):
            if reference[part]:
                ours = vector(found[part])
                theirs = vector(reference[part])
                assert (ours - theirs).norm() <= 1e-8 * theirs.norm(), (size, label, part)
            for other, _ in ranks[1:]:
                assert_identical(other[label][part], found[part], "The ranks differ")
        torch.testing.assert_close(found["terms"], reference["terms"], rtol=1e-8, atol=1e-12)
    for _, metrics in ranks:
        # Evaluation is in float32, whose rounding depends on a batch's size.
        assert metrics == pytest.approx(expected_metrics, rel=1e-5, abs=1e-6)


@pytest.mark.thorough
def test_a_run_moves_from_two_processes_to_three_and_is_scored_on_one(alone, tmp_path):
    name, config, expected = alone
    stop = f"--config.train.stop_at_step={last_step(expected) // 2 + 1}"
    run_command(2, *gently(name, config), f"--workdir={tmp_path}", stop)
    run_command(3, name, f"--workdir={tmp_path}")
    losses = [[row["train/loss"] for row in rows(path)] for path in (tmp_path, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    run_command(1, name, f"--workdir={tmp_path}", "--mode=eval")
    logged, scored = (read_json(tmp_path / file)["metrics"] for file in ("summary.json", "eval.json"))
    assert scored == pytest.approx(logged, rel=1e-5, abs=1e-6)
