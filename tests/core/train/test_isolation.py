"""Nothing outside the state reaches a run, and nothing in a run depends on how its parts are spelt."""

import concurrent.futures
import contextlib
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import nn

from core import metrics, optim, rng, runs, testing, tree
from core.errors import UnsupportedModule
from core.optim import Transform, schedules
from core.storage.checkpoints import Checkpoints
from core.task import Average, Best, Recipe
from core.testing import assert_identical
from core.train import Plateau, fit, init_state, make_per_example_fn, make_train_step
from tests import toy_project
from tests.core.model import zoo
from tests.helpers import ToyNet, double, read_json, toy_data, toy_loss, toy_task
from tests.processes import results
from tests.runs import assert_same_run, rows


@pytest.mark.parametrize("names", [("x", "y"), None])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_loop_by_hand_never_repeats_a_key(names, micro_batches):
    seen = []

    def loss(model, batch, context):
        seen.extend(context.keys.tolist())
        return toy_loss(model, batch, context)

    task = toy_task(loss=loss, examples=1000)
    state = init_state(task)
    step = make_train_step(task)
    for number in range(10):
        batches = [task.example_batch(micro_batches * number + part) for part in range(micro_batches)]
        state, _ = step(state, [{name: batch[name] for name in names or batch} for batch in batches])
    assert len(set(seen)) == len(seen) == 40 * micro_batches


def draws():
    return float(torch.rand(())) + random.random() + np.random.rand()


def generators():
    return torch.get_rng_state().tolist(), rng.library_states()


def test_an_evaluator_a_hook_and_the_extras_may_draw():
    plateau = Plateau(0.5, 0, metric="val/noise")

    def hook(state, end):
        state = plateau.after_epoch(state, end)
        return tree.with_leaves(state, {"extras/own": state["extras"]["own"] + draws()})

    task = toy_task(
        epochs=6,
        evaluate=lambda *_: {"noise": draws()},
        after_epoch=hook,
        extras=lambda key: plateau.extras(key) | {"own": torch.tensor(draws())},
    )
    before = generators()
    first = fit(task, init_state(task), toy_data(val=3))
    assert generators() == before
    draws()
    assert_identical(
        fit(task, fit(task, init_state(task), toy_data(val=3), stop_at_step=8), toy_data(val=3)), first
    )


def test_steps_in_several_threads_take_turns():
    def trained(seed):
        task = toy_task(
            dropout=0.5, loss=lambda model, batch, _: toy_loss(lambda x: model(x) * draws(), batch, _)
        )
        state = init_state(task, seed % 2)
        step = make_train_step(task)
        for _ in range(30):
            state, _ = step(state, task.example_batch())
        return state

    expected = [trained(0), trained(1)]
    before = generators()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for seed, state in enumerate(pool.map(trained, range(4))):
            assert_identical(state, expected[seed % 2])
    assert generators() == before


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
        assert read() == value
    finally:
        write(before)


SURROUNDINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float64": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "meta": lambda: torch.device("meta"),
    "products": lambda: setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
}


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_the_callers_settings_do_not_reach_a_run(name, tmp_path):
    expected = runs.train(toy_project.PROJECT, "demo", tmp_path / "plain").evaluate()
    with SURROUNDINGS[name]():
        assert runs.train(toy_project.PROJECT, "demo", tmp_path / name).evaluate() == expected
    assert_same_run(tmp_path / name, tmp_path / "plain")


@pytest.mark.parametrize("name", sorted(SURROUNDINGS.keys() - {"products"}))
def test_the_callers_settings_do_not_reach_a_step(name):
    task = toy_task(norm=True, augment=lambda batch, _: batch | {"x": batch["x"] + torch.randn(4)})
    step = make_train_step(task)
    arguments = (init_state(task), task.example_batch())
    with SURROUNDINGS[name]():
        state, _ = step(*arguments)
    assert_identical(state, step(*arguments)[0])


@pytest.mark.parametrize("group", ["mask", "hyper", "missed", "rate", "state", "groups", "adam"])
def test_a_groups_name_means_nothing(group, tmp_path):
    def task_with(name, lr):
        head = optim.matching("head.*")
        groups = {name: (head, optim.adam(lr)), "rest": (optim.other_than(head), optim.adam(lr))}
        return toy_task(model=with_spare_layer, optimizer=optim.partition(groups))

    def with_spare_layer():
        model = ToyNet()
        model.spare = nn.Linear(2, 2)
        return model

    def branched(name):
        task = task_with(name, 0.1)
        checkpoints = Checkpoints(tmp_path / name)
        checkpoints.save(fit(task, init_state(task), toy_data(), stop_at_step=3), {})
        checkpoints.wait()
        task = task_with(name, 0.01)
        return fit(task, checkpoints.newest().restore(init_state(task), branch=True), toy_data())

    assert_identical(branched(group)["params"], branched("plain")["params"])
    task = dataclasses.replace(task_with(group, 0.1), model=ToyNet)
    start = init_state(task)
    fit(task, start, toy_data())
    assert_identical(start, init_state(task))


def with_config_recipe(**fields):
    def build(config, spec=None):
        optimizer = optim.sgd(0.1, schedules.cosine(config.train.epochs, "epoch"))
        task = toy_task(optimizer=optimizer, best=(Best("loss", higher_is_better=False),), **fields)
        return dataclasses.replace(task, recipe=Recipe.from_config(config, 22))

    return dataclasses.replace(toy_project.PROJECT, build=build)


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1), (2, 6)])
def test_a_branch_with_another_accumulation_ends_at_its_step(cli, tmp_path, before, after):
    project = with_config_recipe()
    flags = ("--config.train.steps=20", f"--config.train.accumulate={before}")
    cli(project, *flags, "--config.train.stop_at_step=9", "--workdir=first")
    branch = ("--resume_from=first", f"--config.train.accumulate={after}")
    cli(project, *branch, "--config.train.stop_at_step=0", "--workdir=whole")
    assert read_json(tmp_path / "whole/summary.json")["step"] == 20
    rates = [row["train/lr"] for row in rows(tmp_path / "whole") if "train/lr" in row]
    assert (
        len(rates) == 11
        and rates == sorted(rates, reverse=True)
        and 0.04 < rates[0] < 0.07
        and rates[-1] < 0.002
    )
    cli(project, *branch, "--config.train.stop_at_step=14", "--workdir=run")
    cli(project, "--workdir=run", "--config.train.stop_at_step=0")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("change", ["--config.eval.every_steps=1", "--config.eval.every=2"])
@pytest.mark.parametrize("reader", ["patience", "hook", "nobody"])
def test_evaluations_move_only_if_nothing_acts_on_them(cli, reader, change):
    project = with_config_recipe(after_epoch=(lambda state, end: state) if reader == "hook" else None)
    patience = f"--config.train.patience={3 * (reader == 'patience')}"
    cli(project, patience, "--config.train.stop_at_step=3", "--workdir=run")
    going_on = ("--workdir=run", "--config.train.stop_at_step=0")
    if reader == "nobody":
        cli(project, *going_on, change)
    else:
        assert reader in cli(project, *going_on, change, code=2).err
        cli(project, *going_on)


def example_loss(model, batch):
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def by_examples(parts):
    per_example = make_per_example_fn(parts.task, chunk_size=3)

    def step(state, batches):
        sums = tree.map_leaves(torch.zeros_like, state["params"])
        terms = {}
        for batch, _ in parts.prepare(state, batches):
            chunks = list(per_example(state, batch))
            grads = tree.map_leaves(lambda *each: torch.cat(each), *(grads for _, grads in chunks))
            sums = tree.add(sums, {name: torch.tensordot(batch["weight"], x, 1) for name, x in grads.items()})
            losses = torch.cat([losses for losses, _ in chunks])
            terms = metrics.add_terms(terms, {"loss": metrics.weighted(losses, batch["weight"])})
        found = parts.own_gradients(state, batches, sums, terms)
        return parts.finish(state, parts.update(state, found), found)

    return step


def trained_by(make_step):
    def loss(*args):
        assert make_step is None, "A spare backward pass."
        return toy_loss(*args)

    options = {"accumulate": 2, "clip_norm": 0.5, "average": Average(0.5), "batch_size": 5}
    optimizer = optim.sgd(0.1, schedules.cosine(2, "epoch"))
    task = toy_task(loss=loss, example_loss=example_loss, make_step=make_step, optimizer=optimizer, **options)
    return fit(task, double(init_state(task)), toy_data())


def test_ones_own_gradients_make_the_usual_update():
    for state in (trained_by(by_examples), *results(2, trained_by, by_examples)):
        torch.testing.assert_close(state, trained_by(None))


def test_per_example_gradients_have_dropout_in_a_step_and_on_request():
    task = toy_task(dropout=0.5, example_loss=example_loss)
    state = init_state(task)
    twins = {name: x[[0, 0]] for name, x in task.example_batch().items()}
    [(without, _)] = make_per_example_fn(task)(state, twins)
    with rng.seeded(rng.key(0)):
        [(with_masks, _)] = make_per_example_fn(task, training=True)(state, twins)
    assert without[0] == without[1] and with_masks[0] != with_masks[1]
    stepping = dataclasses.replace(task, make_step=by_examples)
    assert make_train_step(stepping)(state, twins)[1]["loss"] != pytest.approx(float(without[0]))
    testing.check_determinism(stepping)
    with pytest.raises(UnsupportedModule, match="mixes examples"):
        make_per_example_fn(toy_task(norm=True, example_loss=example_loss), training=True)(state, twins)


def test_a_transform_written_from_its_docstring():
    def init(params):
        return tree.map_leaves(torch.zeros_like, params)

    def update(grads, state, params, clock):
        velocity = {name: 0.9 * x + grads[name] for name, x in state.items()}
        return velocity, velocity

    own = optim.chain(Transform(init, update), optim.scale_by_rate(0.1))
    tasks = [toy_task(optimizer=each, clip_norm=0.5) for each in (own, optim.sgd(0.1, momentum=0.9))]
    torch.testing.assert_close(*(fit(task, init_state(task), toy_data())["params"] for task in tasks))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make_train_step(toy_task())({}, [torch.ones(2, 4), torch.ones(2)]), "dict of tensors"),
        (lambda: toy_task(optimizer=torch.optim.SGD(ToyNet().parameters())), "optim.adamw.*not SGD"),
        (lambda: toy_task(optimizer=torch.optim.Adam), "not Adam"),
        (lambda: optim.sgd(0.1, lambda step: 0.5**step), "base value and the clock"),
        (lambda: Average(0.9, lambda step: 1), "base value and the clock"),
        (lambda: init_state(toy_task(optimizer=Transform(lambda params: None, None))), "dict of tensors"),
    ],
)
def test_a_habit_from_torch_is_named(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()


def test_a_librarys_own_wait_does_not_fail_a_task(caplog):
    task = zoo.task_of(zoo.TRAINS["gpt2"])
    testing.check_task(task)
    assert "transformers" in caplog.text
    with pytest.raises(AssertionError, match="transformers"):
        testing.check_no_host_sync(task)
    with pytest.raises(AssertionError, match="test_isolation"):
        testing.check_task(
            toy_task(augment=lambda batch, _: batch | {"x": batch["x"] / batch["x"].max().item()})
        )
