"""Modules with something that a state of fixed tensors cannot hold."""

import collections

import torch
from torch import nn

from tests.core.model.zoo.base import Net, around, refused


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
