import pytest
import scipy.stats
import torch

from core import rng

KEYS = rng.key(0, "test", torch.arange(20_000))


def test_keys_are_splitmix64():
    # The first output of the reference generator, seeded with 0 and with 1234567.
    assert int(rng.key(0)) % 2**64 == 0xE220A8397B1DCDAF
    assert int(rng.key(1234567)) == 6457827717110365317


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda: rng.uniform(KEYS, (), -1, 3), scipy.stats.uniform(-1, 4)),
        (lambda: rng.uniform(KEYS[0], (20_000,)), scipy.stats.uniform()),
        (lambda: rng.normal(KEYS), scipy.stats.norm()),
        (lambda: rng.beta(KEYS, 0.4, 0.4), scipy.stats.beta(0.4, 0.4)),
        (lambda: rng.beta(KEYS, 2, 5), scipy.stats.beta(2, 5)),
    ],
)
def test_distributions(draw, distribution):
    assert scipy.stats.kstest(draw().numpy(), distribution.cdf).pvalue > 0.001


def test_integers_and_permutations_are_uniform():
    assert scipy.stats.chisquare(rng.randint(KEYS, 7).bincount()).pvalue > 0.001
    orders, counts = rng.permutation(KEYS, 4).unique(dim=0, return_counts=True)
    assert len(orders) == 24
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_a_draw_does_not_depend_on_its_neighbours():
    assert torch.equal(rng.uniform(KEYS[:50], (3,))[17], rng.uniform(KEYS[17], (3,)))


def test_seeds_purposes_and_counters_give_unrelated_streams():
    keys = [
        rng.key(0),
        rng.key(1),
        rng.key(0, 1),
        rng.key(1, 0),
        rng.key(0, "a"),
        rng.key(0, "a", 0),
        rng.key(0, 0),
    ]
    correlations = torch.corrcoef(rng.uniform(torch.stack(keys), (10_000,))) - torch.eye(len(keys))
    assert correlations.abs().max() < 0.04


def test_seeded_repeats_and_restores():
    before = torch.get_rng_state()
    draws = []
    for seed in (0, 0, 1):
        with rng.seeded(rng.key(seed)):
            draws.append(torch.rand(3).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(before, torch.get_rng_state())


def test_the_hosts_hash_is_that_of_other_devices():
    bits = torch.cat([rng.key(0, torch.arange(999)), torch.tensor([0, -1, 2**63 - 1, -(2**63)])])
    assert torch.equal(rng.key(bits), rng._splitmix(bits))
    assert torch.equal(rng.key(bits), torch.func.vmap(rng.key)(bits))
