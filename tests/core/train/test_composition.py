"""The step under autograd, `torch.func.grad` and `vmap`, beside finite differences and lone steps."""

import dataclasses
import re

import pytest
import torch
from torch import nn
from torch.func import grad, vmap
from torch.nn.utils import parametrizations

from core import metrics, optim, rng, tree
from core.errors import InvalidArgument, UnsupportedModule
from core.inference import Runner
from core.isolation import torch_defaults
from core.model import call, materialize
from core.nn import Dropout, SelfAttention
from core.optim import Clock, schedules
from core.state import replace
from core.task import Average, Recipe, Task
from core.train import fit, init_state, make_train_step, value_and_grad
from tests.conftest import ROOT
from tests.core.model import zoo
from tests.core.train.test_methods import CODE, task_of
from tests.helpers import double, toy_data, toy_loss, toy_task

HEAD = optim.matching("head.*")
MATRICES = optim.matching("blocks.*.linear.weight")
OPTIMIZERS = {
    "sgd": optim.sgd(0.1, schedules.cosine(5, "step"), momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": optim.adam(0.05, eps=1e-3, weight_decay=0.1),
    "adamw": optim.chain(
        optim.adamw(0.05, eps=1e-3), optim.scale_by_name(optim.layer_decay([["stem.*"]], 0.5))
    ),
    "lion": optim.lion(0.05, weight_decay=0.1),
    "muon": optim.partition(
        {
            "matrices": (MATRICES, optim.muon(0.05, dtype=torch.float64)),
            "others": (optim.other_than(MATRICES), optim.sgd(0.1, momentum=0.5)),
        }
    ),
}


def floats(nested):
    return {path: x for path, x in tree.flatten(nested).items() if x.is_floating_point()}


def noise(like, purpose):
    return {path: rng.normal(rng.key(0, purpose, path), x.shape).double() for path, x in like.items()}


def along_a_line(task, paths="", steps=2, micro_batches=1):
    """t → a number that depends on all of the last state, from inputs moved by t in some direction."""
    step = make_train_step(task)
    # One step first, so that no moment is zero and could be moved below it.
    state, _ = step(double(init_state(task)), double(task.example_batch(99)))
    batches = {str(n): double(task.example_batch(n)) for n in range(steps * micro_batches)}
    inputs = {"state": state, "batches": batches}
    moved = {path: x for path, x in floats(inputs).items() if re.search(paths, path) and x.isfinite().all()}
    direction = {path: x * moved[path].abs().clamp(max=0.3) for path, x in noise(moved, "direction").items()}
    assert moved

    def run(t):
        given = tree.with_leaves(inputs, {path: x + t * direction[path] for path, x in moved.items()})
        state = given["state"]
        for number in range(steps):
            state, _ = step(state, list(given["batches"].values())[number::steps])
        outputs = {path: x for path, x in floats(state).items() if not path.startswith("best/")}
        return sum(
            (x * weight).sin().sum()
            for x, weight in zip(outputs.values(), noise(outputs, "out").values(), strict=True)
        )

    return run


def by_autograd(function):
    def slope(t):
        t = t if t.requires_grad else t.clone().requires_grad_()
        return torch.autograd.grad(function(t), t, create_graph=True)[0]

    return slope


def assert_slope(function, slope, at=0.0, h=1e-6):
    t = torch.tensor(at, dtype=torch.float64)
    expected = (function(t + h) - function(t - h)) / (2 * h)
    assert abs(expected) > 1e-6
    torch.testing.assert_close(slope(t).detach(), expected.detach(), rtol=1e-5, atol=1e-7)


def full_task(name):
    return toy_task(
        norm=True,
        drop_path=0.2,
        optimizer=OPTIMIZERS[name],
        clip_norm=0.5,
        average=Average(0.7),
        batch_size=6,
    )


@pytest.mark.parametrize("derivative", [grad, by_autograd])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_first_and_second_derivatives_with_every_optimiser(name, derivative):
    run = along_a_line(full_task(name), micro_batches=2)
    assert_slope(run, derivative(run))
    assert_slope(derivative(run), derivative(derivative(run)))


@pytest.mark.parametrize("derivative", [grad, by_autograd])
@pytest.mark.parametrize(
    "paths",
    [
        "state/params",
        "state/buffers",
        "/ema/",
        "/adam/mean",
        "/hyper/lr",
        "/hyper/[^l]",
        "/x$",
        r"\d/weight$",
    ],
)
def test_each_input_by_itself(paths, derivative):
    run = along_a_line(full_task("adamw"), paths)
    assert_slope(run, derivative(run))


def test_forward_mode_and_derivatives_around_vmap():
    run = along_a_line(full_task("adam"))
    assert_slope(run, lambda t: torch.func.jvp(run, (t,), (torch.ones_like(t),))[1])
    for derivative in (grad, by_autograd):
        assert_slope(run, derivative(lambda t: vmap(run)(t.expand(2)).mean()))
    assert_slope(run, lambda t: vmap(grad(run))(t.expand(2))[1])


@pytest.mark.parametrize("name", CODE)
def test_the_manuals_methods_have_their_derivatives(name):
    task = task_of(name)
    if name == "muon":  # Its bfloat16 is too coarse for finite differences.
        task = dataclasses.replace(task, optimizer=optim.adamw(0.01, eps=1e-3))
    run = along_a_line(task)
    assert_slope(run, grad(run))


class StopsGradients(zoo.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))

    def middle(self, h):
        with torch.no_grad():
            self.centre.lerp_(h.mean(0), 0.5)
            scale = h.square().mean()
            h = h.contiguous()
        return (h - self.centre.clone()) * h.detach().sigmoid() / scale + h.data.sin()


NORMS = {
    "layer norm": lambda: zoo.around(nn.LayerNorm(8)),
    "instance norm": lambda: zoo.around(
        nn.Sequential(
            nn.Unflatten(1, (2, 4)), nn.InstanceNorm1d(2, affine=True, track_running_stats=True), nn.Flatten()
        )
    ),
    "weight norm": lambda: zoo.around(parametrizations.weight_norm(nn.Linear(8, 8))),
    "stopped gradients": StopsGradients,
    "the core's dropout": lambda: zoo.around(
        nn.Sequential(nn.Unflatten(1, (2, 4)), SelfAttention(4, 2, 0.3), Dropout(0.3), nn.Flatten())
    ),
    "attention": zoo.TRAINS["torchs_transformer"],
}


@pytest.mark.parametrize("name", NORMS)
def test_where_torchs_own_higher_derivatives_are_wrong_or_missing(name):
    run = along_a_line(zoo.task_of(NORMS[name]))
    assert_slope(run, grad(run))
    assert_slope(grad(run), grad(grad(run)))


NOT_DIFFERENTIABLE = {
    "scripted": "scripted layers",
    "GradientHooks": "gradient hooks",
    "ReversesItsGradient": "setup_context|hand-written",
    "SparseEmbeddings": "not implemented|sparse|Sparse",
    "spectral_norm": "out=",
    "old_reparametrisations": "out=",
    "MaxNorm": "changes table.weight",
    "MomentumEncoder": "changes slow.weight",
    "ConstrainsThroughData": r"\.data",
    "Checkpointed": "saved tensor hooks",
    "CheckpointedReentrantly": "setup_context|hand-written",
    "gpt2_with_its_own_checkpoints": "saved tensor hooks|requires_grad_",
}


@pytest.mark.parametrize("name", zoo.TRAINS)
def test_any_module_has_the_right_derivative_or_none(name):
    task = zoo.task_of(zoo.TRAINS[name], optim.sgd(0.1, momentum=0.9, weight_decay=0.1))
    with torch_defaults(torch.float64):  # For the tensors that a module makes in its forward pass.
        run = along_a_line(task, "state/(params|buffers)|hyper", steps=1)
    if name in NOT_DIFFERENTIABLE:
        with pytest.raises((RuntimeError, UnsupportedModule), match=NOT_DIFFERENTIABLE[name]):
            grad(run)(torch.tensor(0.0))
    else:
        t = torch.tensor(0.0, dtype=torch.float64)
        torch.testing.assert_close(torch.func.grad_and_value(run)(t)[1], run(t))
        assert_slope(run, grad(run))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize("derivative", [grad, by_autograd])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (Doubled.apply, "Doubled"),
        (lambda x: x / x.std().item(), "item"),
        (lambda x: x / float(x.detach().std()), "__float__"),
        (lambda x: x * torch.tensor(x), "tensor"),
        (lambda x: nn.functional.gumbel_softmax(x, hard=True), "gumbel"),
        (lambda x: x * torch.as_tensor([x.mean(), x.std(), x.max()]), "as_tensor"),
        (lambda x: x * torch.full((3,), x.detach().std()), "takes a number"),
        (lambda x: x * torch.distributions.Normal(x, 1).sample(), "samples"),
        (lambda x: x * torch.autograd.grad(x.sin().sum(), x, retain_graph=True)[0], "create_graph"),
        (lambda x: x.register_hook(torch.neg) and x, "hook"),
    ],
)
def test_what_would_give_a_wrong_derivative_is_refused(change, message, derivative):
    task = toy_task(loss=lambda model, batch, context: toy_loss(lambda x: change(model(x)), batch, context))
    with pytest.raises(UnsupportedModule, match=message):
        derivative(along_a_line(task))(torch.tensor(0.0))


@pytest.mark.parametrize("name", [name for name in zoo.REFUSED if "keeps" in zoo.REFUSED[name][1]])
def test_state_in_attributes_is_refused_under_a_transform_too(name):
    task = zoo.task_of(zoo.REFUSED[name][0])
    state = init_state(task)
    step = make_train_step(task)
    batch = task.example_batch()
    with pytest.raises(UnsupportedModule):
        grad(lambda x: step(state, batch | {"x": x})[1]["loss"])(batch["x"])
    with pytest.raises((UnsupportedModule, RuntimeError)):
        vmap(step, in_dims=(0, None))(tree.stack([state] * 2), batch)


@pytest.mark.parametrize(
    "use",
    [
        lambda task, state: make_train_step(task, donate=True)(state, task.example_batch()),
        lambda task, state: fit(task, state, toy_data()),
        lambda task, state: Runner(task.model, state)(lambda model: model(torch.ones(1, 4))),
        lambda task, state: materialize(task.model, state),
        lambda task, state: init_state(task, weights=state["params"]),
    ],
)
def test_what_would_lose_the_derivative_is_refused(use):
    task = toy_task()
    state = init_state(task)
    with pytest.raises(InvalidArgument):
        grad(lambda params: use(task, replace(state, params=params)))(state["params"])


class Square(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(1.0))
        self.idle = nn.Parameter(torch.tensor(1.0))


def square_task(optimizer):
    def loss(model, batch, context):
        return {"loss": metrics.weighted(model.w**2 + 0 * model.idle, batch["weight"])}

    return Task(Square, loss, optimizer, Recipe(4, 1, 1), lambda key, size: {"x": torch.zeros(size)})


def after_three_steps(task, changes):
    state = tree.with_leaves(init_state(task), changes)
    for _ in range(3):
        state, _ = make_train_step(task)(state, task.example_batch())
    return state["params"]["w"] + state["params"]["idle"]


@pytest.mark.parametrize("derivative", [grad, by_autograd])
def test_derivatives_by_hand(derivative):
    # w₃ = (1 − 2·lr)³ · w₀.
    task = square_task(optim.sgd(0.25))
    assert derivative(lambda w: after_three_steps(task, {"params/w": w}))(torch.tensor(1.0)) == 0.125
    in_rate = derivative(lambda lr: after_three_steps(square_task(optim.sgd(lr)), {}))
    assert in_rate(torch.tensor(0.25)) == -6 * 0.5**2
    # Adam leaves a parameter whose gradient is 0 where it was.
    task = square_task(optim.adam(0.1))
    assert derivative(lambda x: after_three_steps(task, {"params/idle": x}))(torch.tensor(1.0)) == 1


@pytest.mark.parametrize("derivative", [grad, by_autograd])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimiser_by_itself(name, derivative):
    optimizer = optim.chain(optim.clip_by_global_norm(0.5), OPTIMIZERS[name])
    params = double(init_state(toy_task()))["params"]
    start = optimizer.init(params)
    hyper = {path: x for path, x in floats(start).items() if "/hyper/" in path}

    def run(t):
        state = tree.with_leaves(start, {path: x * (1 + t) for path, x in hyper.items()})
        for number in range(2):
            grads = {
                key: (x + t).sin() * (key != "head.bias") for key, x in noise(params, str(number)).items()
            }
            updates, state = optimizer.update(grads, state, params, Clock.at(number, 1))
        return sum(x.sin().sum() for x in updates.values())

    assert_slope(run, derivative(run), at=-0.1)
    assert_slope(derivative(run), derivative(derivative(run)), at=-0.1)


@pytest.mark.parametrize("derivative", [grad, by_autograd])
def test_value_and_grad_gives_mamls_gradient(derivative):
    task = toy_task(norm=True)
    state = double(init_state(task))
    module = task.model()
    support, query = (double(task.example_batch(seed)) for seed in range(2))

    def loss(params, batch):
        value = toy_loss(lambda x: call(module, params | state["buffers"], x), batch, None)["loss"].mean()
        return value, None

    def run(t):
        params = {name: x + t * x.flip(0) for name, x in state["params"].items()}
        _, grads = value_and_grad(loss, params, support)
        return loss(tree.add_scaled(params, grads, torch.tensor(-0.5)), query)[0]

    assert_slope(run, derivative(run))


def test_value_and_grad_follows_a_captured_tensor():
    def run(t):
        return (
            value_and_grad(lambda params: ((params["w"] * t) ** 2, None), {"w": torch.tensor(3.0)})[1]["w"]
            + t
        )

    assert by_autograd(run)(torch.tensor(2.0)) == 4 * 3 * 2 + 1


@pytest.mark.parametrize("derivative", [grad, by_autograd])
def test_a_steps_own_code_gets_the_same_care(derivative):
    def normalised(read):
        def make_step(parts):
            gradients = parts.gradient_fn()

            def step(state, batches):
                found = gradients(state, batches)
                with torch.no_grad():
                    grads = {name: x.detach() / read(found.norm) for name, x in found.grads.items()}
                return parts.finish(state, parts.update(state, found, grads), found)

            return step

        return along_a_line(toy_task(make_step=make_step))

    assert_slope(normalised(torch.clone), derivative(normalised(torch.clone)))
    with pytest.raises(UnsupportedModule, match="item"):
        derivative(normalised(torch.Tensor.item))(torch.tensor(0.0))


@pytest.mark.parametrize(
    "factor",
    [
        lambda x: len(x[x > 0]),
        lambda x: x[x > 0].mean(),
        lambda x: x.flatten().tolist()[0],
        lambda x: x.round().unique().numel(),
        lambda x: torch.tensor([x.mean(), x.std()]).sum(),
        lambda x: torch.rand((), generator=torch.Generator().manual_seed(0)),
    ],
)
def test_a_compiled_step_keeps_no_value_of_its_first_batch(factor):
    def loss(model, batch, context):
        return toy_loss(lambda x: model(x) * factor(x), batch, context)

    torch.compiler.reset()
    tasks = [toy_task(loss=loss, compile=on) for on in (True, False)]
    steps = [make_train_step(task, backend="eager") for task in tasks]
    for seed in range(3):
        torch.testing.assert_close(
            *(step(init_state(tasks[1]), tasks[1].example_batch(seed)) for step in steps)
        )


def test_a_validation_loss_follows_the_running_statistics():
    task = toy_task(norm=True)
    start = double(init_state(task))
    batch = double(task.example_batch())
    module = task.model()

    def run(t):
        state, _ = make_train_step(task)(start, batch | {"x": batch["x"] * (1 + t)})
        return call(module, start["params"] | state["buffers"], batch["x"]).sin().sum()

    for derivative in (grad, by_autograd):
        assert_slope(run, derivative(run))


def test_the_slope_in_a_weight_of_zero_is_that_from_above():
    task = toy_task()
    start = double(init_state(task))
    batch = double(task.example_batch())

    def run(t):
        weight = torch.cat([t[None], batch["weight"][1:]])
        return make_train_step(task)(start, batch | {"weight": weight})[0]["params"]["head.bias"][0]

    zero = torch.tensor(0.0, dtype=torch.float64)
    torch.testing.assert_close(grad(run)(zero), (run(zero + 1e-7) - run(zero)) / 1e-7, rtol=1e-5, atol=0)


def test_a_skipped_step_passes_the_derivative_on():
    task = toy_task()
    start = init_state(task)
    batch = task.example_batch()

    def run(params):
        state, _ = make_train_step(task)(replace(start, params=params), batch | {"x": batch["x"] / 0})
        return state["params"]["head.bias"].sum()

    assert grad(run)(start["params"])["head.bias"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("mapped", ["state", "batches", "both", "rate"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_member_of_a_vmap_takes_its_own_steps(name, mapped):
    task = full_task(name)
    step = make_train_step(task)

    def run(state, batch, scale):
        rates = {path: x * scale for path, x in floats(state).items() if path.endswith("hyper/lr")}
        state = tree.with_leaves(state, rates)
        for _ in range(2):
            state, logged = step(state, [batch, batch | {"x": -batch["x"]}])
        return {"state": state, "metrics": logged}

    is_mapped = [mapped in ("state", "both"), mapped in ("batches", "both"), mapped == "rate"]
    members = [
        [
            double(init_state(task, n * is_mapped[0])),
            double(task.example_batch(n * is_mapped[1])),
            torch.tensor(1.0 + n * is_mapped[2]),
        ]
        for n in range(2)
    ]
    arguments = [
        tree.stack(each) if on else each[0]
        for each, on in zip(zip(*members, strict=True), is_mapped, strict=True)
    ]
    together = vmap(run, in_dims=tuple(0 if on else None for on in is_mapped))(*arguments)
    torch.testing.assert_close(together, tree.stack([run(*member) for member in members]))


@pytest.mark.parametrize(
    "name", ["Unused", "RefersToItsParameters", "ReassignsABuffer", "KeepsAnOutputForTheLoss"]
)
def test_unusual_modules_are_vmapped(name):
    task = zoo.task_of(zoo.TRAINS[name], optim.adamw(0.1, eps=1e-3))
    step = make_train_step(task)
    states = [double(init_state(task, seed)) for seed in range(2)]
    batch = task.example_batch()
    together = vmap(step, in_dims=(0, None))(tree.stack(states), batch)[0]
    torch.testing.assert_close(together, tree.stack([step(state, batch)[0] for state in states]))


def test_dropout_under_vmap_needs_torchs_consent_and_follows_the_states():
    task = toy_task(dropout=0.5)
    arguments = (tree.stack([init_state(task)] * 2), tree.stack([task.example_batch()] * 2))
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(make_train_step(task))(*arguments)
    first, second = (vmap(make_train_step(task), randomness="different")(*arguments)[1] for _ in range(2))
    assert first["loss"].tolist() == second["loss"].tolist() and first["loss"][0] != first["loss"][1]


def test_a_callers_compile_gives_the_same_step():
    task = toy_task(norm=True, dropout=0.5)
    step = make_train_step(task)
    arguments = (init_state(task), task.example_batch())
    torch.testing.assert_close(torch.compile(step, backend="eager")(*arguments), step(*arguments))


def test_the_manuals_page():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/step.md").read_text(), re.DOTALL):
        exec(block, names)
    held_out = names["wave"](rng.key(2), 256)
    lone_error = names["error"](names["state"], held_out)
    assert lone_error < 0.2 * names["error"](names["start"], held_out)
    torch.testing.assert_close(names["errors"][0], lone_error, rtol=1e-3, atol=0)
    assert len(set(names["errors"].tolist())) == 4
    above, below = (
        names["validation_loss"](torch.tensor(lr, dtype=torch.float64)) for lr in (0.0101, 0.0099)
    )
    assert float(names["slope"]) == pytest.approx(float(above - below) / 2e-4, rel=0.01)
    keys = rng.key(4, torch.arange(64))
    assert names["meta_loss"](names["params"], keys) < 0.5 * names["meta_loss"](
        names["start"]["params"], keys
    )
