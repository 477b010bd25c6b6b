"""Optimisers and schedules by name, against `torch.optim` and hand calculations."""

import pytest
import torch

from core import optim
from core.errors import InvalidArgument, UserError
from core.optim import Clock, Warmup, named_optimizer, named_schedule


def rates(schedule, epochs):
    """The schedule's values from a base rate of 1, with 10 batches in an epoch."""
    base = torch.tensor(1.0, dtype=torch.float64)
    return [float(schedule(base, Clock.at(round(10 * epoch), 10))) for epoch in epochs]


@pytest.mark.parametrize("name", ["cos", "cosine"])
def test_a_cosine_follows_its_warm_up_down_to_the_floor(name):
    schedule = named_schedule(name, 6, "epoch", start=2, floor=0.2, warmup=Warmup(20, "batch", 0.5))
    assert rates(schedule, [0, 1, 2, 4, 6]) == pytest.approx([0.5, 0.75, 1, 0.6, 0.2])


def test_steps_fall_at_milestones_or_at_an_interval():
    at_milestones = named_schedule("step", 9, "epoch", milestones=[1, 3])
    assert rates(at_milestones, [0.9, 1, 2.9, 3]) == pytest.approx([1, 0.1, 0.1, 0.01])
    by_steps = named_schedule("step", 9, "epoch", milestones=[5], milestone_unit="step")
    assert rates(by_steps, [0.4, 0.5]) == pytest.approx([1, 0.1])
    at_intervals = named_schedule("step", 9, "epoch", every=2, factor=0.5)
    assert rates(at_intervals, [1.9, 2, 4]) == [1, 0.5, 0.25]


@pytest.mark.parametrize("name", ["constant", "plateau"])
def test_constant_schedules(name):
    assert rates(named_schedule(name, 4, "epoch"), [0, 4]) == [1, 1]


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
    optimizer = named_optimizer(name, 0.1, weight_decay=0.3, multipliers=multipliers, **options)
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


def test_unknown_names_are_refused():
    with pytest.raises(InvalidArgument, match="not 'linear'"):
        named_schedule("linear", 1, "epoch")
    with pytest.raises(InvalidArgument, match="not 'rmsprop'"):
        named_optimizer("rmsprop", 0.1)
