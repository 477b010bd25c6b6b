"""`optim.from_torch` against the optimisers themselves."""

import dataclasses

import pytest
import torch

from core import optim, testing
from core.errors import InvalidArgument
from core.metrics import Term
from core.model import materialize
from core.storage.checkpoints import Checkpoints
from core.task import Sampled
from core.train import init_state, make_train_step
from tests.helpers import ToyNet, double, toy_loss, toy_task


class Trusting(torch.optim.Optimizer):
    """Another party's: each step is scaled to its tensor's norm, and the state does not start at zero."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("mean", p.clone())
                mean.lerp_(p.grad.mul_(2), 0.5)
                p.sub_(group["lr"] * mean * p.norm() / mean.norm())


def grouped(params, lr):
    params = list(params)
    vectors = {"params": [x for x in params if x.ndim == 1], "lr": lr / 100}
    return torch.optim.Adagrad([{"params": [x for x in params if x.ndim > 1]}, vectors], lr, fused=True)


OPTIMIZERS = {
    **{name: {} for name in ("Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "AdamW": {"amsgrad": True},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "SGD": {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1},
    "Trusting": {},
    "grouped": {},
}


class Sometimes(ToyNet):
    def forward(self, x):
        return self.head(self.stem(x)) if x[0, 0] > 0 else super().forward(x)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_matches_torch_under_a_schedule_and_resumes_exactly(tmp_path, name):
    cls, arguments = getattr(torch.optim, name, globals().get(name)), OPTIMIZERS[name] | {"lr": 0.02}
    transform = optim.from_torch(cls, schedule=lambda lr, clock: lr / (1 + clock.step), **arguments)
    task = toy_task(optimizer=transform, model=Sometimes)
    state, step = double(init_state(task)), make_train_step(task)
    model = materialize(task.model, init_state(task)).double()
    optimizer = cls(model.parameters(), **arguments)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda number: 1 / (1 + number))
    for number, sign in enumerate([1, -1, -1, 1, -1, -1]):  # The blocks miss two updates, and the first.
        batch = double(task.example_batch(number))
        batch["x"][0, 0] = sign
        optimizer.zero_grad()
        toy_loss(model, batch, None)["loss"].mean().backward()
        optimizer.step()
        scheduler.step()
        before, (state, metrics) = state, step(state, batch)
    # torch keeps some of its counts and products in float32.
    torch.testing.assert_close(state["params"], dict(model.state_dict()), rtol=1e-6, atol=1e-8)
    assert metrics["lr"] == pytest.approx(0.02 / 6)
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(before, {})
    checkpoints.wait()
    restored = checkpoints.newest().restore(double(init_state(task)))
    testing.assert_identical(make_train_step(task)(restored, batch)[0], state)
    assert transform.elementwise == (name not in ("Adafactor", "Trusting"))


def test_an_optimiser_that_couples_only_a_convolutions_values_is_not_elementwise():
    class Centring(torch.optim.SGD):
        def step(self):
            for x in self.param_groups[0]["params"]:
                if x.ndim == 4:
                    x.grad -= x.grad.mean((1, 2, 3), keepdim=True)
            super().step()

    assert not optim.from_torch(Centring, lr=0.1).elementwise


def test_it_passes_the_checks_of_a_task_in_a_partition_and_refuses_a_derivative():
    matrices = optim.from_torch(torch.optim.Muon, lr=0.05)
    others = optim.from_torch(torch.optim.RMSprop, lr=0.01)
    groups = {"matrices": (optim.kernels, matrices), "others": (optim.other_than(optim.kernels), others)}
    task = toy_task(optimizer=optim.partition(groups))
    testing.check_task(task)
    state = init_state(task)
    state["params"]["head.bias"].requires_grad_()
    with pytest.raises(InvalidArgument, match="cannot be differentiated"):
        make_train_step(task)(state, task.example_batch())
    compiled = dataclasses.replace(task, recipe=dataclasses.replace(task.recipe, compile=True))
    stepped = make_train_step(compiled, backend="eager")(init_state(task), task.example_batch())[0]
    torch.testing.assert_close(stepped, make_train_step(task)(init_state(task), task.example_batch())[0])


@pytest.mark.parametrize("name", ["Adagrad", "Rprop"])
def test_a_slice_that_is_first_sampled_later_starts_from_torchs_initial_state(name):
    cls, arguments = getattr(torch.optim, name), OPTIMIZERS[name] | {"lr": 0.02}
    task = toy_task(
        optimizer=optim.from_torch(cls, **arguments),
        model=lambda: torch.nn.Embedding(2, 3),
        loss=lambda model, batch, context: {"loss": Term(model.weight.sum(), torch.tensor(1.0))},
        sampled=(Sampled("weight", 0, lambda key, batches: batches[0]["y"]),),
    )
    state = first = init_state(task)
    for row in range(2):
        state, _ = make_train_step(task)(state, {"y": torch.tensor([row])})
    torch.testing.assert_close(*(state["params"]["weight"] - first["params"]["weight"]))


def keeping(note):
    class Keeper(torch.optim.SGD):
        def step(self):
            note(self, self.param_groups[0]["params"][0])
            super().step()

    return Keeper


class Wrapping(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.inner = torch.optim.SGD(params, 0.1, momentum=0.9)

    def step(self):
        self.inner.step()


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (torch.optim.LBFGS, "closure"),
        (torch.optim.SparseAdam, "dense gradients"),
        (keeping(lambda self, p: self.state[p].update(step=1)), r"state\[p\]\['step'\]"),
        (keeping(lambda self, p: setattr(self, "count", 1)), "self.count"),
        (keeping(lambda self, p: self.param_groups[0].update(k=1)), r"param_groups\['k'\]"),
        (keeping(lambda self, p: self.state.update(norm=p.norm())), r"state\['norm'\]"),
        (Wrapping, "outside `self.state`"),
    ],
)
def test_refusals_name_the_cause(cls, message):
    with pytest.raises(InvalidArgument, match=message):
        optim.from_torch(cls)
