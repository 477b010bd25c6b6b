"""The manual's four methods: beside plain torch, resumed, on several processes, and vmapped."""

import copy
import dataclasses
import re

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as binary
from torch.nn.functional import cross_entropy, normalize

from core import rng, testing
from core.data import ArraySource, Data
from core.model import materialize
from core.task import Recipe
from core.train import fit, init_state, make_gradient_fn, make_train_step
from core.train.objective import prepare
from tests import toy_project
from tests.conftest import ROOT
from tests.helpers import double, relative_error, toy_task, vector
from tests.processes import results
from tests.runs import assert_same_run, final_state, rows

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.DOTALL)
CODE = dict(zip(("muon", "moco", "sam", "gan"), BLOCKS, strict=True))
STEPS = 5


def task_of(name, **recipe):
    names = {}
    exec(CODE[name], names)
    return dataclasses.replace(names["task"], recipe=dataclasses.replace(names["task"].recipe, **recipe))


def data_of(task):
    columns = task.example(rng.key(1), task.recipe.examples)
    return Data({"train": ArraySource(**{name: x.numpy() for name, x in columns.items()})})


def muon_in_torch(model, batches, state):
    others = [param for param in model.parameters() if param is not model[2].weight]
    optimizers = [torch.optim.Muon([model[2].weight], 0.02), torch.optim.AdamW(others, 0.003)]
    for batch in batches:
        model.zero_grad()
        cross_entropy(model(batch["x"]), batch["label"]).backward()
        for optimizer in optimizers:
            optimizer.step()
    return {}


def moco_in_torch(model, batches, state):
    teacher = copy.deepcopy(model).requires_grad_(False)
    queue = state["extras"]["queue"]
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for batch in batches:
        queries = normalize(model(batch["first"]))
        keys = normalize(teacher(batch["second"]))
        logits = torch.cat([torch.einsum("nc,nc->n", queries, keys)[:, None], queries @ queue.T], 1) / 0.2
        optimizer.zero_grad()
        cross_entropy(logits, torch.zeros(len(keys), dtype=torch.long)).backward()
        optimizer.step()
        queue = torch.cat([keys, queue])[: len(queue)]
        for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
            slow.mul_(0.9).add_(fast.detach(), alpha=0.1)
    return {"queue": queue}


def sam_in_torch(model, batches, state):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        cross_entropy(model(batch["x"]), batch["label"]).backward()
        saved = copy.deepcopy(model.state_dict())
        norm = torch.cat([param.grad.flatten() for param in model.parameters()]).norm()
        for param in model.parameters():
            param.data += 0.05 * param.grad / norm
        optimizer.zero_grad()
        cross_entropy(model(batch["x"]), batch["label"]).backward()
        model.load_state_dict(saved)
        optimizer.step()
    return {}


def gan_in_torch(model, batches, state):
    judge = model.discriminator
    maker = model.generator
    of_judge = torch.optim.Adam(judge.parameters(), 0.004, betas=(0.5, 0.999))
    of_maker = torch.optim.Adam(maker.parameters(), 0.002, betas=(0.5, 0.999))
    for batch in batches:
        fake = maker(batch["noise"])
        true = torch.ones(len(batch["x"]), dtype=torch.float64)
        of_judge.zero_grad()
        (binary(judge(batch["x"]), true) + binary(judge(fake.detach()), 1 - true)).backward()
        of_judge.step()
        of_maker.zero_grad()
        binary(judge(fake), true).backward()
        of_maker.step()
    return {}


@pytest.mark.parametrize("name", CODE)
def test_a_method_takes_the_steps_of_plain_torch(name):
    task = task_of(name)
    start = state = double(init_state(task))
    step = make_train_step(task)
    seen = []
    for number in range(STEPS):
        seen.append(prepare(task, state, task.example_batch(number))[0])
        state, _ = step(state, task.example_batch(number))
    model = materialize(task.model, init_state(task)).double().train()
    extras = globals()[f"{name}_in_torch"](model, seen, start)
    ours = state["params"] | state["buffers"] | state["extras"]
    torch.testing.assert_close(ours, dict(model.state_dict()) | extras, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", CODE)
def test_an_example_is_short_public_and_sound(name):
    assert len(CODE[name].splitlines()) <= 60
    for module, imported in re.findall(r"from (core\S+) import (.*)", CODE[name]):
        assert set(imported.split(", ")) <= set(__import__(module, fromlist=["_"]).__all__)
    for check in (testing.check_purity, testing.check_determinism, testing.check_no_host_sync):
        check(task_of(name))


def trained(name):
    task = task_of(name, batch_size=7, accumulate=2, epochs=1, clip_norm=0.5)
    return fit(task, double(init_state(task)), data_of(task))


def all_trained():
    return {name: trained(name) for name in CODE}


def test_one_process_and_three_agree():
    ranks = results(3, all_trained)
    testing.assert_identical(ranks[0], ranks[2], "The processes differ")
    torch.testing.assert_close(ranks[0], all_trained(), rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("name", CODE)
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_bad_batch_withholds_the_whole_step(name, precision):
    task = task_of(name, precision=precision)
    batch = task.example_batch()
    step = make_train_step(task)
    state = init_state(task)
    after, _ = step(state, batch | {"x": batch["x"] / 0})
    for part in ("params", "buffers", "opt", "ema", "extras"):
        testing.assert_identical(after[part], state[part])
    assert (after["step"], after["skipped"], after["bad_steps"]) == (1, 1, 1)


@pytest.mark.parametrize("name", ["moco", "gan"])
def test_a_method_compiles(name):
    torch.compiler.reset()
    state = init_state(task_of(name))
    batch = task_of(name).example_batch()
    steps = [make_train_step(task_of(name, compile=on), backend="eager") for on in (True, False)]
    torch.testing.assert_close(*(step(state, batch) for step in steps))


@pytest.mark.parametrize("name", CODE)
@pytest.mark.curves
def test_a_method_resumes_and_is_swept(cli, tmp_path, name):
    def build(config, spec=None):
        task = task_of(name)
        return dataclasses.replace(task, recipe=Recipe.from_config(config, 64, average=task.recipe.average))

    project = dataclasses.replace(
        toy_project.PROJECT, build=build, load_data=lambda *_: data_of(task_of(name))
    )
    flags = ("--config.train.batch_size=16", "--config.train.steps=7")
    cli(project, *flags, "--workdir=whole")
    for stop in (3, 0):
        cli(project, *flags, "--workdir=run", f"--config.train.stop_at_step={stop}")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    swept = cli(project, *flags, "--workdir=sweep", "--mode=sweep", "--sweep=seed=1,0", "--vmap=on")
    assert "2 runs were vmapped" in swept.out
    states = [final_state(tmp_path / path) for path in ("sweep/seed=0", "whole")]
    learned = [
        {path: x for path, x in state.items() if path.startswith(("params", "extras"))} for state in states
    ]
    assert relative_error(*map(vector, learned)) < (1e-2 if name == "muon" else 1e-5)  # Muon uses bfloat16.
    if name == "gan":
        assert rows(tmp_path / "run")[0]["train/lr_discriminator"] == 0.004
        assert all(
            x in (tmp_path / "run/report.html").read_text() for x in ("lr_generator", "discriminator_loss")
        )


def test_a_step_may_not_grow_the_state():
    def make_step(parts):
        return lambda state, batches: (state | {"extras": {"new": torch.ones(1)}}, {})

    task = dataclasses.replace(task_of("sam"), make_step=make_step)
    with pytest.raises(ValueError, match="extras/new"):
        make_train_step(task)(init_state(task), task.example_batch())


def test_gradients_with_other_values_keep_all_else():
    task = toy_task()
    found = make_gradient_fn(task)(init_state(task), [task.example_batch(0), task.example_batch(1)])
    norm = found.norm
    doubled = dataclasses.replace(found, grads={name: 2 * grad for name, grad in found.grads.items()})
    assert doubled.batches == 2
    torch.testing.assert_close(doubled.norm, 2 * norm)
