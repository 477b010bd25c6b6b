"""What the zoo's modules share, and the task that trains one."""

from torch import nn
from torch.nn import functional as F

from core import metrics, optim, rng
from core.task import Recipe, Task

TRAINS = {}
REFUSED = {}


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
        self.stem = nn.Linear(8, 8, bias=False)
        self.head = nn.Linear(8, 3)

    def middle(self, h):
        return h

    def forward(self, x):
        return self.head(self.middle(self.stem(x)).tanh())


def around(layer):
    return nn.Sequential(nn.Linear(8, 8, bias=False), layer, nn.Tanh(), nn.Linear(8, 3))
