"""Modules with plain tensors, changing buffers, and unusual batch norms."""

import random
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from tests.core.model.zoo.base import Net, around, trains

# Plain attributes


@trains
class PlainTensors(Net):
    def __init__(self):
        super().__init__()
        self.mask = torch.ones(8, 8).tril()
        self.more = {"scales": [torch.arange(8.0)], "pair": (torch.ones(8), 2)}

    def middle(self, h):
        return h @ self.mask * self.more["scales"][0] + self.more["pair"][0] / self.more["pair"][1]


@trains
class RandomFeatures(Net):
    def __init__(self):
        super().__init__()
        self.kernel = torch.randn(8, 8)
        self.phases = [torch.from_numpy(np.random.rand(8)).float()]

    def middle(self, h):
        return (h @ self.kernel + self.phases[0]).cos()


@trains
class SparseAdjacency(Net):
    def __init__(self):
        super().__init__()
        self.adjacency = torch.eye(8).roll(1, 0).to_sparse()

    def middle(self, h):
        return torch.sparse.mm(self.adjacency, h.T).T


@trains
class KeepsAnOutputForTheLoss(Net):
    def middle(self, h):
        self.penalty = h.square().mean()
        return h


@trains
class CachesAMask(Net):
    def __init__(self):
        super().__init__()
        self.masks = {}
        self.register_buffer("table", torch.zeros(1), persistent=False)

    def middle(self, h):
        if 8 not in self.masks:
            self.masks[8] = torch.ones(8, 8).triu()
        if len(self.table) < 8:
            self.table = torch.arange(8.0)
        return h @ self.masks[8] + self.table


@trains
class RefersToItsParameters(Net):
    def __init__(self):
        super().__init__()
        weight = self.stem.weight
        self.listed = [weight]
        self.again = lambda h: h @ weight

    def middle(self, h):
        return self.again(h @ self.listed[0].T)


@trains
class ReadsValuesInItsConstructor(Net):
    def __init__(self):
        super().__init__()
        self.rates = [x.item() for x in torch.linspace(0.5, 1, 3)]
        nn.init.orthogonal_(self.stem.weight)

    def middle(self, h):
        return h * self.rates[1]


@trains
class DrawsFromPython(Net):
    def middle(self, h):
        return h * random.random() + np.random.rand()


# Buffers


@trains
class ReassignsABuffer(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))
        self.register_buffer("seen", torch.tensor(0))

    def middle(self, h):
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * h.mean(0).detach()
            self.seen += len(h)
        return h - self.centre


@trains
class NonPersistent(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("fixed", torch.arange(8.0), persistent=False)
        self.register_buffer("drawn", torch.randn(8), persistent=False)
        self.register_buffer("example_weight", torch.ones(8), persistent=False)

    def middle(self, h):
        if self.training:
            self.example_weight.data.mul_(0.9)
        return (h + self.fixed + self.drawn) * self.example_weight


@trains
def spectral_norm():
    return around(parametrizations.spectral_norm(nn.Linear(8, 8)))


@trains
def old_reparametrisations():
    with warnings.catch_warnings(action="ignore"):
        layers = nn.utils.spectral_norm(nn.Linear(8, 8)), nn.utils.weight_norm(nn.Linear(8, 8))
    return around(nn.Sequential(*layers, prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)))


# Batch norm


@trains
def norm_with_a_hook():
    norm = nn.BatchNorm1d(8)
    norm.register_forward_hook(lambda layer, inputs, output: output * norm.weight.sum())
    return around(norm)


@trains
def norm_under_two_names():
    norm = nn.BatchNorm1d(8)
    return around(nn.Sequential(norm, nn.Tanh(), nn.Linear(8, 8, bias=False), norm))


@trains
class NormKeptInEval(Net):
    def __init__(self):
        super().__init__()
        self.middle_layer = nn.BatchNorm1d(8)

    def train(self, mode=True):
        super().train(mode)
        self.middle_layer.eval().requires_grad_(False)
        return self

    def middle(self, h):
        return self.middle_layer(h)


class NormAndActivation(nn.BatchNorm1d):
    def forward(self, x):
        statistics = (self.running_mean, self.running_var)
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training, 0.3).tanh()


def without_bias(norm):
    norm.bias = None  # What bias=False does, on the releases of torch that have it.
    return norm


@trains
def unusual_norms():
    kinds = [
        without_bias(nn.BatchNorm1d(8)),
        nn.BatchNorm1d(8, track_running_stats=False),
        nn.BatchNorm1d(8, affine=False, track_running_stats=False),
        nn.BatchNorm1d(8, momentum=None),
        nn.SyncBatchNorm(8),
        NormAndActivation(8),
    ]
    return around(nn.Sequential(*(layer for norm in kinds for layer in (norm, nn.Tanh()))))


@trains
class StandardisedWeights(Net):
    def forward(self, x):
        weight = F.batch_norm(self.stem.weight[None], None, None, training=True)[0]
        alone = F.batch_norm(F.linear(x, weight)[None], None, None, training=True)[0]
        return self.head(alone)
