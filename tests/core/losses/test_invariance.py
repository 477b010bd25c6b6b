import pytest
import torch

from core import losses, rng

ENVIRONMENTS = torch.tensor([[1.0, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, 0]], dtype=torch.float64)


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
