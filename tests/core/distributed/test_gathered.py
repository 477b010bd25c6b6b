"""`train.shard_parameters`: the numbers of one process, with no weight whole for longer than an operator."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from core import distributed, losses, metrics, optim, runs, tree
from core.distributed import gathered
from core.distributed.gathered import Gathered
from core.distributed.shards import gather_on_main
from core.errors import InvalidArgument, UnsupportedModule
from core.launch import run
from core.model import call
from core.state import replace
from core.storage import parts
from core.task import Average
from core.testing import assert_identical, check_purity
from core.torch_internals import storage_identity
from core.train import Observer, fit, init_state, make_train_step
from core.train.initial import trainable_names
from core.train.layout import layout_of
from tests import toy_project
from tests.helpers import double, quick_first, read_json, toy_data, toy_loss, toy_task
from tests.processes import Ranks, results, run_command
from tests.projects.registry import PROJECTS
from tests.runs import final_state


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, slope):
        x, weight = ctx.saved_tensors
        return slope @ weight.T, x.T @ slope


class Awkward(nn.Module):
    """Weights that are tied, frozen, unused, cut along a later axis, and used outside their layers."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.position = nn.Parameter(torch.randn(1, 2, 4))
        self.block = nn.TransformerEncoderLayer(4, 2, 5, dropout=0, batch_first=True)
        self.frozen = nn.Parameter(torch.randn(4, 4), requires_grad=False)
        self.custom = nn.Parameter(torch.randn(4, 4))
        self.unused = nn.Linear(4, 4)
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.head = nn.Linear(4, 7)
        self.head.weight = self.embed.weight

    def forward(self, x):
        assert isinstance(self.custom, nn.Parameter) or not self.training
        self.scale.data.clamp_(max=1)
        x = x * self.scale
        tokens = self.embed(x[:, :2].gt(0).long() + 3) + self.position + x[:, None]
        features = Product.apply(self.block(tokens).mean(1) @ self.frozen.T, self.custom).tanh()
        return self.head(features)[:, :3] + features @ self.embed.weight[4:].T


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)
        self.filter = nn.Parameter(torch.randn(4, 3, dtype=torch.complex128))

    def forward(self, x):
        return self.head(
            (torch.fft.fft(x)[..., None] * self.filter).sum(1).abs() + self.filter.conj().imag[0]
        )


def penalised(model, batch, context):
    """With the IRM penalty, an L2 penalty on the module's own tensors, and a teacher."""
    assert copy.deepcopy(model.head).weight.requires_grad
    logits, weight = model(batch["x"]), batch["weight"]
    environments = nn.functional.one_hot(batch["index"] % 2, 2) * weight[:, None]
    extra = losses.irm_penalty(losses.cross_entropy, logits, batch["y"], environments=environments)
    extra = extra + 0.01 * model.custom.square().sum()
    each = losses.cross_entropy(logits, batch["y"]) + (
        logits - call(model, context.ema["params"], batch["x"])
    ).square().mean(1)
    return {"loss": metrics.weighted(each + extra, weight)}


def with_input_gradient(model, batch, context):
    x = batch["x"].clone().requires_grad_()
    each = losses.cross_entropy(model(x), batch["y"])
    (slopes,) = torch.autograd.grad(each.sum(), x, create_graph=True)
    return {"loss": metrics.weighted(each + slopes.square().sum(1), batch["weight"])}


def normalising(state, end):
    weight = state["params"]["head.weight"]
    velocity = state["opt"]["momentum"]["velocity"]["head.weight"]
    changes = {"head.weight": weight / weight.norm() + velocity / velocity.norm(), "stem.bias": weight[0]}
    return replace(state, params=state["params"] | changes)


CASES = {
    "awkward": {
        "model": Awkward,
        "loss": penalised,
        "optimizer": optim.adamw(0.01, eps=1e-3),
        "accumulate": 2,
    },
    "complex": {"model": Spectral},
    "second derivative": {"loss": with_input_gradient, "after_epoch": normalising},
    "recomputed": {"norm": True, "sync_bn": True, "recompute": True, "shard_optimizer": True},
    "torch's": {"optimizer": optim.from_torch(torch.optim.RMSprop, lr=0.01, momentum=0.5)},
}


class Scores(Observer):
    def on_evaluated(self, state, metrics, improved):
        self.last = metrics


def all_trained():
    found = {}
    for name, case in CASES.items():
        task = toy_task(average=Average(0.5), clip_norm=0.3, epochs=1, shard_parameters=True, **case)
        task = dataclasses.replace(task, recipe=dataclasses.replace(task.recipe, batch_size=5))
        scores = Scores()
        state = fit(task, double(init_state(task)), toy_data(val=7), observer=scores)
        leaves = tree.flatten(state)
        assert Gathered not in map(type, leaves.values())
        cuts = layout_of(task, trainable_names(task)).cuts(state)
        if distributed.world_size() > 1:
            assert all(path in cuts for path, x in leaves.items() if x.ndim > 1), name
        found[name] = leaves | {path: gather_on_main(leaves[path], cut) for path, cut in cuts.items()}
        found[name]["score"] = torch.tensor(scores.last["val/loss"])
    return found


@pytest.mark.parametrize("size", [2, 3])
def test_training_and_evaluation_are_those_of_one_process(size):
    torch.testing.assert_close(results(size, all_trained)[0], all_trained(), rtol=1e-8, atol=1e-10)


def most_held(precision):
    """How many gathered weights, casts of them and whole gradients exist whenever another is gathered."""
    task = toy_task(model=lambda: nn.Sequential(nn.Linear(4, 37), *(nn.Linear(37, 37) for _ in range(6))))
    task = dataclasses.replace(
        task, recipe=dataclasses.replace(task.recipe, shard_parameters=True, precision=precision)
    )
    check_purity(task)
    gather, wholes, counts = Gathered.whole, [], []

    def noting(self):
        gradients = [
            x for x in gc.get_objects() if isinstance(x, Gathered) and x.is_leaf and x.grad is not None
        ]
        counts.append(len(gradients) + sum(x() is not None for x in wholes))
        whole = gather(self)
        if storage_identity(whole) != storage_identity(gathered._block):
            wholes.append(weakref.ref(whole.untyped_storage()))
        return whole

    gc.freeze()
    Gathered.whole = noting
    make_train_step(task)(init_state(task), task.example_batch())
    return counts


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_weight_is_gathered_once_for_each_direction_and_freed_at_once(precision):
    counts = results(2, most_held, precision)[0]
    # The first layer's input needs no gradient. gloo's thread may let go of the last tensor a little late.
    assert len(counts) == 13 and max(counts) <= 1


class Experts(nn.ModuleList):
    def __init__(self):
        super().__init__([nn.Linear(4, 3), nn.Linear(4, 3)])

    def forward(self, x):
        return self[distributed.rank()](x)


def reading_alone(state, end):
    if distributed.is_main():
        state["params"]["head.weight"].tolist()
    return state


def refusals():
    def step(**changes):
        task = toy_task(shard_parameters=True, **changes)
        make_train_step(task)(init_state(task), task.example_batch())

    def writing(model, batch, context):
        model.head.weight.data[0].mul_(2)
        return toy_loss(model, batch, context)

    with pytest.raises(UnsupportedModule, match="The processes use different parameters"):
        step(model=Experts)
    with pytest.raises(UnsupportedModule, match=r"head\.weight is changed in place"):
        step(loss=writing)
    with pytest.raises(UnsupportedModule, match=r"head\.weight is changed in place"):
        step(loss=lambda model, batch, context: setattr(model.head.weight, "data", torch.ones(3, 8)))
    with pytest.raises(ValueError, match="read-only"):
        step(loss=lambda model, batch, context: model.head.weight.detach().numpy().fill(0))
    with pytest.raises(InvalidArgument, match="scripted layers"):
        step(model=lambda: torch.jit.script(nn.Linear(4, 3)))
    lonely = toy_task(shard_parameters=True, after_epoch=reading_alone)
    with pytest.raises(UnsupportedModule, match="The processes use different parameters"):
        fit(lonely, init_state(lonely), toy_data())

    def penalty_on_one(model, batch, context):
        each = model(batch["x"]).sum(1) + (model.head.weight.norm() if distributed.rank() else 0)
        return {"loss": metrics.weighted(each, batch["weight"])}

    def sample_on_main(runner, data, split):
        return distributed.from_main(lambda: runner(lambda model: {"x": model(torch.ones(4)).sum()}))

    with pytest.raises(UnsupportedModule, match="The processes use different parameters"):
        step(loss=penalty_on_one)
    lonely = toy_task(shard_parameters=True, evaluate=sample_on_main)
    with pytest.raises(UnsupportedModule, match="The processes use different parameters"):
        fit(lonely, init_state(lonely), toy_data(val=2))
    with pytest.raises(InvalidArgument, match="needs whole tensors"):
        step(optimizer=optim.from_torch(torch.optim.Adafactor))
    with pytest.raises(InvalidArgument, match="a step of the task's own"):
        step(make_step=lambda parts: None)


def test_what_would_go_wrong_is_refused():
    results(2, refusals)


def build(config, spec=None):
    task = toy_project.build(config, spec)
    recipe = dataclasses.replace(
        task.recipe, shard_parameters=config.train.shard_parameters, average=Average(0.5)
    )

    def figures(state, data):
        assert state["params"]["embed.weight"].shape == state["ema"]["params"]["embed.weight"].shape == (7, 4)
        return []

    return dataclasses.replace(
        task, model=Awkward, figures=figures, recipe=recipe, optimizer=optim.adamw(0.01, eps=1e-3)
    )


def command(*flags):
    parts.FEWEST_FROZEN_BYTES = 1
    assert run(dataclasses.replace(toy_project.PROJECT, build=build), flags) == 0


def test_a_run_moves_between_process_counts_and_in_and_out_of_sharding(tmp_path):
    def train(name, *legs):
        for size, is_sharded, stop in legs:
            flags = [f"--config.train.shard_parameters={is_sharded}", f"--config.train.stop_at_step={stop}"]
            with Ranks(size, command, f"--workdir={tmp_path / name}", *flags) as ranks:
                ranks.succeed()
        return final_state(tmp_path / name)

    whole = train("whole", (2, True, 0))
    assert len(list(tmp_path.glob("whole/checkpoints/frozen-*/*"))) == 2
    assert_identical(train("stopped", (2, True, 5), (2, True, 0)), whole)
    moved = train("moved", (3, True, 3), (2, False, 7), (2, True, 11), (1, True, 0))
    torch.testing.assert_close(moved, whole, rtol=1e-4, atol=1e-5)
    weights = [load_file(tmp_path / name / "last.safetensors") for name in ("moved", "whole")]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)
    with Ranks(3, command, f"--workdir={tmp_path / 'whole'}", "--mode=eval") as ranks:
        ranks.succeed()
    scores = [read_json(tmp_path / "whole" / name)["metrics"] for name in ("eval.json", "summary.json")]
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)


def predicted_apart(workdir):
    def predict(runner, path, flags):
        return [{"is_whole": runner(lambda model: not isinstance(model.custom, Gathered))}]

    project = dataclasses.replace(
        toy_project.PROJECT, build=lambda *args: dataclasses.replace(build(*args), predict=predict)
    )
    overrides = {"train.shard_parameters": True, "train.steps": 1, "log.writers": ()}
    return runs.train(project, None, workdir, overrides=overrides).predict()


def test_a_run_predicts_from_python_with_whole_weights(tmp_path):
    assert results(2, predicted_apart, tmp_path)[0] == [{"is_whole": True}]


@pytest.mark.parametrize("name", quick_first(*PROJECTS))
@pytest.mark.thorough
def test_each_project_trains_and_reports_with_sharded_parameters(tmp_path, name):
    for workdir, is_sharded in (("sharded", True), ("whole", False)):
        flags = [f"--config.train.shard_parameters={is_sharded}", "--config.train.stop_at_step=2"]
        run_command(2, name, "--config=smoke", *flags, f"--workdir={tmp_path / workdir}")
    found = [read_json(tmp_path / x / "summary.json")["metrics"] for x in ("sharded", "whole")]
    assert found[0] == pytest.approx(found[1], rel=1e-2, abs=1e-3)
