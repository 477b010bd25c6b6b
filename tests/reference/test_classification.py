"""Replays classification.json through the project's importer, task and optimiser."""

import pytest
import torch

from core.inference import Runner
from core.model import Skeleton
from core.nn import channels_last
from core.optim import Clock
from core.storage import read_weights
from core.storage.weights import fit_weights
from core.train import init_state
from projects.classification.configs import defaults
from projects.classification.task import build
from projects.classification.weights import import_weights
from tests.reference.golden import Golden

GOLDEN = Golden("classification")
MODELS = [name for name, case in GOLDEN.cases.items() if "shapes" in case]


def task_for(name, settings):
    model = {key: settings[key] for key in ("hidden_channels", "depth_multiplier") if key in settings}
    spec = {"channels": settings["in_channels"], "classes": list(map(str, range(settings["num_classes"])))}
    return build(defaults(model={"name": name, **model}, data={"image_size": settings["input_size"]}), spec)


def test_every_case_is_replayed():
    assert set(GOLDEN.cases) == {*MODELS, *GOLDEN.named("parameter_counts", "warmup"), "ema_decay"}


@pytest.mark.parametrize("case", MODELS)
def test_logits(case, tmp_path):
    settings = GOLDEN.cases[case]["settings"]
    task = task_for(settings["model_type"], settings)
    upstream = GOLDEN.weights(case)
    for tensor in upstream.values():
        if tensor.ndim == 4:
            tensor *= settings["conv_gain"]
    torch.save(upstream, tmp_path / "upstream.pt")
    weights = read_weights(str(tmp_path / "upstream.pt"), importer=import_weights)
    tensors = fit_weights(weights.tensors, Skeleton(task.model, training=False).shapes(), case)
    runner = Runner(task.model, init_state(task, weights=tensors))
    images = channels_last(GOLDEN.inputs(case)["images"])
    GOLDEN.check(case, {"logits": runner(lambda model: model(images))})


@pytest.mark.parametrize("case", GOLDEN.named("parameter_counts"))
def test_parameter_counts(case):
    def count(name):
        task = task_for(name, GOLDEN.cases[case]["settings"])
        with torch.device("meta"):
            return sum(param.numel() for param in task.model().parameters())

    GOLDEN.check(case, {name: count(name) for name in GOLDEN.cases[case]["outputs"]})


@pytest.mark.parametrize("case", GOLDEN.named("warmup"))
def test_warmup(case):
    settings = GOLDEN.cases[case]["settings"]
    config = defaults(
        train={key: settings[key] for key in ("epochs", "batch_size", "nominal_batch_size")},
        optim={key: settings[key] for key in ("momentum", "warmup_momentum", "warmup_steps", "weight_decay")}
        | {
            "lr": settings["initial_lr"],
            "schedule": "cosine" if settings["cosine_lr"] else "step",
            "milestones": tuple(settings.get("lr_steps", ())),
            "final_lr_ratio": settings.get("final_lr", 0.0),
        },
    )
    task = build(config, {"examples": settings["batches_per_epoch"] * settings["batch_size"]})
    # With a velocity of one and no gradient, the new velocities are μ for a bias and μ + decay for a kernel.
    ones = {
        "layer.weight": torch.ones(1, 1, dtype=torch.float64),
        "layer.bias": torch.ones(1, dtype=torch.float64),
    }
    state = task.optimizer.init(ones)
    state["momentum"]["velocity"] = ones
    found = {"lr": [], "momentum": [], "accumulate": []}
    for batch in GOLDEN.inputs(case)["steps"].tolist():
        clock = Clock.at(0, task.recipe.batches_per_epoch, batch)
        _, after = task.optimizer.update({name: 0 * x for name, x in ones.items()}, state, ones, clock)
        kernel, bias = map(float, after["momentum"]["velocity"].values())
        found["lr"].append(float(after["rate"]["current"]))
        found["momentum"].append(bias)
        found["accumulate"].append(task.recipe.accumulate(batch))
    GOLDEN.check(case, found | {"weight_decay": kernel - bias}, tolerance=1e-6)


def test_ema_decay():
    settings = GOLDEN.cases["ema_decay"]["settings"]
    config = defaults(train={"ema_decay": settings["decay"], "ema_ramp": settings["ramp"]})
    average = build(config).recipe.average
    clock = Clock.at(GOLDEN.inputs("ema_decay")["updates"] - 1, 1)
    decay = average.schedule(torch.tensor(average.decay, dtype=torch.float64), clock)
    GOLDEN.check("ema_decay", {"decay": decay}, tolerance=1e-6)
