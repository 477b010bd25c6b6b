"""`partition`, Muon and Lion."""

import pytest
import torch

from core import optim, rng
from core.errors import InvalidArgument
from core.optim import Clock, applying
from core.testing import assert_identical
from core.train import Plateau, fit, init_state
from tests.helpers import toy_data, toy_task

SHAPES = {"tall": (12, 5), "wide": (3, 9), "square": (6, 6)}


def drawn(number, shapes=SHAPES):
    return {name: rng.normal(rng.key(number, name), shape).double() for name, shape in shapes.items()}


def updated(optimizer, shapes=SHAPES, steps=4):
    params = drawn(0, shapes)
    state = optimizer.init(params)
    for step in range(steps):
        params, state = optim.apply_gradients(
            optimizer, drawn(1 + step, shapes), state, params, Clock.at(step, 1)
        )
    return params, state


@pytest.mark.parametrize(("nesterov", "adjustment"), [(True, "original"), (False, "match_rms_adamw")])
def test_muon_follows_torchs(nesterov, adjustment):
    params = {name: x.requires_grad_() for name, x in drawn(0).items()}
    theirs = torch.optim.Muon(params.values(), 0.05, momentum=0.9, nesterov=nesterov, adjust_lr_fn=adjustment)
    for step in range(4):
        for name, gradient in drawn(1 + step).items():
            params[name].grad = gradient
        theirs.step()
    ours = optim.muon(0.05, momentum=0.9, nesterov=nesterov, adjustment=adjustment)
    torch.testing.assert_close(updated(ours)[0], params, rtol=1e-10, atol=1e-12)


def test_muon_takes_a_kernel_as_a_matrix_and_refuses_a_vector():
    muon = optim.muon(0.1, dtype=torch.float64)
    kernel, matrix = (updated(muon, {"w": shape})[0]["w"] for shape in ((4, 2, 3, 3), (4, 18)))
    assert torch.equal(kernel.flatten(1), matrix)
    with pytest.raises(InvalidArgument, match="unlike bias"):
        muon.init({"bias": torch.zeros(3)})


def test_lion_by_hand():
    lion = optim.lion(0.1, betas=(0.5, 0.75), weight_decay=0.5)
    params = {"w": torch.tensor([1.0, 2.0, 0.0])}
    state = lion.init(params)
    # The first step's signs are (1, −1, 0), which leave (0.85, 2, 0) and a mean of (1, −1, 0).
    # The second's are those of (0.5 − 0.25, −0.5 + 1, 0), so the first goes against its gradient.
    for gradient in ([4.0, -4.0, 0.0], [-0.5, 2.0, 0.0]):
        params, state = optim.apply_gradients(
            lion, {"w": torch.tensor(gradient)}, state, params, Clock.at(0, 1)
        )
    assert params["w"].tolist() == pytest.approx([0.85 - 0.1 * 1.425, 2 - 0.1 * 2, 0])
    assert state["lion"]["mean"]["w"].tolist() == [0.625, -0.25, 0]


@pytest.mark.parametrize("clipped", [False, True])
def test_each_group_is_updated_as_it_would_be_alone_whatever_the_cpus_grouping(monkeypatch, clipped):
    clip = optim.clip_by_global_norm(0.1) if clipped else optim.chain()
    first = optim.chain(clip, optim.sgd(0.1, momentum=0.9))
    second = optim.muon(0.1)
    two = optim.matching("tall", "square")
    whole = optim.partition({"a": (two, first), "b": (optim.other_than(two), second)})
    pair, pair_state = updated(first, {name: SHAPES[name] for name in ("tall", "square")})
    alone, alone_state = updated(second, {"wide": SHAPES["wide"]})
    monkeypatch.setattr(applying, "GROUP_BYTES", 1)
    params, state = updated(whole)
    assert_identical(params, {name: (pair | alone)[name] for name in params})
    assert_identical(state["groups"]["a"]["state"], pair_state)
    assert_identical(state["groups"]["b"]["state"], alone_state)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [(("tall", "wide"), "No group of the optimiser has square"), (("*", "w*"), r"wide \(in a and b\)")],
)
def test_a_parameter_in_no_group_or_in_two(patterns, message):
    groups = {name: (optim.matching(x), optim.sgd(0.1)) for name, x in zip("ab", patterns, strict=True)}
    with pytest.raises(InvalidArgument, match=message):
        optim.partition(groups).init(drawn(0))


def test_plateau_lowers_every_groups_rate():
    head = optim.matching("head.*")
    plateau = Plateau(factor=0.5, patience=0, threshold=1.0)
    groups = {"head": (head, optim.adam(0.1)), "body": (optim.other_than(head), optim.lion(0.01))}
    task = toy_task(optimizer=optim.partition(groups), extras=plateau.extras, after_epoch=plateau.after_epoch)
    found = fit(task, init_state(task), toy_data())["opt"]["groups"]
    assert [float(found[name]["state"]["rate"]["current"]) for name in groups] == [0.05, 0.005]
