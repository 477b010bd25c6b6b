"""Synchronised batch norm beside torch's own, and what it costs."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from core import distributed, rng
from core.model.batch_norm import TrainingBatchNorm
from tests.processes import results


def pair(shape, rows, dtype=torch.float64, **options):
    """Our layer with padding after `rows`, torch's, and an input."""
    theirs = {2: nn.BatchNorm1d, 4: nn.BatchNorm2d}[len(shape)](shape[1], **options).to(dtype)
    ours = copy.deepcopy(theirs)

    def forward(x):
        with TrainingBatchNorm([ours], weight.to(x.device)):
            return type(ours).forward(ours, x)

    weight = (torch.arange(shape[0]) < rows).float()
    ours.forward = forward
    return ours, theirs, 3 + rng.normal(rng.key(0), shape).to(dtype)


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"momentum": None}])
@pytest.mark.parametrize("rows", [5, 3])
@pytest.mark.parametrize("shape", [(5, 3), (5, 3, 2, 4)])
def test_first_and_second_derivatives(shape, rows, options):
    ours, theirs, x = pair(shape, rows, **options)
    found = []
    for layer, given in ((ours, len(x)), (theirs, rows)):
        leaves = [x.clone().requires_grad_(), *layer.parameters()]
        first = torch.autograd.grad(layer(leaves[0][:given])[:rows].sin().sum(), leaves)
        [slope] = torch.autograd.grad(
            layer(leaves[0][:given])[:rows].sin().sum(), leaves[0], create_graph=True
        )
        found.append((first, torch.autograd.grad(slope.square().sum(), leaves), dict(layer.state_dict())))
    torch.testing.assert_close(*found, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_inputs_have_float32_statistics(dtype):
    ours, theirs, x = pair((5, 3, 2, 4), 4, torch.float32)
    x = (100 * x).to(dtype).requires_grad_()
    outputs = ours(x)[:4], theirs(x[:4])
    grads = [torch.autograd.grad(output.float().sin().sum(), x)[0] for output in outputs]
    torch.testing.assert_close(ours.running_var, theirs.running_var)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*grads, rtol=0.03, atol=2e-4)


def test_a_large_mean_costs_the_variance_no_digits():
    ours, theirs, x = pair((5, 3, 2, 4), 5, torch.float32)
    ours(x + 3000), theirs.double()((x + 3000).double())
    torch.testing.assert_close(ours.running_var, theirs.running_var.float(), rtol=1e-4, atol=0)


class Tally(TorchDispatchMode):
    def __init__(self, size):
        super().__init__()
        self.size = size
        self.operators = 0
        self.large = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or "empty" in func.__name__ or "detach" in func.__name__):
            self.operators += 1
            self.large += any(torch.is_tensor(x) and x.numel() >= self.size for x in tree_leaves(args))
        return func(*args, **(kwargs or {}))


def cost():
    """(operators, those on full activations, the bytes kept for the backward pass over the input's)."""
    layer, _, x = pair((4, 8, 16, 16), 4, torch.float32)
    x = (x + distributed.rank()).requires_grad_()
    kept = []
    layer(x)
    with Tally(x.numel()) as tally:
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved) or saved, lambda x: x):
            output = layer(x)
        torch.autograd.grad(output, [x, layer.weight, layer.bias], x.detach())
    return tally.operators, tally.large, sum(saved.nbytes for saved in kept) / x.nbytes


def test_the_cost_is_within_one_and_a_half_times_torchs():
    operators, large, kept = results(2, cost)[0]
    assert operators <= 1.5 * 15 and large <= 1.5 * 4 and kept <= 1.5, (operators, large, kept)


def test_no_value_is_read_on_the_host():
    layer, _, x = pair((5, 3), 4, torch.float32)
    output = layer.to("meta")(x.to("meta").requires_grad_())
    output.sum().backward()
    assert layer.weight.grad.shape == (3,)
