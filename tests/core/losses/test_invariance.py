import functools
import math

import pytest
import torch

from core import losses, rng

ENVIRONMENTS = torch.tensor([[1.0, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, 0]], dtype=torch.float64)
cross_entropy = functools.partial(torch.nn.functional.cross_entropy, reduction="none")


def squared_error(outputs, targets):
    return (outputs - targets) ** 2


def test_the_irm_penalty_and_its_gradient_by_hand():
    outputs = torch.tensor([1.0, 2, 3, 99], dtype=torch.float64, requires_grad=True)
    penalty = losses.irm_penalty(squared_error, outputs, torch.ones(4), environments=ENVIRONMENTS)
    # Slopes 2x(x − 1) = 0, 4, 12 give the means 2 and 12. A slope's own derivative is 4x − 2.
    assert penalty.item() == (2**2 + 12**2) / 2
    assert torch.autograd.grad(penalty, outputs)[0].tolist() == [2 * 2 / 2, 2 * 6 / 2, 12 * 10, 0]


@pytest.mark.parametrize(("rows", "expected"), [(4, 4.5), (2, 0), (0, 0)])
def test_the_variance_is_over_the_environments_that_are_present(rows, expected):
    values = torch.tensor([1.0, 3, 5, torch.nan], dtype=torch.float64, requires_grad=True)
    penalty = losses.variance_penalty(values, ENVIRONMENTS * (torch.arange(4) < rows)[:, None])
    assert penalty.item() == expected
    assert torch.autograd.grad(penalty, values)[0].isfinite().all()


@pytest.mark.parametrize("size", [1, 3])
def test_a_contrastive_loss_without_anchors_is_zero(size):
    features = rng.normal(rng.key(0), (size, 4)).requires_grad_()
    loss = losses.supervised_contrastive(features, torch.arange(size), torch.ones(size), 0.3).mean()
    assert loss == 0 and not torch.autograd.grad(loss, features)[0].any()


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum, lambda values: values.mean()[None]])
def test_a_loss_that_is_already_reduced_is_refused(reduce):
    def loss(outputs, targets):
        return reduce(squared_error(outputs, targets))

    with pytest.raises(ValueError, match="a loss for each of the 4 examples"):
        losses.irm_penalty(loss, torch.ones(4), torch.zeros(4), environments=ENVIRONMENTS)


def test_group_dro_and_its_gradient_by_hand():
    values = torch.tensor([1.0, 3, 5, torch.nan], dtype=torch.float64, requires_grad=True)
    before = torch.tensor([0.5, 0.25, 0.25], dtype=torch.float64)
    risk, logits = losses.group_dro(values, ENVIRONMENTS, before.log(), math.log(2))
    # The risks 2, none and 5 multiply q by 4, 1 and 32, which gives 2, 1/4 and 8.
    q = torch.tensor([8, 1, 32], dtype=torch.float64) / 41
    torch.testing.assert_close(logits.exp(), q)
    torch.testing.assert_close(risk, 2 * q[0] + 5 * q[2])
    assert torch.autograd.grad(risk, values)[0].tolist() == pytest.approx([4 / 41, 4 / 41, 32 / 41, 0])


def test_fishr_by_hand():
    # With ℓ = o²/2 a gradient is o · [h, 1]: (2, 1) and (2, 2) in one environment, and (3, 3) alone.
    outputs = torch.tensor([1.0, 2, 3, 99], dtype=torch.float64, requires_grad=True)
    features = torch.tensor([[2.0], [1], [1], [7]], dtype=torch.float64)
    penalty = losses.fishr_penalty(lambda x: x**2 / 2, outputs, features, environments=ENVIRONMENTS)
    # The variances (0, v) and (0, 0), with v = (o₁ − o₂)²/4, give v²/2, whose slope is ±v/2.
    assert penalty.item() == 1 / 32
    assert torch.autograd.grad(penalty, outputs)[0].tolist() == [-1 / 8, 1 / 8, 0, 0]


def test_fishr_has_the_gradient_of_its_definition_with_a_gradient_for_each_example():
    features = rng.normal(rng.key(0), (9, 4)).double().requires_grad_()
    layer = torch.nn.Linear(4, 3).double()
    labels = torch.arange(9) % 3
    logits = layer(features)
    each = [
        torch.autograd.grad(x, layer.parameters(), create_graph=True) for x in cross_entropy(logits, labels)
    ]
    flat = torch.stack([torch.cat([weight.flatten(), bias]) for weight, bias in each])
    variances = torch.stack([part.var(0, correction=0) for part in flat.split([2, 3, 4])])
    expected = (variances - variances.mean(0)).square().sum()
    environments = torch.eye(3).repeat_interleave(torch.tensor([2, 3, 4]), 0)
    actual = losses.fishr_penalty(cross_entropy, layer(features), features, labels, environments=environments)
    inputs = [features, *layer.parameters()]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs))
