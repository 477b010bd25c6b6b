import pytest
import torch
from torch import nn

from core import rng
from core.model import Skeleton, initialize
from core.nn import Dropout, DropPath, attend, channels_last
from core.nn.layers import keep_mask


def test_drop_path_drops_whole_rows_by_their_own_keys():
    def make():
        return nn.Sequential(DropPath(0.25))

    skeleton = Skeleton(make, training=True)
    variables = initialize(make, rng.key(0))
    keys = rng.key(0, torch.arange(4000))
    out, _ = skeleton.apply(variables, lambda model: model(torch.ones(8000, 3)), keys=keys)
    assert out.unique(dim=0).tolist() == [[0] * 3, pytest.approx([4 / 3] * 3)]
    assert float(out.mean()) == pytest.approx(1, abs=0.02)
    some, _ = skeleton.apply(variables, lambda model: model(torch.ones(40, 3)), keys=keys[100:120])
    assert torch.equal(some, out[200:240])


@pytest.mark.parametrize("channels", [1, 3])
def test_channels_last(channels):
    x = torch.arange(channels * 40.0).view(2, channels, 4, 5)
    assert torch.equal(channels_last(x), x)
    assert channels_last(x).stride() == (20 * channels, 1, 5 * channels, channels)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9999999])
def test_dropout_keeps_the_right_share_and_the_mean(rate):
    with rng.seeded(rng.key(0)):
        out = Dropout(rate)(torch.ones(999, 401))
    assert float((out == 0).float().mean()) == pytest.approx(rate, abs=0.003)
    assert float(out.max()) == pytest.approx(1 / (1 - rate))
    assert abs(float(torch.corrcoef(out.flatten().unfold(0, 2, 1).T)[0, 1])) < 0.01


def test_attention_with_dropout_matches_the_formula_given_its_masks(monkeypatch):
    monkeypatch.setattr("core.nn.layers._VALUES_AT_ONCE", 2 * 2 * 3 * 5)  # Two examples at a time.
    q, k, v = (
        rng.normal(rng.key(n), (3, size, 8)).double().requires_grad_() for n, size in enumerate((3, 5, 5))
    )
    with rng.seeded(rng.key(0)):
        found = attend(q, k, v, heads=2, dropout=0.25)
    with rng.seeded(rng.key(0)):
        kept = torch.cat([keep_mask(torch.empty(size, 2, 3, 5), 0.25) for size in (2, 1)])
    scores = torch.einsum("bnhd,bmhd->bhnm", q.view(3, 3, 2, 4), k.view(3, 5, 2, 4)) / 2
    expected = torch.einsum("bhnm,bmhd->bnhd", scores.softmax(3) * kept / 0.75, v.view(3, 5, 2, 4)).flatten(2)
    torch.testing.assert_close(
        *((x, torch.autograd.grad(x.sin().sum(), [q, k, v])) for x in (found, expected))
    )
