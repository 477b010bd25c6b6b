"""The models, the step and the learning-rate schedule."""

import pytest
import torch

from core import rng, testing
from core.model import initialize
from core.optim import Clock
from core.train import init_state, make_train_step
from projects.classification.configs import defaults, smoke
from projects.classification.main import PROJECT
from projects.classification.model import build_model, output_layer
from projects.classification.task import build, optimization
from tests.helpers import double, read_json, relative_error, vector

FAMILIES = [
    "mlp",
    "convnet",
    "vgg16",
    "resnet20",
    "resnet18",
    "mobilenetv1",
    "mobilenetv2",
    "mobilenetv3-small",
    "vit-tiny",
]


def small_task(name, **train):
    """On MNIST's 28 pixels, which most models have to round up."""
    model = {"name": name, "hidden_channels": 16, "depth_multiplier": 0.3, "dropout": 0.1, "drop_path": 0.1}
    return build(defaults(data={"dataset": "mnist"}, model=model, train={"batch_size": 4, **train}))


@pytest.mark.thorough
def test_the_demo_learns_digits(cli, tmp_path):
    cli(PROJECT, "--workdir=.")
    assert read_json(tmp_path / "summary.json")["metrics"]["test/top1"] >= 97


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_trains_all_its_parameters(name):
    task = small_task(name)
    testing.check_gradients(task, task.example_batch(size=8))
    params = init_state(task)["params"]
    per_class = [key for key, param in params.items() if len(param) == 10]
    assert per_class == [key for key in params if key.startswith(f"{output_layer(name)}.")]


@pytest.mark.parametrize("name", ["convnet", "resnet20", "mobilenetv3-small", "vit-tiny"])
def test_recomputation_gives_the_same_step(name):
    def state_after_a_step(recompute):
        task = small_task(name, recompute=recompute)
        return make_train_step(task)(init_state(task), task.example_batch())[0]

    testing.assert_identical(state_after_a_step(False), state_after_a_step(True))


@pytest.mark.thorough
def test_inductor_gives_the_same_step():
    config = smoke.get_config()
    config.optim.warmup_steps = 0
    config.augment.mix_probability = 1.0
    plain = build(config)
    config.train.compile = True
    state = double(init_state(plain))
    batch = plain.example_batch()
    eager, _ = make_train_step(plain)(state, batch)
    compiled, _ = make_train_step(build(config))(state, batch)
    # After one step the velocity is the gradient. Augmentation stays in float32, which sets the tolerance.
    expected = vector(eager["opt"]["momentum"]["velocity"])
    assert relative_error(vector(compiled["opt"]["momentum"]["velocity"]), expected) < 1e-5
    torch.testing.assert_close(compiled["buffers"], eager["buffers"], rtol=1e-5, atol=1e-7)


def test_initialisation():
    params = initialize(
        lambda: build_model(defaults(model={"name": "mobilenetv1"}).model, 3, 32, 100), rng.key(0)
    )["params"]
    assert float(params["layers.12.m.0.conv.weight"].std()) == pytest.approx(
        (2 / (9 * 1024)) ** 0.5, rel=0.03
    )
    assert float(params["logits.weight"].std()) == pytest.approx(0.01, rel=0.03)
    assert not params["logits.bias"].any()


@pytest.mark.parametrize(("dataset", "milestones"), [("cifar10", (45, 68)), ("mnist", (30, 59))])
def test_default_milestones(dataset, milestones):
    rate = optimization(
        defaults(data={"dataset": dataset}, train={"epochs": 90}, optim={"warmup_steps": 0})
    ).schedule()
    rates = rate(torch.tensor(1.0), Clock.at(torch.arange(90), 1))
    assert tuple((rates.diff().nonzero().flatten() + 1).tolist()) == milestones


def test_a_milestone_inside_the_warmup_holds():
    rate = optimization(defaults(optim={"milestones": (1,), "warmup_steps": 100})).schedule()
    assert rate(torch.tensor(1.0), Clock.at(torch.tensor([50, 200]), 10)).tolist() == pytest.approx(
        [0.05, 0.1]
    )


def test_layer_decay_shrinks_towards_the_stem():
    config = defaults(model={"name": "resnet20"}, optim={"layer_decay": 0.5})
    factors = init_state(build(config))["opt"]["multipliers"]["hyper"]
    assert (factors["stem.conv.weight"], factors["layers.2.0.m.0.conv.weight"]) == (1 / 16, 1 / 2)
    assert "logits.weight" not in factors
