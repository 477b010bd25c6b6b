import pytest
import torch

from core import optim, tree
from core.errors import UserError
from core.optim import Clock, schedules
from core.testing import assert_identical

CASES = {
    "sgd": (optim.sgd, torch.optim.SGD, {}),
    "momentum": (optim.sgd, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "nesterov": (optim.sgd, torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "adam": (optim.adam, torch.optim.Adam, {"betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}),
    "adam defaults": (optim.adam, torch.optim.Adam, {}),
    "adamw": (optim.adamw, torch.optim.AdamW, {"weight_decay": 0.1}),
}


def compare(ours, make_theirs, before_step=lambda *_: None, dtype=torch.float64):
    """Twenty steps on a loss whose gradient depends on the parameters."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"low.weight": (3, 2), "low.bias": (3,), "high.weight": (2, 2), "scale": ()}
    params = {name: torch.randn(shape, generator=generator, dtype=dtype) for name, shape in shapes.items()}
    reference = {name: param.clone().requires_grad_() for name, param in params.items()}
    state = ours.init(params)
    theirs = make_theirs(reference)
    for step in range(20):
        noise = {name: torch.randn(shape, generator=generator, dtype=dtype) for name, shape in shapes.items()}
        updates, state = ours.update(tree.add(params, noise), state, params, Clock.at(step, 5))
        params = tree.add(params, updates)
        for name, param in reference.items():
            param.grad = param.detach() + noise[name]
        before_step(theirs, reference, step)
        theirs.step()
    tolerance = 1e-12 if dtype == torch.float64 else 1e-6
    torch.testing.assert_close(params, reference, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("case", CASES)
def test_matches_torch(case, dtype):
    ours, theirs, options = CASES[case]
    compare(ours(0.05, **options), lambda params: theirs(params.values(), 0.05, **options), dtype=dtype)


def test_scheduled_rate_and_momentum():
    def set_by_hand(optimizer, params, step):
        optimizer.param_groups[0].update(
            lr=0.1 * 0.5 ** (step // 5 >= 2), momentum=0.5 + 0.4 * min(1, step / 8)
        )

    ours = optim.sgd(
        0.1,
        schedules.step_decay([2], 0.5, "whole_epoch"),
        momentum=0.9,
        momentum_schedule=schedules.warmup(8, "step", 0.5),
        nesterov=True,
    )
    compare(ours, lambda params: torch.optim.SGD(params.values(), 0.1, 0.9, nesterov=True), set_by_hand)


def test_decay_mask_and_layer_decay_match_parameter_groups():
    layers = optim.scale_by_name(optim.layer_decay([["low.*"], ["high.*"]], 0.5))
    groups = {
        "low.weight": (0.025, 0.3),
        "low.bias": (0.025, 0),
        "high.weight": (0.05, 0.3),
        "scale": (0.1, 0),
    }
    compare(
        optim.chain(optim.adamw(0.1, weight_decay=0.3, decayed=optim.kernels), layers),
        lambda p: torch.optim.AdamW(
            [{"params": p[n], "lr": lr, "weight_decay": d} for n, (lr, d) in groups.items()]
        ),
    )


def test_clipping_a_subset_matches_torch():
    compare(
        optim.chain(optim.clip_by_global_norm(3.0, optim.matching("low.*")), optim.sgd(0.1)),
        lambda params: torch.optim.SGD(params.values(), 0.1),
        lambda _, params, step: torch.nn.utils.clip_grad_norm_(
            [params["low.weight"], params["low.bias"]], 3.0
        ),
    )


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(UserError, match=r"'haed\.\*' matches no parameter.*head\.\*"):
        optim.matching("head.*", "haed.*")({"head.weight": torch.ones(1)})


def test_a_chain_refuses_two_owners_of_one_state():
    with pytest.raises(ValueError, match="rate"):
        optim.chain(optim.sgd(0.1), optim.scale_by_rate(1.0)).init({"w": torch.ones(1)})


def test_cosine_matches_torch():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.3)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12, 0.01)
    ours = schedules.cosine(12, "step", floor=0.01)
    for step in range(13):
        assert float(ours(torch.tensor(0.3), Clock.at(step, 5))) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_a_cosine_can_start_after_the_warmup():
    schedule = schedules.compose(
        schedules.cosine(6, "epoch", start=2, floor=0.2), schedules.warmup(2, "epoch")
    )
    rates = [float(schedule(torch.tensor(1.0), Clock.at(step, 2))) for step in (0, 1, 4, 8, 12)]
    assert rates == pytest.approx([0, 0.25, 1, 0.6, 0.2])


@pytest.mark.parametrize("clipped", [False, True])
@pytest.mark.parametrize("make", [optim.sgd, optim.adam, optim.adamw])
def test_a_few_parameters_at_a_time_give_the_same_bits(monkeypatch, make, clipped):
    monkeypatch.setattr("core.optim.applying.GROUP_BYTES", 20)
    optimizer = optim.chain(
        *[optim.clip_by_global_norm(0.1)] * clipped,
        make(0.1, weight_decay=0.1, decayed=optim.matching("b*")),
        optim.scale_by_name(lambda _: {"c": 0.5}),
    )
    params = {name: torch.linspace(-1, 2, size) for name, size in zip("abcd", (2, 3, 9, 1), strict=True)}
    state = optimizer.init(params)
    for step in range(3):
        grads = tree.map_leaves(torch.sin, params)
        clock = Clock.at(step, 5)
        updates, whole = optimizer.update(grads, state, params, clock)
        expected = {"params": tree.add(params, updates), "state": whole}
        params, state = optim.apply_gradients(optimizer, grads, state, params, clock)
        assert_identical({"params": params, "state": state}, expected)
