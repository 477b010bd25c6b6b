import math
import re

import pytest
import torch
from torch import nn

from core import metrics, optim, rng, tree
from core.errors import UserError
from core.model import call, materialize
from core.optim import schedules
from core.state import replace
from core.task import Average
from core.testing import assert_identical
from core.train import inference_variables, init_state, make_gradient_fn, make_train_step
from tests.helpers import ToyNet, double, quick_first, relative_error, toy_loss, toy_task, vector


def change(task, batch, **options):
    """What one step adds to the parameters. Under plain SGD at rate 1, that is minus the gradient."""
    state = init_state(task)
    new_state, _ = make_train_step(task, **options)(state, batch)
    return vector(new_state["params"]) - vector(state["params"])


def test_steps_match_a_module_with_torch_optim():
    task = toy_task(norm=True, clip_norm=0.5, average=Average(0.9, schedules.saturating(3)))
    state = double(init_state(task))
    step = make_train_step(task)
    module = materialize(task.model, state).double().train()
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    average = {name: x.clone() for name, x in module.state_dict().items() if x.is_floating_point()}
    for number in range(1, 6):
        batch = double(task.example_batch(number))
        state, reported = step(state, batch)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(module(batch["x"]), batch["y"])
        loss.backward()
        norm = nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()
        decay = 0.9 * (1 - math.exp(-number / 3))
        average = {name: decay * x + (1 - decay) * module.state_dict()[name] for name, x in average.items()}
        assert (reported["loss"], reported["grad_norm"]) == pytest.approx((loss.item(), norm.item()))
    torch.testing.assert_close(
        state["params"] | state["buffers"], dict(module.state_dict()), rtol=1e-10, atol=1e-12
    )
    torch.testing.assert_close(
        state["ema"]["params"] | state["ema"]["buffers"], average, rtol=1e-10, atol=1e-12
    )


def test_accumulation_matches_one_batch_even_if_uneven():
    task = toy_task(drop_path=0.3, batch_size=10, examples=100)
    state = double(init_state(task))
    batch = double(task.example_batch())
    parts = [
        {name: x[rows] for name, x in batch.items()} for rows in (slice(0, 2), slice(2, 9), slice(9, 10))
    ]
    whole, accumulated = (make_gradient_fn(task)(state, batches) for batches in ([batch], parts))
    assert relative_error(vector(accumulated.grads), vector(whole.grads)) < 1e-12
    assert accumulated.terms["loss"].mean() == pytest.approx(whole.terms["loss"].mean())
    after, _ = make_train_step(task)(state, parts)
    assert (after["step"], after["batches"]) == (1, 3)


def test_accumulation_divides_by_the_loss_terms_own_count():
    def on_positives(model, batch, context):
        return {"loss": metrics.weighted(model(batch["x"]).square().sum(1), (batch["y"] > 0).double())}

    task = toy_task(loss=on_positives, batch_size=6)
    state = double(init_state(task))
    batch = double(task.example_batch()) | {"y": torch.tensor([0, 0, 1, 0, 1, 1])}
    parts = [{name: x[i : i + 2] for name, x in batch.items()} for i in (0, 2, 4)]
    whole, accumulated = (vector(make_gradient_fn(task)(state, b).grads) for b in ([batch], parts))
    assert relative_error(accumulated, whole) < 1e-12


def test_recomputation_changes_nothing_but_runs_blocks_twice():
    states = []
    runs = []
    for recompute in (False, True):
        calls = []

        def counting(calls=calls):
            model = ToyNet(norm=True, dropout=0.3, drop_path=0.3)
            model.blocks[0].linear.register_forward_pre_hook(lambda *_: calls.append(1))
            return model

        task = toy_task(model=counting, recompute=recompute, batch_size=16)
        states.append(make_train_step(task)(init_state(task), task.example_batch())[0])
        runs.append(len(calls))
    assert_identical(*states)
    assert runs == [1, 2]


def test_recomputation_needs_a_block():
    with pytest.raises(UserError, match=r"train\.recompute"):
        make_train_step(toy_task(model=lambda: nn.Linear(4, 3), recompute=True))


@pytest.mark.parametrize("recompute", quick_first(True, False))
def test_a_compiled_step_matches_and_really_compiles(recompute):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    options = {
        "norm": True,
        "drop_path": 0.3,
        "clip_norm": 0.1,
        "average": Average(0.5),
        "recompute": recompute,
    }
    plain, compiled = (
        toy_task(compile=flag, optimizer=optim.adamw(0.1), **options) for flag in (False, True)
    )
    steps = [make_train_step(plain), make_train_step(compiled, backend=backend)]
    states = [double(init_state(plain))] * 2
    counts = []
    for seed in range(3):
        batches = [double(plain.example_batch(seed)), double(plain.example_batch(seed + 10))]
        states = [step(state, batches)[0] for step, state in zip(steps, states, strict=True)]
        counts.append(len(graphs))
    torch.testing.assert_close(states[1], states[0])
    assert 0 < counts[0] == counts[-1]
    assert any(re.search("linear|addmm", graph.print_readable(False)) for graph in graphs)


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.05), ("float16", 0.005)])
def test_half_precision_is_close_and_clips_after_unscaling(precision, tolerance):
    exact, half = (
        toy_task(optimizer=optim.sgd(1.0), precision=p, clip_norm=10.0) for p in ("float32", precision)
    )
    batch = exact.example_batch(size=32)
    assert 0 < relative_error(change(half, batch), change(exact, batch)) < tolerance


def test_float16_overflow_skips_the_step_and_the_scale_adapts():
    task = toy_task(norm=True, precision="float16", scale_growth_interval=2, average=Average(0.5))
    step = make_train_step(task)
    batch = task.example_batch()
    start = replace(
        init_state(task), loss_scale={"scale": torch.tensor(2.0**24), "good_steps": torch.tensor(1)}
    )
    state, _ = step(start, batch)
    for entry in ("params", "buffers", "opt", "ema"):
        assert_identical(state[entry], start[entry])
    assert (state["loss_scale"]["scale"], state["skipped"], state["bad_steps"]) == (2**23, 1, 0)

    state = replace(state, loss_scale=state["loss_scale"] | {"scale": torch.tensor(4.0)})
    scales = []
    for _ in range(4):
        state, _ = step(state, batch)
        scales.append(float(state["loss_scale"]["scale"]))
    assert scales == [4, 8, 8, 16]


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_non_finite_loss_changes_only_counters(precision):
    task = toy_task(norm=True, optimizer=optim.adam(0.1), average=Average(0.5), precision=precision)
    step = make_train_step(task)
    start = init_state(task)
    batch = task.example_batch()
    state, _ = step(start, batch | {"x": batch["x"] * torch.nan})
    for entry in ("params", "buffers", "opt", "ema", "epoch_loss"):
        assert_identical(state[entry], start[entry])
    assert (state["step"], state["skipped"], state["bad_steps"]) == (1, 1, 1)
    assert step(replace(state, loss_scale={}), batch)[0]["bad_steps"] == 0


def test_frozen_parameters_have_no_optimiser_state_and_do_not_decay():
    def model():
        net = ToyNet()
        net.head.bias.requires_grad_(False)
        return net

    task = toy_task(
        model=model, freeze=("stem.*",), optimizer=optim.adamw(0.1, weight_decay=0.5), average=Average(0.5)
    )
    start = init_state(task)
    state, _ = make_train_step(task)(start, task.example_batch())
    unmoved = {name for name, param in state["params"].items() if torch.equal(param, start["params"][name])}
    assert unmoved == {"stem.weight", "stem.bias", "head.bias"}
    assert not any(path.endswith(tuple(unmoved)) for path in tree.flatten(state["opt"] | state["ema"]))


def test_an_average_can_serve_as_a_teacher():
    def loss(model, batch, context):
        teacher = {name.removeprefix("stem."): x for name, x in context.ema["params"].items()}
        gap = (model.stem(batch["x"]) - call(model.stem, teacher, batch["x"])).square().sum(1)
        return toy_loss(model, batch, context) | {"gap": metrics.weighted(gap, batch["weight"])}

    task = toy_task(loss=loss, average=Average(0.75, rule=optim.matching("stem.*"), for_inference=False))
    step = make_train_step(task)
    start = init_state(task)
    batch = task.example_batch()
    state, first = step(start, batch)
    assert first["gap"] == 0 < step(state, batch)[1]["gap"]
    expected = {
        n: 0.75 * start["params"][n] + 0.25 * state["params"][n] for n in ("stem.weight", "stem.bias")
    }
    torch.testing.assert_close(state["ema"]["params"], expected)
    assert_identical(inference_variables(task, state)["params"], state["params"])


def test_dropout_follows_the_seed_and_the_step():
    task = toy_task(dropout=0.5)
    step = make_train_step(task)
    state = init_state(task)
    batch = task.example_batch()
    variants = [state, state, replace(state, step=state["step"] + 1), replace(state, seed=state["seed"] + 1)]
    values = [float(step(variant, batch)[1]["loss"]) for variant in variants]
    assert values[0] == values[1]
    assert len(set(values)) == 3


def test_a_batch_made_by_hand_needs_no_index_or_weight():
    task = toy_task()
    batch = task.example_batch()
    assert torch.equal(change(task, {"x": batch["x"], "y": batch["y"]}), change(task, batch))


def test_a_batch_of_one_passes_batch_norm_without_touching_its_statistics():
    task = toy_task(norm=True)
    start = init_state(task)
    state, _ = make_train_step(task)(start, task.example(rng.key(0), 1))
    assert state["skipped"] == 0
    assert_identical(state["buffers"], start["buffers"])
