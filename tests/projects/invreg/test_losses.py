"""The margin head and the partition objective, against their definitions and at their edges."""

import functools
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from core import distributed, losses, rng
from projects.invreg.configs import defaults
from projects.invreg.losses.partition_objective import CONSTRAINTS, partition_objective
from projects.invreg.model.cifp import find_false_positives
from projects.invreg.model.head import MARGINS, MarginHead
from tests.benchmarks.baselines import written_out_objective
from tests.processes import results

ROUTES = (MarginHead.by_definition, MarginHead.in_closed_form)


def make_head(margin_type, cifp, identities=30):
    head = MarginHead(8, identities, defaults(head={"margin_type": margin_type, "cifp": cifp}).head)
    head.kernel.data = rng.normal(rng.key(0), (8, identities)).double()
    return head


def penalised(route, head, embeddings, labels, weight):
    """The scores, and the gradients of the loss plus both penalties."""
    embeddings = embeddings.detach().requires_grad_()
    scores = route(head, embeddings, labels, weight)
    environments = torch.eye(3)[labels % 2] * weight[:, None]  # The third is empty.
    total = (scores.loss * weight).sum() + losses.slope_penalty(scores.slope, environments)
    total = total + losses.variance_penalty(scores.loss, environments)
    return *scores, *torch.autograd.grad(total, [embeddings, head.kernel])


@pytest.mark.parametrize("identities", [2, 30])
@pytest.mark.parametrize(("margin_type", "cifp"), list(itertools.product(MARGINS, [False, True])))
def test_the_closed_form_has_the_definitions_gradients(margin_type, cifp, identities):
    head = make_head(margin_type, cifp, identities)
    labels = rng.randint(rng.key(1), identities, (12,))
    pull_to_target = torch.linspace(-1, 3, 12)[:, None]
    embeddings = rng.normal(rng.key(2), (12, 8)) + head.kernel.T[labels] * pull_to_target
    weight = (torch.arange(12) < 10).double()
    expected, found = (penalised(route, head, embeddings, labels, weight) for route in ROUTES)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9, check_dtype=False)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, -1, -1), (1, -1, 0)])
@pytest.mark.parametrize("margin_type", MARGINS)
def test_everything_is_finite_at_cosines_of_one(margin_type, signs, route):
    # With all signs negative, CIFP has no eligible pair.
    head = make_head(margin_type, cifp=True).float()
    labels = torch.arange(3)
    head.kernel.data[:, :3] = torch.eye(8, 3)
    embeddings = torch.eye(3, 8) * torch.tensor(signs)[:, None]
    assert all(x.isfinite().all() for x in penalised(route, head, embeddings, labels, torch.ones(3)))


def objective_with(**options):
    return functools.partial(partition_objective, defaults(partition=options).partition)


OBJECTIVES = [
    objective_with(loss_mode=loss, penalty_mode=penalty, constraint=kind, normalize=kind != "confident")
    for loss, penalty, kind in itertools.product(("v1", "v2"), ("v1", "v2"), CONSTRAINTS)
]


@pytest.mark.parametrize("labels", [(0, 0, 1, 1, 2), (0, 1, 2, 3, 3), (0, 1, 2), (0, 0), (0,)])
def test_partition_objectives_are_finite_when_saturated_or_without_anchors(labels):
    labels, features = torch.tensor(labels), rng.normal(rng.key(0), (len(labels), 4))
    for objective, lean in itertools.product(OBJECTIVES, (0.0, 500.0)):
        logits = (rng.normal(rng.key(1), (4, 2)) + torch.tensor([lean, 0])).requires_grad_()
        value = objective(logits, features, labels, torch.ones(len(labels))).objective
        assert value.isfinite() and torch.autograd.grad(value, logits)[0].isfinite().all(), objective


def partition_gradients():
    """Seven rows, which three processes pad to nine."""
    processes = distributed.world_size()
    rows = distributed.own_rows(math.ceil(7 / processes), "cpu")
    features = rng.normal(rng.key(0), (7, 4)).double()
    labels = torch.tensor([0, 1, 2, 0, 1, 3, 0])
    found = []
    for objective in OBJECTIVES:
        logits = rng.normal(rng.key(1), (4, 2)).double().requires_grad_()
        value = objective(logits, features[rows % 7], labels[rows % 7], (rows < 7).double()).objective
        [gradient] = torch.autograd.grad(value / processes, logits)
        found += [value.detach(), distributed.all_reduce(gradient)]
    return found


def test_partition_objectives_are_global():
    torch.testing.assert_close(
        results(3, partition_gradients)[2], partition_gradients(), rtol=1e-8, atol=1e-12
    )


def test_the_tiled_objective_matches_the_formula_written_out(monkeypatch):
    monkeypatch.setattr("projects.invreg.losses.partition_objective._TILE", 16)
    features = rng.normal(rng.key(0), (50, 6)).double()
    labels = rng.randint(rng.key(1), 20, (50,))
    logits = rng.normal(rng.key(2), (20, 3)).double().requires_grad_()
    ours = objective_with()(logits, features, labels, torch.ones(50)).objective
    expected = written_out_objective(logits, features, labels)
    torch.testing.assert_close(ours, expected, rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(
        torch.autograd.grad(ours, logits), torch.autograd.grad(expected, logits), rtol=1e-10, atol=1e-12
    )


@settings(max_examples=20)
@given(seed=st.integers(0, 1000), batch=st.integers(1, 9), classes=st.integers(2, 60))
def test_false_positives_are_the_largest_eligible_cosines(seed, batch, classes):
    # No two are equal.
    cosines = torch.linspace(-1, 1, batch * classes)[rng.permutation(rng.key(seed), batch * classes)]
    cosines = cosines.view(batch, classes)
    labels = rng.randint(rng.key(seed), classes, (batch,)).tolist()
    eligible = []
    for i, row in enumerate(cosines.tolist()):
        eligible += [(cosine, i, j) for j, cosine in enumerate(row) if cosine < row[labels[i]]]
    rank = math.ceil(len(eligible) / (classes - 1))
    expected = [(i, j) for _, i, j in sorted(eligible, reverse=True)[: rank - 1]]

    found = find_false_positives(cosines, torch.tensor(labels), torch.ones(batch))
    is_member = found.members.any(0)
    assert list(zip(found.rows[is_member], found.columns[is_member], strict=True)) == expected


def test_identities_past_the_last_whole_number_of_float32_stay_apart():
    features = rng.normal(rng.key(0), (8, 4))
    small = torch.arange(4).repeat(2)
    logits = torch.tensor([0.3, -0.2]).expand(2**24 + 4, 2)
    expected = objective_with()(logits, features, small, torch.ones(8))
    found = objective_with()(logits, features, small + 2**24, torch.ones(8))
    assert torch.equal(found.losses, expected.losses)
