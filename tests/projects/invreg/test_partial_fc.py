"""The sharded and the sampled head, beside the whole one."""

import math
import os
import signal
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy, normalize

from core import distributed, rng, tree
from core.distributed.shards import Cut, gather_on_main
from core.launch.config_files import load_config
from core.storage import read_checkpoint
from core.testing import check_no_host_sync, check_purity
from core.train import init_state, make_train_step
from projects.invreg.main import PROJECT
from projects.invreg.model import partial_fc
from tests.helpers import double, quick_first, read_json, relative_error, vector
from tests.processes import Ranks, command, results, run_command
from tests.runs import assert_same_run, rows

KERNEL = partial_fc.KERNEL


class Sizes(NamedTuple):
    identities: int
    rate: float
    batch: int


WHOLE = Sizes(23, 1.0, 7)
SHARDS_OF_ONE = Sizes(4, 1.0, 4)
SAMPLED = Sizes(50, 0.3, 7)
EMPTY_SHARD = Sizes(50, 0.01, 2)  # A sample of two leaves a shard without any identity.
CASES = [
    # The margin, whether CIFP is on, the penalty, and the sizes.
    ("arcface", False, "grad", WHOLE),
    ("arcface", True, "grad", WHOLE),
    ("arcface", True, "grad", SHARDS_OF_ONE),
    ("arcface", True, "grad", SAMPLED),
    ("arcface", True, "grad", EMPTY_SHARD),
    ("arcface", False, "var", SAMPLED),
    ("arcface", True, "var", EMPTY_SHARD),
    ("cosface", False, "grad", WHOLE),
    ("cosface", True, "grad", SHARDS_OF_ONE),
    ("cosface", False, "var", SAMPLED),
    ("cosface", True, "var", EMPTY_SHARD),
]


def task_of(identities, rate, size, penalty="grad", **head):
    config = load_config(PROJECT, "smoke")
    config.train.batch_size = size
    config.penalty.weight = 5.0
    config.train.clip_norm = 0.5
    config.penalty.type = penalty
    config.head.update(sample_rate=rate, **head)
    return PROJECT.build(config, {"identities": identities})


def stepped(margin, cifp, penalty, sizes):
    """The weights, their momentum and the metrics after three steps on this process's rows."""
    identities, rate, size = sizes
    sharded = distributed.world_size() > 1
    task = task_of(identities, rate, size, margin_type=margin, cifp=cifp, penalty=penalty, sharded=sharded)
    state = double(init_state(task))
    step = make_train_step(task, donate=sharded)
    state["extras"] = {
        "partitions": rng.normal(rng.key(0), (2, identities, 2)),
        "active": torch.ones(2).bool(),
    }
    own = distributed.own_rows(math.ceil(size / distributed.world_size()), "cpu")
    for number in range(3):
        batch = {name: x[own % size] for name, x in task.example_batch(number).items()}
        state, metrics = step(state, batch | {"weight": (own < size).float()})
    found = {"params": state["params"], "velocity": state["opt"]["momentum"]["velocity"]}
    if sharded:
        for tensors in found.values():
            assert tensors[KERNEL].shape[1] == len(distributed.own_range(identities))
            tensors[KERNEL] = gather_on_main(tensors[KERNEL], Cut(1, identities))
    return found, metrics


def all_stepped():
    return [stepped(*case) for case in CASES]


@pytest.mark.parametrize("size", quick_first(3, 2))
@pytest.mark.thorough
def test_a_sharded_head_takes_the_steps_of_the_whole_one(size):
    for case, (ours, our_metrics) in zip(CASES, results(size, all_stepped)[0], strict=True):
        expected, metrics = stepped(*case)
        for part in expected:
            assert relative_error(vector(ours[part]), vector(expected[part])) < 1e-8, case
            assert relative_error(ours[part][KERNEL], expected[part][KERNEL]) < 1e-8, case
        torch.testing.assert_close(our_metrics, metrics, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("shape", [(7, 29), (3, 5), (4, 64)])
def test_a_part_is_drawn_as_the_whole_would_be(monkeypatch, shape):
    monkeypatch.setattr(partial_fc, "_DRAWN_AT_ONCE", 32)
    with rng.seeded(rng.key(0)):
        whole = torch.empty(shape).normal_(0, 0.01)
    with rng.seeded(rng.key(0)):
        assert torch.equal(partial_fc.initial_part(torch.Size(shape), range(2, 5)), whole[:, 2:5])


def test_a_step_has_the_batchs_identities_and_leaves_the_unsampled_alone():
    task = task_of(200, 0.1, 6, cifp=False)
    touched = []
    state = init_state(task)
    step = make_train_step(task)
    for number in range(30):
        before = state
        batch = task.example_batch(number)
        state, _ = step(state, batch)
        new = tree.flatten(state)
        old = tree.flatten(before)
        moved = (new[f"params/{KERNEL}"] != old[f"params/{KERNEL}"]).any(0)
        sampled = (new[f"opt/momentum/velocity/{KERNEL}"] != old[f"opt/momentum/velocity/{KERNEL}"]).any(0)
        assert sampled.sum() == 20 and sampled[batch["label"]].all()
        assert not moved[~sampled].any()
        touched.append(sampled)
    # Each is missed 30 times with probability 0.9³⁰, which is 4%.
    assert 180 <= torch.stack(touched).any(0).sum() < 200
    check_purity(task)
    check_no_host_sync(task)


def test_a_sampled_loss_is_the_softmax_over_the_sample():
    task = task_of(200, 0.1, 6, cifp=False, margin_type="cosface")
    head = task.model().head.double()
    labels = task.example_batch()["label"]
    sample = task.sampled[0].choose(rng.key(0), [{"label": labels, "weight": torch.ones(6)}])
    embeddings = rng.normal(rng.key(1), (6, 16)).double()
    whole = head.kernel.detach()
    head.kernel = torch.nn.Parameter(whole[:, sample])
    found = partial_fc.scores(head, embeddings, labels, torch.ones(6), sample)
    cosines = normalize(embeddings) @ normalize(whole, dim=0) - 0.2 * torch.eye(200)[labels].double()
    logits = torch.where(torch.isin(torch.arange(200), sample), 16 * cosines, -torch.inf)
    torch.testing.assert_close(found.loss, cross_entropy(logits, labels, reduction="none"))


def test_a_sample_of_everyone_is_the_full_head():
    def state_after_a_step(rate):
        task = task_of(6, rate, 6)
        state, _ = make_train_step(task)(double(init_state(task)), task.example_batch())
        return state

    # A sample is never smaller than the batch, which here is as large as the head.
    torch.testing.assert_close(state_after_a_step(0.5), state_after_a_step(1.0), rtol=1e-12, atol=1e-14)


SHARDED = (
    "--config=smoke",
    "--config.head.sharded",
    "--config.train.shard_optimizer",
    "--config.head.sample_rate=0.5",
    "--config.train.batch_size=4",
    "--config.train.steps=14",
    "--config.data.limit=16",
)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("whole")
    run_command(2, "invreg", *SHARDED, f"--workdir={workdir}")
    return workdir


def killed_in_a_save(rank, file, *arguments):
    """At step 8, that rank dies half way through its part, or rank 0 through the file that names them."""
    save_file = safetensors.torch.save_file

    def write_half(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if distributed.rank() == rank and file in path.name and "-000000008" in str(path):
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    safetensors.torch.save_file = write_half
    command("invreg", *arguments)


def test_kills_during_a_sharded_save(whole, tmp_path):
    for rank, file in ((1, "rank"), (0, "rank"), (0, "step")):
        with Ranks(2, killed_in_a_save, rank, file, *SHARDED, f"--workdir={tmp_path}") as ranks:
            assert ranks.codes()[rank] == -signal.SIGKILL, ranks.output(rank)
        assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-000000004.safetensors"]
    run_command(2, "invreg", f"--workdir={tmp_path}")
    assert_same_run(tmp_path, whole)
    assert len(list(tmp_path.glob("checkpoints/parts-*"))) == 3 and not list(tmp_path.rglob("*.partial"))


OFF = ("--noconfig.head.sharded", "--noconfig.train.shard_optimizer")
# Each leg is a number of processes, the step at which it stops, and its flags.
FEW_LEGS = ((2, 5, ()), (1, 9, OFF))
MANY_LEGS = ((2, 3, ()), (3, 5, ()), (2, 7, OFF), (3, 9, ()), (1, 11, ()), (2, 13, OFF[:1]))


@pytest.mark.parametrize("legs", quick_first(FEW_LEGS, MANY_LEGS))
def test_a_run_moves_between_process_counts_and_in_and_out_of_sharding(whole, tmp_path, legs):
    run = tmp_path / "run"
    branch = tmp_path / "branch"
    for size, stop, flags in legs:
        run_command(
            size, "invreg", *SHARDED, *flags, f"--config.train.stop_at_step={stop}", f"--workdir={run}"
        )
    run_command(3, "invreg", f"--resume_from={run}", f"--workdir={branch}", "--config.head.sharded")
    losses = [row["train/loss"] for row in rows(run) + rows(branch)]
    assert losses == pytest.approx([row["train/loss"] for row in rows(whole)], rel=2e-3)
    assert not list(branch.glob("parts-*"))
    weights = load_file(branch / "last.safetensors")
    state = read_checkpoint(max(branch.glob("checkpoints/step-*"))).tensors
    assert torch.equal(weights[KERNEL], state[f"params/{KERNEL}"])
    assert relative_error(weights[KERNEL], load_file(whole / "last.safetensors")[KERNEL]) < 1e-2
    run_command(2, "invreg", f"--workdir={branch}", "--mode=eval")
    scored, logged = (read_json(branch / name)["metrics"] for name in ("eval.json", "summary.json"))
    assert scored == pytest.approx(logged, rel=1e-5)


def test_a_checkpoint_that_has_lost_a_part_is_passed_over(cli, tmp_path):
    run_command(2, "invreg", *SHARDED, "--config.train.stop_at_step=5", f"--workdir={tmp_path}")
    next(tmp_path.glob("checkpoints/parts-000000005-*/rank-00001.safetensors")).unlink()
    log = cli(PROJECT, "--workdir=.", "--config.train.stop_at_step=6").err
    assert "Falling back" in log and "at step 4" in log
