"""The shared `optim` section, against `torch.optim` and hand calculations."""

import pytest
import torch

from core import optim
from core.config import Optimization, base_config, optim_section
from core.errors import UserError
from core.optim import Clock


def config_with(**keys):
    config = base_config(optim=optim_section(**keys))
    config.train.epochs = 6
    return config


def rates(epochs, **keys):
    """The schedule's values from a base rate of 1, with 10 batches in an epoch."""
    schedule = Optimization.from_config(config_with(lr=1.0, **keys)).schedule()
    base = torch.tensor(1.0, dtype=torch.float64)
    return [float(schedule(base, Clock.at(round(10 * epoch), 10))) for epoch in epochs]


@pytest.mark.parametrize("name", ["cos", "cosine"])
def test_a_cosine_follows_its_warm_up_down_to_the_floor(name):
    found = rates([0, 1, 2, 4, 6], schedule=name, warmup_epochs=2.0, warmup_lr=0.5, min_lr=0.2)
    assert found == pytest.approx([0.5, 0.75, 1, 0.6, 0.2])


def test_steps_fall_at_milestones_or_at_an_interval():
    assert rates([0.9, 1, 2.9, 3], schedule="step", milestones=(1, 3)) == pytest.approx([1, 0.1, 0.1, 0.01])
    by_steps = rates([0.4, 0.5], schedule="step", milestones=(5,), milestone_unit="step")
    assert by_steps == pytest.approx([1, 0.1])
    assert rates([1.9, 2, 4], schedule="step", step_epochs=2, factor=0.5) == [1, 0.5, 0.25]


def test_plateau_is_refused_for_a_task_that_would_never_lower_its_rate():
    config = config_with(schedule="plateau")
    with pytest.raises(UserError, match=r"optim\.schedule"):
        Optimization.from_config(config)
    schedule = Optimization.from_config(config, has_plateau=True).schedule()
    assert schedule(torch.tensor(1.0), Clock.at(40, 10)) == 1


@pytest.mark.parametrize(
    ("name", "torch_class", "options"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
        ("adam", torch.optim.Adam, {"betas": (0.7, 0.9), "eps": 1e-3}),
        ("adamw", torch.optim.AdamW, {"betas": (0.7, 0.9), "eps": 1e-3}),
    ],
)
def test_an_optimiser_with_layer_decay_matches_torchs_parameter_groups(name, torch_class, options):
    params = {"stem.weight": torch.tensor([1.0, -2.0]), "head.weight": torch.tensor([3.0, 0.5])}
    stem, head = (param.clone() for param in params.values())
    groups = [{"params": [stem], "lr": 0.05}, {"params": [head]}]
    reference = torch_class(groups, lr=0.1, weight_decay=0.3, **options)
    multipliers = optim.layer_decay([["stem.*"]], 0.5)
    keys = (
        {"momentum": 0.8, "nesterov": True} if name == "sgd" else {"momentum": 0.7, "beta2": 0.9, "eps": 1e-3}
    )
    config = config_with(name=name, lr=0.1, weight_decay=0.3, layer_decay=0.5, **keys)
    optimizer = Optimization.from_config(config).optimizer(lambda decay: multipliers)
    state = optimizer.init(params)
    for step in range(3):
        grads = {key: param.sin() for key, param in params.items()}
        params, state = optim.apply_gradients(optimizer, grads, state, params, Clock.at(step, 10))
        stem.grad = stem.sin()
        head.grad = head.sin()
        reference.step()
    torch.testing.assert_close(params, {"stem.weight": stem, "head.weight": head})


def test_layer_decay_can_list_the_head_and_pass_over_a_frozen_layer():
    params = dict.fromkeys(["embed.weight", "blocks.1.weight", "head.weight"], torch.zeros(1))
    layers = [["embed.*"], ["blocks.0.*"], ["blocks.1.*"]]
    multipliers = optim.layer_decay(lambda params: layers, 0.5, strict=False, include_head=True)
    assert multipliers(params) == {"embed.weight": 0.125, "blocks.1.weight": 0.5, "head.weight": 1}
    with pytest.raises(UserError, match=r"'blocks\.0\.\*' matches no parameter"):
        optim.layer_decay(layers, 0.5)(params)


def test_a_cosine_in_batches_needs_the_length_of_an_epoch():
    config = config_with(lr=1.0, schedule="cosine", cosine_unit="batch")
    with pytest.raises(UserError, match="cosine_unit"):
        Optimization.from_config(config).schedule()
    schedule = Optimization.from_config(config, batches_per_epoch=10).schedule()
    assert float(schedule(torch.tensor(1.0), Clock.at(30, 10))) == pytest.approx(0.5)


@pytest.mark.parametrize("key", ["warmup_lr", "final_lr_ratio"])
def test_coswarm_refuses_keys_that_it_would_ignore(key):
    with pytest.raises(UserError, match=key):
        Optimization.from_config(config_with(schedule="coswarm", **{key: 0.01}))


@pytest.mark.parametrize(("key", "value"), [("schedule", "linear"), ("name", "rmsprop")])
def test_unknown_names_are_refused(key, value):
    with pytest.raises(UserError, match=f"optim.{key}"):
        Optimization.from_config(config_with(**{key: value}))
