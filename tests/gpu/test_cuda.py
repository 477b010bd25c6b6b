"""What only a GPU can show: `make test-gpu`. tests/test_stand_in.py runs some of these on a stand-in."""

import dataclasses
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from core import optim, tree
from core.inference import Runner
from core.launch import torch_settings
from core.launch.config_files import load_config
from core.state import to_device
from core.task import Average
from core.testing import assert_identical
from core.train import init_state, make_gradient_fn, make_train_step
from tests.helpers import double, read_json, relative_error, toy_data, toy_task, vector
from tests.projects.registry import PROJECTS, SMOKES, smoke_task
from tests.runs import assert_same_run, rows

GPU = torch.device("cuda", 0)
each_smoke = pytest.mark.parametrize(("name", "config"), SMOKES)
# Those that the documentation of torch.use_deterministic_algorithms lists as raising an error on a GPU.
NONDETERMINISTIC = re.compile(
    r"_?(avg_pool3d|adaptive_\w+|fractional_\w+|upsample_\w*(linear|cubic)\w+|reflection_pad\w+"
    r"|grid_sampler\w+)_backward|max_unpool\w+|nll_loss2d\w*|put_?|histc|median"
)


class Census(TorchDispatchMode):
    """The names of the operators that run on the GPU."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if args and getattr(args[0], "is_cuda", False):
            self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def with_recipe(task, **changes):
    return dataclasses.replace(task, recipe=dataclasses.replace(task.recipe, **changes))


def moved(nested, device):
    return tree.map_leaves(lambda x: x.to(device), nested)


@pytest.fixture
def exact():
    settings = load_config(PROJECTS["classification"], "smoke").train
    settings.update(tf32=False, deterministic=True)
    with torch_settings.chosen(settings, GPU):
        yield


@each_smoke
def test_steps_agree_with_the_cpus(name, config, exact):
    # float64 keeps rounding from growing, but augmentation stays in float32.
    task = with_recipe(smoke_task(name, config), precision="float32")
    start = double(init_state(task))
    step = make_train_step(task)
    states = [start, to_device(start, GPU)]
    for number in range(3):
        batch = task.example_batch(number)
        states = [step(states[0], batch)[0], step(states[1], moved(batch, GPU))[0]]
    moves = [vector(moved(state["params"], "cpu")) - vector(start["params"]) for state in states]
    assert relative_error(moves[1], moves[0]) < 1e-2


@pytest.mark.parametrize("optimizer", [optim.sgd(0.1, momentum=0.9), optim.adamw(0.01), optim.lion(0.01)])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_donating_changes_no_bit_and_a_bad_batch_no_weight(optimizer, precision, exact):
    task = toy_task(norm=True, optimizer=optimizer, average=Average(0.9), clip_norm=0.5, precision=precision)
    kept, given = (init_state(task, device=GPU) for _ in range(2))
    for number in range(8):
        batch = moved(task.example_batch(number), GPU)
        before = moved(kept, "cpu")
        batch["x"] = batch["x"] / (number != 6)
        kept = make_train_step(task)(kept, batch)[0]
        given = make_train_step(task, donate=True)(given, batch)[0]
        after = moved(kept, "cpu")
        assert_identical(moved(given, "cpu"), after)
        if number == 6:
            for part in ("params", "buffers", "opt", "ema"):
                assert_identical(after[part], before[part])
    assert 1 <= after["skipped"] < 8


@each_smoke
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_gives_about_the_same_loss_and_gradient(name, config, precision):
    task = smoke_task(name, config)
    state = init_state(with_recipe(task, precision="float32"), device=GPU)
    batch = moved(task.example_batch(), GPU)
    whole, half = (
        make_gradient_fn(with_recipe(task, precision=x))(state, [batch]) for x in ("float32", precision)
    )
    assert float(half.terms["loss"].mean()) == pytest.approx(float(whole.terms["loss"].mean()), rel=0.1)
    assert torch.cosine_similarity(vector(half.grads), vector(whole.grads), 0) > 0.5


@each_smoke
def test_a_smoke_run_ends_without_an_operator_that_has_no_deterministic_kernel(cli, tmp_path, name, config):
    with Census() as census:
        cli(
            PROJECTS[name],
            f"--config={config}",
            "--config.train.deterministic",
            "--device=cuda",
            "--workdir=.",
        )
    assert read_json(tmp_path / "summary.json")["finished"] and "addmm" in census.names
    assert not [name for name in census.names if NONDETERMINISTIC.fullmatch(name)]


@each_smoke
def test_a_deterministic_run_resumes_exactly_and_is_scored_on_a_cpu(cli, tmp_path, name, config):
    flags = (f"--config={config}", "--config.train.deterministic", "--device=cuda")
    cli(PROJECTS[name], *flags, "--workdir=whole")
    for stop in (5, 0):
        cli(PROJECTS[name], *flags, "--workdir=run", f"--config.train.stop_at_step={stop}")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    cli(PROJECTS[name], "--workdir=run", "--mode=eval", "--device=cpu")
    scored, logged = (read_json(tmp_path / "run" / file)["metrics"] for file in ("eval.json", "summary.json"))
    losses = [key for key in logged if key.endswith(("loss", "risk", "count"))]
    assert [scored[key] for key in losses] == pytest.approx([logged[key] for key in losses], rel=0.02)


@each_smoke
def test_a_sweep_is_vmapped(cli, tmp_path, name, config):
    flags = ("--mode=sweep", "--sweep=seed=0,1", "--vmap=on", "--config.train.stop_at_step=2", "--workdir=.")
    assert "2 runs were vmapped" in cli(PROJECTS[name], f"--config={config}", "--device=cuda", *flags).out
    assert rows(tmp_path / "seed=1")[-1]["train/loss"] > 0


def test_a_steps_derivative_agrees_with_the_cpus(exact):
    task = toy_task(norm=True, optimizer=optim.adamw(0.01), average=Average(0.9), clip_norm=0.5)

    def slope(device):
        lr = torch.tensor(0.01, dtype=torch.float64, device=device, requires_grad=True)
        state = tree.with_leaves(to_device(double(init_state(task)), device), {"opt/rate/hyper/lr": lr})
        for number in range(3):
            state, logged = make_train_step(task)(state, moved(task.example_batch(number), device))
        return torch.autograd.grad(logged["loss"], lr)[0].cpu()

    torch.testing.assert_close(slope(GPU), slope("cpu"))


def test_a_compiled_step_agrees(exact):
    task = with_recipe(smoke_task("classification", "smoke"), precision="float32")
    state = init_state(task, device=GPU)
    batch = moved(task.example_batch(), GPU)
    eager, compiled = (
        make_train_step(with_recipe(task, compile=on))(state, batch)[0] for on in (False, True)
    )
    assert relative_error(*(vector(x["opt"]["momentum"]["velocity"]) for x in (compiled, eager))) < 1e-3


@each_smoke
def test_a_step_never_waits_for_the_device(name, config, waits):
    task = smoke_task(name, config)
    state = init_state(task, device=GPU)
    batch = moved(task.example_batch(), GPU)
    step = make_train_step(task, donate=True)
    state, _ = step(state, batch)  # A model's constants are copied to the device once.
    assert waits(lambda: step(state, batch)) == 0


def test_evaluation_waits_once_for_each_output_whatever_the_batches(waits):
    task = toy_task()
    runner = Runner(task.model, init_state(task, device=GPU), batch_size=2)
    source = toy_data().splits["train"]
    assert waits(lambda: runner.collect(lambda model, batch: {"logits": model(batch["x"])}, source)) == 1
