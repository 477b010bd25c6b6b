"""A module that trains in plain torch takes the same steps here, or gets an error that names the cause."""

import copy
import dataclasses
import functools
import itertools
import logging

import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn

from core import distributed, optim, rng, testing, tree
from core.errors import UnsupportedModule, UserError
from core.inference import Runner
from core.launch.modes.evaluate import as_variables
from core.launch.modes.sweep.stacking import program_of
from core.model import materialize
from core.storage import read_weights, save_weights, tensor_files
from core.storage.checkpoints import Checkpoints
from core.testing import assert_identical
from core.train import init_state, make_per_example_fn, make_train_step
from tests.core.model import zoo
from tests.core.model.zoo import REFUSED, TRAINS, task_of
from tests.processes import results

SEED = 3
STEPS = 5
OPTIMIZERS = {
    "sgd": (optim.sgd, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    # A larger ε than usual, which would turn the rounding noise of a zero gradient into a whole step.
    "adamw": (optim.adamw, torch.optim.AdamW, {"weight_decay": 0.1, "eps": 1e-3}),
}
HEADER = {"project": "zoo", "config": {}, "spec": {}, "step": 0}


def our_task(make, optimizer="sgd", **recipe):
    ours, _, settings = OPTIMIZERS[optimizer]
    return task_of(make, ours(0.05, **settings), **recipe)


def batches(step, count=1):
    return [zoo.example(rng.key(step, part), 6) for part in range(count)]


def draws(step):
    return rng.key(SEED, "dropout", step, 0)


def train_here(task, count=1, **options):
    state = init_state(task, SEED)
    step = make_train_step(task, **options)
    for number in range(STEPS):
        before = tree.map_leaves(torch.clone, state)
        with rng.seeded_libraries(draws(number)):
            new_state, _ = step(state, batches(number, count))
        assert_identical(state, before, "The step changed the old state")
        state = new_state
    return state


def train_in_torch(make, optimizer="sgd", count=1, prepare=lambda module: None):
    with rng.seeded(rng.key(SEED, "init")), rng.seeded_libraries(rng.key(SEED, "init")):
        module = make().train()
        if make is zoo.lazy_layers:
            module.eval()(batches(0)[0]["x"])
            module.train()
    prepare(module)
    _, kind, settings = OPTIMIZERS[optimizer]
    optimizer = kind(module.parameters(), 0.05, **settings)
    for number in range(STEPS):
        optimizer.zero_grad()
        with rng.seeded(draws(number)), rng.seeded_libraries(draws(number)):
            for batch in batches(number, count):
                value = nn.functional.cross_entropy(module(batch["x"]), batch["y"])
                ((value + getattr(module, "penalty", 0)) / count).backward()
        for param in module.parameters():
            if param.grad is not None:
                param.grad = param.grad.to_dense()
        optimizer.step()
    return module


def assert_same(state, module):
    ours = state["params"] | state["buffers"]
    theirs = dict(module.named_parameters()) | dict(module.named_buffers())
    theirs.pop("table", None)  # A cache, which is built anew for every step here.
    torch.testing.assert_close({name: ours[name] for name in theirs}, theirs, rtol=1e-4, atol=1e-5)


def outputs(function):
    with torch.no_grad(), rng.seeded_libraries(rng.key(0)):
        return function(batches(99)[0]["x"])


@pytest.mark.parametrize(("optimizer", "count"), [("sgd", 1), ("adamw", 2)])
@pytest.mark.parametrize("name", TRAINS)
def test_the_steps_are_those_of_plain_torch(name, optimizer, count):
    if name == "GradientHooks" and count > 1:
        count = 3  # Not a power of two, so that a hook would notice another scale.
    state = train_here(our_task(TRAINS[name], optimizer), count)
    assert_same(state, train_in_torch(TRAINS[name], optimizer, count))


@pytest.mark.parametrize("name", TRAINS)
def test_evaluation_and_saved_weights(name, tmp_path):
    task = our_task(TRAINS[name])
    module = train_in_torch(TRAINS[name])
    state = train_here(task)
    before = tree.map_leaves(torch.clone, state)
    path = tmp_path / "w.safetensors"
    save_weights(path, state, HEADER, task.model)
    loaded = TRAINS[name]()
    if tensor_files.peek(path)["tied"]:
        load_model(loaded, path, strict=True)
    else:
        loaded.load_state_dict(load_file(path), strict=True)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=1e-4, atol=1e-5)

    weights = read_weights(str(path))
    fresh_task = our_task(TRAINS[name])
    loaded = as_variables(fresh_task, weights.unsaved | weights.tensors, torch.device("cpu"))
    expected = outputs(module.eval())
    for variables in (state, loaded):
        runner = Runner(task.model, variables)
        for function in (functools.partial(runner, lambda m, x: m(x)), materialize(task.model, variables)):
            torch.testing.assert_close(outputs(function), expected, rtol=1e-3, atol=1e-4)
    assert_identical(state, before, "Evaluation changed the state")


@pytest.mark.parametrize("name", TRAINS)
def test_the_users_own_check_agrees(name):
    testing.check_matches_torch(task_of(TRAINS[name]))


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_state_cannot_hold_is_refused_by_name(name):
    make, message = REFUSED[name]
    with pytest.raises(UnsupportedModule, match=message):
        train_here(our_task(make))


COMPILED = [
    "PlainTensors",
    "RandomFeatures",
    "KeepsAnOutputForTheLoss",
    "RefersToItsParameters",
    "ReassignsABuffer",
    "norm_under_two_names",
    "Tied",
    "Unused",
    "SometimesUnused",
    "GradientHooks",
    "ReversesItsGradient",
    "MaxNorm",
    "MomentumEncoder",
]


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.thorough
def test_compiled_steps_are_those_of_plain_torch(name):
    torch.compiler.reset()
    state = train_here(our_task(TRAINS[name], "adamw", compile=True), backend="eager")
    assert_same(state, train_in_torch(TRAINS[name], "adamw"))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("GradientHooks", "hooks"),
        ("MaxNorm", "changes table.weight"),
        ("DrawsFromPython", "Python's random"),
    ],
)
def test_what_vmap_would_get_wrong_is_not_stacked(name, reason):
    task = task_of(TRAINS[name])
    with pytest.raises(UnsupportedModule, match=reason):
        program_of(task, init_state(task), task.example_batch())


@pytest.mark.parametrize("name", ["Recurrent", "GradientHooks", "RefersToItsParameters", "MaxNorm", "Tied"])
def test_per_example_gradients(name):
    def example_loss(model, batch):
        return nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")

    task = dataclasses.replace(task_of(TRAINS[name]), example_loss=example_loss)
    state = init_state(task)
    batch = batches(0)[0]
    before = tree.map_leaves(torch.clone, state)
    [(_, grads)] = make_per_example_fn(task)(state, batch)
    module = materialize(task.model, before)
    example_loss(module, {key: x[4:5] for key, x in batch.items()}).sum().backward()
    expected = {key: param.grad for key, param in module.named_parameters()}
    torch.testing.assert_close({key: x[4] for key, x in grads.items()}, expected)
    assert_identical(state, before)


@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("gpt2", ("model.transformer.h.*",)),
        ("gpt2_with_a_cache", ("model.transformer.h.*",)),
        ("bert", ("*.encoder.layer.*",)),
        ("resnet", ("*.stages.*.layers.*",)),
        ("spectral_norm", ("1",)),
        ("norm_under_two_names", ("1",)),
        ("Checkpointed", ("block.0",)),
    ],
)
def test_recomputing_layers_by_name_changes_no_bit(name, patterns):
    assert_identical(
        train_here(our_task(TRAINS[name], recompute=patterns)), train_here(our_task(TRAINS[name]))
    )


def test_a_block_that_cannot_run_twice_is_refused():
    class Forgetful(nn.Module):
        def forward(self, x):
            return x.repeat(1, next(repeats)).sin()[:, :8]

    repeats = itertools.count(1)
    with pytest.raises(UserError, match="must do the same when it runs again"):
        train_here(our_task(lambda: zoo.around(Forgetful()), recompute=("1",)))
    with pytest.raises(UserError, match=r"'blocks.\*' matches no layer.*stem, head"):
        train_here(our_task(zoo.Net, recompute=("blocks.*",)))


def test_frozen_statistics():
    def make():
        norms = [nn.BatchNorm1d(8), nn.BatchNorm1d(8, affine=False)]
        return nn.Sequential(nn.Sequential(nn.Linear(8, 8), *norms), nn.BatchNorm1d(8), nn.Linear(8, 3))

    state = train_here(our_task(make, freeze=("0.*",), freeze_statistics=True))
    assert_same(state, train_in_torch(make, prepare=lambda module: module[0].eval().requires_grad_(False)))
    moving = train_here(our_task(make, freeze=("0.*",)))
    assert_same(moving, train_in_torch(make, prepare=lambda module: module[0].requires_grad_(False)))


def test_a_tied_weight_is_frozen_by_either_name():
    task = task_of(lambda: nn.Sequential(zoo.Tied(), nn.Linear(3, 3)), freeze=("0.output.*",))
    assert torch.equal(
        train_here(task)["params"]["0.table.weight"], init_state(task, SEED)["params"]["0.table.weight"]
    )


def test_from_pretrained_in_the_constructor(tmp_path):
    from transformers import ViTForImageClassification

    zoo.vit().model.save_pretrained(tmp_path)

    def make():
        return zoo.Hosted(ViTForImageClassification.from_pretrained(tmp_path), zoo.pixels)

    assert_same(train_here(our_task(make)), train_in_torch(make))


def test_a_module_from_outside_the_function_is_left_as_it_was():
    backbone = zoo.unusual_norms()
    original = copy.deepcopy(backbone)
    attributes = [dict(vars(x)) for x in backbone.modules()]
    task = our_task(lambda: nn.Sequential(backbone, nn.Linear(3, 3)), recompute=("0.1",))
    state = train_here(task)
    materialize(task.model, state)
    assert_identical(dict(backbone.state_dict()), dict(original.state_dict()))
    assert [vars(layer) for layer in backbone.modules()] == attributes
    assert all(param.grad is None and param.requires_grad for param in backbone.parameters())
    assert_same(state, train_in_torch(lambda: nn.Sequential(original, nn.Linear(3, 3))))


def test_a_logger_among_the_attributes_is_no_concern():
    class Logging(zoo.Net):
        def __init__(self):
            super().__init__()
            self.log = logging.getLogger("zoo")

        def middle(self, h):
            self.log.debug("%s", h.shape)
            return h

    assert_same(train_here(our_task(Logging)), train_in_torch(zoo.Net))


def test_missed_updates_survive_a_checkpoint(tmp_path):
    task = our_task(zoo.SometimesUnused, "adamw")
    state = train_here(task)
    checkpoints = Checkpoints(tmp_path)
    assert state["opt"]["adam"]["missed"]
    checkpoints.save(state, {})
    checkpoints.wait()
    assert_identical(checkpoints.newest().restore(init_state(task)), state)


def on_shards(name, sync_bn):
    task = our_task(TRAINS[name] if name in TRAINS else globals()[name], "adamw", sync_bn=sync_bn)
    state = init_state(task, SEED)
    step = make_train_step(task)
    rows = distributed.own_rows(6 // distributed.world_size(), "cpu")
    try:
        for number in range(STEPS):
            state, _ = step(state, {key: x[rows] for key, x in batches(number)[0].items()})
    except UserError as error:
        return str(error)
    return state


def checkpointed_norm():
    model = zoo.Checkpointed()
    model.block[2].p = 0
    return model


class RoutesEachExample(zoo.SometimesUnused):
    def forward(self, x):
        routed = [self.experts[int(row[:3].argmax())](self.stem(row)) for row in x]
        return self.head(torch.stack(routed))


SHARDED = [
    "unusual_norms",
    "norm_with_a_hook",
    "norm_under_two_names",
    "StandardisedWeights",
    "checkpointed_norm",
    "RoutesEachExample",
    "SparseEmbeddings",
    "Unused",
    "MaxNorm",
    "MomentumEncoder",
]


def all_on_shards():
    return {name: on_shards(name, True) for name in SHARDED}


def test_two_processes_take_the_steps_of_one_in_plain_torch():
    first, second = results(2, all_on_shards)
    assert not [error for error in first.values() if isinstance(error, str)]
    assert_identical(first, second, "The processes differ")
    for name, state in first.items():
        assert_same(state, train_in_torch(TRAINS.get(name) or globals()[name], "adamw"))


class NormByHand(zoo.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(8))

    def middle(self, h):
        self.running_mean.lerp_(h.mean(0).detach(), 0.1)
        return h - h.mean(0)


class WritesFromItsShard(zoo.Net):
    def middle(self, h):
        self.head.bias.data.copy_(h.mean(0)[:3])
        return h


def apart():
    return [on_shards(name, True) for name in ("ReassignsABuffer", "NormByHand", "WritesFromItsShard")]


def test_processes_hold_one_state_or_say_why_not():
    first, second = results(2, apart)
    assert_identical(first[0], second[0])
    assert "cannot synchronise running_mean" in first[1]
    assert "different values to the parameter head.bias" in first[2]
