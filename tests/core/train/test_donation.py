"""A step that reuses the old state's memory, and the fused kernels that it does so with."""

import functools
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from core import optim, rng, tree
from core.optim import Clock, fused, schedules
from core.state import replace
from core.storage import tensor_files
from core.storage.checkpoints import Checkpoints
from core.task import Average
from core.testing import assert_identical
from core.train import Observer, fit, init_state, make_train_step
from tests.helpers import double, toy_data, toy_task
from tests.projects.registry import SMOKES, smoke_task

HEAD = optim.matching("head.*")
RATE = schedules.cosine(5, "step")
OPTIMIZERS = {
    "plain": optim.sgd(0.1),
    "nesterov": optim.sgd(
        0.1,
        RATE,
        momentum=0.9,
        momentum_schedule=schedules.warmup(2, "step"),
        nesterov=True,
        weight_decay=0.1,
        decayed=optim.kernels,
    ),
    "adam": optim.adam(0.01, RATE, weight_decay=0.1),
    "layer decay": optim.chain(
        optim.adamw(0.01, decayed=HEAD), optim.scale_by_name(optim.layer_decay([["stem.*"]], 0.5))
    ),
    "groups": optim.partition(
        {"a": (HEAD, optim.adamw(0.01)), "b": (optim.other_than(HEAD), optim.sgd(0.1, momentum=0.5))}
    ),
}


def cloned(state):
    return tree.map_leaves(torch.clone, state)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_fused_kernels_compute_what_the_transforms_say(name):
    optimizer = OPTIMIZERS[name]
    start = double(init_state(toy_task()))["params"]
    sides = [(start, optimizer.init(start))] * 2
    assert fused.Fused(optimizer).takes(sides[0][1], start)
    ways = (fused.Fused(optimizer).apply, functools.partial(optim.apply_gradients, optimizer))
    for step in range(4):
        grads = {key: rng.normal(rng.key(step, key), x.shape).double() for key, x in start.items()}
        sides = [
            apply(dict(grads), state, params, Clock.at(step, 1))
            for apply, (params, state) in zip(ways, sides, strict=True)
        ]
    torch.testing.assert_close(*sides, rtol=1e-12, atol=1e-14)


def test_a_transform_of_ones_own_is_not_taken_for_a_fused_one():
    sgd = optim.sgd(0.1)
    params = {"w": torch.ones(2)}
    for other in (
        sgd._replace(update=lambda *args: sgd.update(*args)),
        optim.chain(sgd, optim.add_weight_decay(0.1)),
    ):
        assert not fused.Fused(other).takes(other.init(params), params)


@pytest.mark.parametrize("name", [*OPTIMIZERS, "lion", *(f"{a}-{b}" for a, b in SMOKES)])
def test_donating_gives_the_same_bits_in_the_same_memory(name):
    if "-" in name:
        task = smoke_task(*name.split("-"))
    else:
        optimizer = OPTIMIZERS.get(name, optim.lion(0.01))
        task = toy_task(norm=True, dropout=0.2, optimizer=optimizer, average=Average(0.9), clip_norm=0.5)
    kept = init_state(task)
    given = init_state(task)
    pure = make_train_step(task)
    donating = make_train_step(task, donate=True)
    addresses = [x.data_ptr() for x in (*given["params"].values(), *given["ema"]["params"].values())]
    for number in range(3):
        batch = task.example_batch(number)
        if number == 1:  # This update is withheld.
            batch["weight"] = batch["weight"] / 0
        kept, expected = pure(kept, batch)
        given, found = donating(given, batch)
        assert_identical(given, kept)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    now = [x.data_ptr() for x in (*given["params"].values(), *given["ema"]["params"].values())]
    assert given["skipped"] == 1 and (now == addresses or name == "lion")


def test_fit_leaves_alone_what_its_caller_and_its_hook_hold():
    held = []

    def hook(state, end):
        held.append((state, cloned(state)))
        return replace(state, extras={"anchor": state["params"]["head.weight"]})

    task = toy_task(
        norm=True, average=Average(0.5), after_epoch=hook, extras=lambda key: {"anchor": torch.zeros(3, 8)}
    )
    start = init_state(task)
    donated = fit(task, start, toy_data())
    assert_identical(start, init_state(task))
    for state, copy in held:
        assert_identical(state, copy)
    assert_identical(donated, fit(task, start, toy_data(), observer=Observer()))


def test_a_checkpoint_is_of_the_state_as_it_was(tmp_path, monkeypatch):
    stepped = threading.Event()
    write = tensor_files.write
    monkeypatch.setattr(tensor_files, "write", lambda *args: stepped.wait(60) and write(*args))
    task = toy_task()
    checkpoints = Checkpoints(tmp_path)
    state = init_state(task)
    checkpoints.save(state, {})
    make_train_step(task, donate=True)(state, task.example_batch())
    stepped.set()
    checkpoints.wait()
    assert not torch.equal(state["params"]["head.bias"], init_state(task)["params"]["head.bias"])
    assert_identical(checkpoints.newest().restore(state), init_state(task))


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(seed=st.integers(0, 2**40), probability=st.floats(0, 1), high=st.integers(1, 10**6))
def test_draws_that_are_hashed_together_are_the_usual_ones(seed, probability, high):
    keys = rng.key(seed, torch.arange(200))
    draws = rng.Draws(keys, ["a", "b"])
    assert torch.equal(draws.bernoulli("a", probability), rng.bernoulli(rng.fold(keys, "a"), probability))
    assert torch.equal(draws.randint("b", high), rng.randint(rng.fold(keys, "b"), high, (2,))[:, 0])


def test_a_schedule_that_writes_to_its_value_leaves_the_base_rate_alone():
    def halved(value, clock):
        value *= 0.5
        return value

    task = toy_task(optimizer=optim.adamw(0.1, halved))
    state = fit(task, init_state(task), toy_data(), stop_at_step=3)
    assert state["opt"]["rate"]["current"] == 0.05 and state["opt"]["rate"]["hyper"]["lr"] == 0.1
