"""Modules that are unusual in how they are built, differentiated or written to."""

import copy
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from core import rng
from tests.core.model.zoo.base import Net, around, tokens, trains

# Construction


@trains
def lazy_layers():
    maps = [nn.Unflatten(1, (2, 4)), nn.LazyConv1d(3, 2, bias=False), nn.LazyBatchNorm1d(), nn.Flatten()]
    return nn.Sequential(nn.BatchNorm1d(8), *maps, nn.Tanh(), nn.LazyLinear(3))


VECTORS = rng.normal(rng.key(0), (11, 3))


@trains
class PretrainedVectors(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(VECTORS.clone(), freeze=False)

    def forward(self, x):
        return self.table(tokens(x)).mean(1)


@trains
class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 4)
        self.output = nn.Linear(4, 11, bias=False)
        self.output.weight = self.table.weight

    def forward(self, x):
        return self.output(self.table(tokens(x)).mean(1))[:, :3]


@trains
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, num_layers=2, batch_first=True, dropout=0.2)

    def forward(self, x):
        return self.lstm(x.view(-1, 4, 2))[0][:, -1]


@trains
def torchs_transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return around(nn.Sequential(nn.Unflatten(1, (2, 4)), encoder, nn.Flatten()))


@trains
def scripted():
    with warnings.catch_warnings(action="ignore"):
        return around(torch.jit.script(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.2))))


@trains
class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(5, dtype=torch.cfloat))
        self.head = nn.Linear(8, 3)
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.head(torch.fft.irfft(torch.fft.rfft(x) * self.filter)) * self.temperature


@trains
class MergesForEvaluation(Net):
    """As LoRA's layers do."""

    def __init__(self):
        super().__init__()
        self.delta = nn.Parameter(torch.randn(8, 8))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.stem.weight.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return self.head(self.stem(x) + (0 if self.merged else x @ self.delta.T))


# The backward pass


class Checkpointed(Net):
    reentrant = False

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.3))

    def middle(self, h):
        return checkpoint(self.block, h, use_reentrant=self.reentrant) if self.training else self.block(h)


trains(Checkpointed)


@trains
class CheckpointedReentrantly(Checkpointed):
    reentrant = True


@trains
class SparseEmbeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 3, sparse=True)
        self.bag = nn.EmbeddingBag(11, 3, sparse=True)

    def forward(self, x):
        return self.table(tokens(x)).mean(1) + self.bag(tokens(x))


@trains
class Unused(Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2)
        self.mean = nn.Parameter(torch.ones(3))


@trains
class SometimesUnused(Net):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return self.head(self.experts[int(x[0, :3].argmax())](self.stem(x)))


@trains
class GradientHooks(Net):
    def __init__(self):
        super().__init__()
        self.stem.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01) * torch.eye(8))
        self.head.bias.register_post_accumulate_grad_hook(self.triple)
        self.head.register_full_backward_hook(lambda layer, inputs, outputs: (-inputs[0],))

    @staticmethod
    def triple(param):
        param.grad *= 3


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@trains
class ReversesItsGradient(Net):
    def middle(self, h):
        return Reversal.apply(h)


# Writing to parameters


@trains
class MaxNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(101, 3, max_norm=0.5)

    def forward(self, x):
        return self.table((30 * x).long() % 101).mean(1)


@trains
class ConstrainsThroughData(Net):
    def forward(self, x):
        self.stem.weight.data = self.stem.weight.data.renorm(2, 0, 0.3)
        self.head.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


@trains
class MomentumEncoder(Net):
    def __init__(self):
        super().__init__()
        self.slow = copy.deepcopy(self.stem).requires_grad_(False)

    def forward(self, x):
        if self.training:
            with torch.no_grad():
                self.slow.weight.lerp_(self.stem.weight, 0.5)
        return self.head(self.stem(x) * self.slow(x))
