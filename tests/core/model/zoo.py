"""Modules that are not our own kind. Each maps features [B, 8] to logits [B, 3]."""

import collections
import copy
import random
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from core import metrics, optim, rng
from core.task import Recipe, Task

TRAINS, REFUSED = {}, {}


def trains(make):
    TRAINS[make.__name__] = make
    return make


def refused(message):
    def register(make):
        REFUSED[make.__name__] = (make, message)
        return make

    return register


def loss(model, batch, context):
    values = F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
    return {"loss": metrics.weighted(values + getattr(model, "penalty", 0), batch["weight"])}


def example(key, size):
    return {"x": rng.normal(key, (size, 8)), "y": rng.randint(key, 3, (size,))}


def task_of(make, optimizer=None, **recipe):
    return Task(make, loss, optimizer or optim.sgd(0.1), Recipe(24, 2, 6, **recipe), example)


def tokens(x):
    return (3 * x).long() % 11


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 8, bias=False), nn.Linear(8, 3)

    def middle(self, h):
        return h

    def forward(self, x):
        return self.head(self.middle(self.stem(x)).tanh())


def around(layer):
    return nn.Sequential(nn.Linear(8, 8, bias=False), layer, nn.Tanh(), nn.Linear(8, 3))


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
        self.kernel, self.phases = torch.randn(8, 8), [torch.from_numpy(np.random.rand(8)).float()]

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
        self.listed, self.again = [weight], lambda h: h @ weight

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
        self.table, self.output = nn.Embedding(11, 4), nn.Linear(4, 11, bias=False)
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
        self.filter, self.head = nn.Parameter(torch.randn(5, dtype=torch.cfloat)), nn.Linear(8, 3)
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.head(torch.fft.irfft(torch.fft.rfft(x) * self.filter)) * self.temperature


@trains
class MergesForEvaluation(Net):
    """As LoRA's layers do."""

    def __init__(self):
        super().__init__()
        self.delta, self.merged = nn.Parameter(torch.randn(8, 8)), False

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
        self.table, self.bag = nn.Embedding(11, 3, sparse=True), nn.EmbeddingBag(11, 3, sparse=True)

    def forward(self, x):
        return self.table(tokens(x)).mean(1) + self.bag(tokens(x))


@trains
class Unused(Net):
    def __init__(self):
        super().__init__()
        self.spare, self.mean = nn.Linear(2, 2), nn.Parameter(torch.ones(3))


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


# transformers


class Hosted(nn.Module):
    def __init__(self, model, inputs):
        super().__init__()
        self.model, self.inputs = model, inputs

    def forward(self, x):
        logits = self.model(**self.inputs(x)).logits
        return logits if logits.ndim == 2 else logits[:, -1, :3]


def pixels(x):
    return {"pixel_values": (x[:, :, None] * x[:, None])[:, None].repeat(1, 3, 2, 2)}


SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


@trains
def vit():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=16, patch_size=8, num_labels=3, **SIZES)
    return Hosted(ViTForImageClassification(config), pixels)


@trains
def bert():
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(vocab_size=11, max_position_embeddings=8, **SIZES)
    return Hosted(BertForMaskedLM(config), lambda x: {"input_ids": tokens(x)})


@trains
def gpt2(use_cache=False):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(vocab_size=11, use_cache=use_cache, **sizes)
    return Hosted(GPT2LMHeadModel(config), lambda x: {"input_ids": tokens(x)})


@trains
def gpt2_with_a_cache():
    return gpt2(use_cache=True)


@trains
def gpt2_with_its_own_checkpoints():
    hosted = gpt2()
    hosted.model.activation_checkpointing_enable()
    return hosted


@trains
def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", num_labels=3
    )
    return Hosted(ResNetForImageClassification(config), pixels)


# What a state of fixed tensors cannot hold


@refused("keeps calls for the next step")
class CountsInPython(Net):
    calls = 0

    def middle(self, h):
        self.calls += 1
        return h * (self.calls > 1000)


@refused("keeps centre for the next step")
class RunningPlainTensor(Net):
    def __init__(self):
        super().__init__()
        self.centre = torch.zeros(8)

    def middle(self, h):
        self.centre = 0.999 * self.centre + 0.001 * h.mean(0).detach()
        return h - self.centre


@refused("changes centre in place")
class WritesToAPlainTensor(RunningPlainTensor):
    def middle(self, h):
        self.centre.data += 1
        return h - self.centre


@refused("keeps bank.1 for the next step")
class MemoryBank(Net):
    def __init__(self):
        super().__init__()
        self.bank = collections.deque(maxlen=50)

    def middle(self, h):
        self.bank.append(h.detach())
        return h


@refused("keeps scale for the next step")
class InitialisesFromData(Net):
    scale = None

    def middle(self, h):
        if self.scale is None:
            self.scale = h.std().detach()
        return h / self.scale


class Tracker:
    total = 0.0


@refused("keeps tracker.total for the next step")
class HelperObject(Net):
    def __init__(self):
        super().__init__()
        self.tracker = Tracker()

    def middle(self, h):
        self.tracker.total += float(h.detach().sum())
        return h


@refused("own generator, noise")
class OwnGenerator(Net):
    def __init__(self):
        super().__init__()
        self.noise = torch.Generator().manual_seed(0)

    def middle(self, h):
        return h + torch.randn(8, generator=self.noise)


@refused("turns the buffer queue from")
class GrowsABuffer(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(0, 8))

    def middle(self, h):
        self.queue = torch.cat([self.queue, h.detach()])
        return h


@refused("assigns extra, a parameter or layer")
class BuildsALayerInForward(Net):
    def middle(self, h):
        if not hasattr(self, "extra"):
            self.extra = nn.Linear(8, 8)
        return self.extra(h)


@refused("transposed was computed from a parameter")
class ViewOfAParameter(Net):
    def __init__(self):
        super().__init__()
        self.transposed = self.stem.weight.detach().T

    def middle(self, h):
        return h @ self.transposed


@refused("two tensors in the same memory")
def tied_through_memory():
    model = around(nn.Linear(8, 8))
    model[1].weight.data = model[0].weight.data
    return model


@refused("does not reach the lazy spare.weight")
def unreached_lazy_layer():
    model = Net()
    model.spare = nn.LazyLinear(2)
    return model
