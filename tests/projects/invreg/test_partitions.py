"""Partition learning: its pairs, what it finds, and its place in a run."""

import os
import signal
import statistics

import numpy as np
import pytest
import scipy.spatial
import torch

from core import rng, testing
from core.data import training_batches
from core.launch.modes.train.recorder import Recorder
from projects.invreg import configs
from projects.invreg.main import PROJECT
from projects.invreg.task import partitions, spread
from tests.helpers import quick_first
from tests.processes import Ranks, command, run_command
from tests.runs import assert_same_run, final_state, rows

CONFIG = configs.defaults(model={"embedding_size": 128})


def test_an_epoch_shows_every_row_and_pairs_it_anew_within_its_identity():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 3, 4, 6], [1, 2, 5, 12, 9]))
    source = partitions.Partners(np.arange(len(labels))[:, None], labels)
    pairings = []
    for epoch in range(2):
        [batch] = training_batches(
            source, 99, seed=0, epoch=epoch, numbers=range(epoch, epoch + 1), batches_per_epoch=1
        )
        pairs = batch["features"][:, :, 0].numpy()
        assert (labels[pairs] == batch["label"].numpy()[:, None]).all()
        assert ((pairs[:, 0] != pairs[:, 1]) == batch["paired"].numpy()).all()
        assert set(pairs.flat) == set(range(len(labels)))
        pairings.append({frozenset(pair) for pair in pairs})
    assert pairings[0] != pairings[1]


def agreement(seed, scratch, width=128):
    """Synthetic features of 200 identities × 10 images: a group's direction + an identity's + noise."""
    labels = np.arange(2000) // 10
    groups = torch.arange(200) % 2
    group, person, noise = (rng.normal(rng.key(seed, count), (count, width)) for count in (2, 200, 2000))
    features = ((group[groups] + person)[labels] + noise).numpy()
    logits = partitions.learn_partition(
        CONFIG, features, labels, (200, 2), key=rng.key(seed), scratch=scratch, device=torch.device("cpu")
    )
    matches = float((logits.argmax(1) == groups).float().mean())
    return max(matches, 1 - matches)


def test_two_planted_groups_are_recovered(tmp_path):
    assert statistics.median(agreement(seed, tmp_path) for seed in range(3)) >= 0.9


def test_a_spread_is_the_mean_over_pairs_whatever_their_number(monkeypatch):
    monkeypatch.setattr(spread, "_ROWS_AT_ONCE", 4)
    generator = np.random.default_rng(0)
    labels = generator.permutation(np.repeat([0, 1, 3, 4], [11, 1, 2, 5]))
    embeddings = generator.normal(size=(len(labels), 3)).astype(np.float32)
    expected = [np.nan] * 5
    for identity in (0, 3, 4):
        expected[identity] = scipy.spatial.distance.pdist(embeddings[labels == identity], "cosine").mean()
    np.testing.assert_allclose(spread.spreads(embeddings, labels, 5), expected, rtol=1e-6)


def test_the_partition_by_spread_follows_the_noise_and_not_the_number_of_images():
    generator = np.random.default_rng(0)
    is_noisy = np.arange(200) % 5 == 0
    labels = np.repeat(np.arange(200), np.tile([2, 3, 40, 1], 50))
    noise = np.where(is_noisy, 1.0, 0.3)[labels, None] * generator.normal(size=(len(labels), 128))
    embeddings = generator.normal(size=(200, 128))[labels] + noise
    # One image has no spread, and joins the majority.
    assert (spread.spread_partition(embeddings, labels, 200) == is_noisy & (np.arange(200) % 4 != 3)).all()


def test_a_run_finds_one_partition_by_spread_on_any_number_of_processes(tmp_path):
    found = []
    for size in (1, 2):
        flags = ["--config=smoke", "--config.partition.method=spread", "--config.train.stop_at_step=8"]
        run_command(size, "invreg", *flags, f"--workdir={tmp_path / str(size)}")
        found.append(final_state(tmp_path / str(size))["extras/partitions"][0])
    assert found[0].equal(found[1]) and found[0].argmax(1).unique().tolist() == [0, 1]


def test_a_batch_too_large_to_learn_from_is_warned_of(cli):
    flags = ("--config=smoke", "--config.partition.batch_size=2048", "--config.train.stop_at_step=7")
    assert "too few updates" in cli(PROJECT, *flags).err


def test_a_weight_of_zero_is_the_baseline(cli, trained, tmp_path):
    flags = ("--config=smoke", "--config.penalty.weight=0", "--config.train.stop_at_step=7")
    assert "partition" not in cli(PROJECT, *flags, "--workdir=off").err
    off = rows(tmp_path / "off")
    on = rows(trained)
    assert [row["train/loss"] for row in off[:6]] == [row["train/loss"] for row in on[:6]]
    assert [row["train/penalty"] > 0 for row in on] == [False] * 6 + [True] * 18
    last = on[-1]
    assert last["train/penalty_weight"] == pytest.approx(0.05 * 1.09**-2)
    weighted_penalty = last["train/penalty_weight"] * last["train/penalty"]
    assert last["train/loss"] == pytest.approx(last["train/cross_entropy"] + weighted_penalty)
    assert final_state(trained)["extras/active"].all()


def signalled(number, moment, *arguments):
    """Sends itself a signal during the second stage of partition learning, or the step after the hook."""

    record_step = Recorder.on_step

    def during_the_second_stage(self, state, *args):
        if self.name == "Partition":
            os.kill(os.getpid(), number)

    def after_the_last_hook(self, state, *args):
        if state["extras"]["active"].all():
            os.kill(os.getpid(), number)
        else:
            record_step(self, state, *args)

    if moment == "during":
        partitions._LossLog.on_step = during_the_second_stage
    else:
        Recorder.on_step = after_the_last_hook
    command("invreg", *arguments)


@pytest.mark.parametrize("processes", quick_first(1, 2))
@pytest.mark.thorough
def test_kills_during_and_after_partition_learning(tmp_path, processes):
    run_command(processes, "invreg", "--config=smoke", f"--workdir={tmp_path / 'whole'}")
    arguments = ("--config=smoke", f"--workdir={tmp_path / 'run'}")
    for number, moment, code in (
        (signal.SIGKILL, "during", -9),
        (signal.SIGTERM, "during", 143),
        (signal.SIGKILL, "after", -9),
    ):
        with Ranks(processes, signalled, number, moment, *arguments) as ranks:
            assert ranks.codes()[0] == code, ranks.output()
    run_command(processes, "invreg", *arguments)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert not (tmp_path / "run/scratch").exists()


def test_neither_stage_waits_for_the_device():
    testing.check_no_host_sync(partitions.projection_task(CONFIG, 40, 16))
    testing.check_no_host_sync(partitions.partition_task(CONFIG, (10, 2), 40, 16))
