"""oneDNN's products against torch's own, in float64."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from core import metrics, optim, rng, testing
from core.model.lazy_copies import copy_on_write, is_untouched
from core.nn import Linear, products
from core.task import Recipe, Task

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="There is no oneDNN.")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Any processor counts as AMD's. The list gets an entry for each product by oneDNN."""
    made = []
    words, product = products._processor(), products.onednn_linear
    monkeypatch.setattr(products, "_processor", lambda: words | {"AuthenticAMD"})
    monkeypatch.setattr(products, "onednn_linear", lambda *args: made.append(1) or product(*args))
    return made


def draw(*shapes):
    return [rng.normal(rng.key(number), shape) for number, shape in enumerate(shapes)]


def derivatives(function, tensors, order=1):
    leaves = [x.clone().requires_grad_() for x in tensors]
    found = [function(*leaves)]
    for number in range(order):
        total = sum((x / x.detach().std()).sin().sum() for x in found[-len(leaves) :])
        found += torch.autograd.grad(total, leaves, create_graph=number < order - 1)
    return [x.detach().double() for x in found]


def assert_near(ours, theirs, tolerance=1e-4):
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() <= tolerance * b.norm()


@pytest.mark.parametrize("widths", [(96, 320), (320, 96)])
def test_linear_has_torchs_first_and_second_derivatives(calls, widths):
    tensors = draw((3, 70, widths[0]), widths[::-1], widths[1:])
    expected = derivatives(nn.functional.linear, [x.double() for x in tensors], order=2)
    assert_near(derivatives(products.linear, tensors, order=2), expected)
    assert calls


@pytest.mark.parametrize("transposed", [False, True])
def test_matmul(calls, transposed):
    a, b = draw((1, 1, 300, 200), (1, 1, 200, 90))
    tensors = [a.mT.contiguous().mT if transposed else a, b]
    assert_near(derivatives(products.matmul, tensors), derivatives(torch.matmul, [a.double(), b.double()]))
    assert calls


def test_attention(calls):
    tensors = [x.transpose(1, 2) for x in draw((2, 300, 3, 32), (2, 450, 3, 32), (2, 450, 3, 32))]
    expected = derivatives(nn.functional.scaled_dot_product_attention, [x.double() for x in tensors])
    assert_near(derivatives(products.attention, tensors), expected)
    assert calls
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(derivatives(products.attention, [x.bfloat16() for x in tensors]), expected, 0.03)
    calls.clear()
    with sdpa_kernel(SDPBackend.MATH):
        derivatives(products.attention, tensors, order=2)
    assert not calls


@pytest.mark.parametrize(("queries", "keys"), [(1, 2), (2, 1)])
def test_attention_broadcasts_over_the_batch_as_torchs_does(queries, keys):
    tensors = draw((queries, 1, 256, 64), (keys, 1, 256, 64), (keys, 1, 256, 64))
    expected = derivatives(nn.functional.scaled_dot_product_attention, tensors)
    assert_near(derivatives(products.attention, tensors), expected)


def test_a_gradient_penalty_through_attention_is_refused_as_torch_refuses_it(calls):
    [x] = [x.requires_grad_() for x in draw((1, 1, 256, 64))]
    [slope] = torch.autograd.grad((products.attention(x, x, x) + x).square().sum(), x, create_graph=True)
    assert calls
    with pytest.raises(RuntimeError, match="not implemented"):
        torch.autograd.grad(slope.square().sum(), x)


def test_linear_takes_sparse_features_and_a_strided_bias():
    x, weight, biases = draw((256, 256), (128, 256), (128, 2))
    expected = nn.functional.linear(x, weight, biases[:, 0])
    for given in (x, x.to_sparse()):
        assert_near([products.linear(given, weight, biases[:, 0])], [expected])


def test_small_products_and_a_users_switch_leave_it_to_torch(calls):
    products.linear(*draw((64, 128), (128, 128)))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        products.linear(*draw((512, 128), (128, 128)))
    assert not calls


def test_lent_weights_stay_shared(calls):
    x, weight = draw((512, 128), (128, 128))
    lent = copy_on_write(weight)
    products.linear(x, lent)
    assert calls and is_untouched(lent, weight)


def test_a_task_of_such_layers_passes_every_check(calls):
    def loss(model, batch, context):
        errors = model(batch["x"]) - batch["x"][:, :1]
        return {"loss": metrics.weighted(errors[:, 0].square(), batch["weight"])}

    testing.check_task(
        Task(
            lambda: nn.Sequential(Linear(256, 256), nn.ReLU(inplace=True), Linear(256, 1)),
            loss,
            optim.adam(1e-3),
            Recipe(examples=64, epochs=1, batch_size=64),
            lambda key, size: {"x": rng.normal(key, (size, 256))},
        )
    )
    assert calls
