"""--mode=profile: the model's size, and the cost of a train step on random batches."""

import collections
import dataclasses
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from core import rng
from core.data import Batch
from core.files import replacing, write_json
from core.inference import Runner
from core.launch.job import Job
from core.reporting.logs import format_table
from core.reporting.machine import peak_mb, reset_peak
from core.state import State, device_of
from core.task import Task
from core.torch_internals import TorchDispatchMode
from core.train import init_state, make_gradient_fn, make_train_step
from core.train.initial import trainable_names

_WARM_UP_STEPS = 2
_MIN_STEPS = 5
_MAX_STEPS = 200
_SECONDS = 3.0


class Profile(TypedDict):
    """What `measure` finds.

    Attributes:
        flops: Those of one forward and backward pass over a batch.
        step_seconds: The median of the `timed_steps`.
        peak_mb: How much the steps raised the peak memory, in MiB.
        parts: Parameter counts by the first two levels of their modules' names.
    """

    params: int
    trainable_params: int
    batch_size: int
    flops: int
    step_seconds: float
    examples_per_second: float
    peak_mb: float
    timed_steps: int
    parts: dict[str, int]


def training_example(task: Task, state: State, seed: int = 0) -> Batch:
    """A random batch on the state's device, with features in place of images if the task caches them."""
    batch = {name: value.to(device_of(state)) for name, value in task.example_batch(seed).items()}
    return task.features.example(Runner(task.blueprint, state), batch) if task.features else batch


def measure(task: Task, device: torch.device, seed: int = 0) -> Profile:
    """Times full train steps, each of one batch of the recipe's size."""
    state = init_state(task, seed, device=device)
    batch = training_example(task, state, seed)
    step = make_train_step(task, donate=True)  # As the loop does.
    reset_peak(device)
    baseline = peak_mb(device)
    seconds: list[float] = []
    timed: list[float] = []
    while len(timed) < _MIN_STEPS or (len(timed) < _MAX_STEPS and sum(timed) < _SECONDS):
        began = time.perf_counter()
        state, metrics = step(state, batch)
        float(metrics["loss"])  # Waits for a GPU.
        seconds.append(time.perf_counter() - began)
        timed = seconds[_WARM_UP_STEPS:]
    growth = peak_mb(device) - baseline
    return {
        "params": sum(param.numel() for param in state["params"].values()),
        "trainable_params": sum(state["params"][name].numel() for name in trainable_names(task)),
        "batch_size": task.recipe.batch_size,
        "flops": _count_flops(task, state, batch),
        "step_seconds": statistics.median(timed),
        "examples_per_second": task.recipe.batch_size / statistics.median(timed),
        "peak_mb": growth,
        "timed_steps": len(timed),
        "parts": _parts(state),
    }


class _FlopCounter(TorchDispatchMode):
    """Applies torch's formulas. Its own counter also hooks into modules, which `autograd.grad` may refuse."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry

        result = func(*args, **(kwargs or {}))
        operator = func.overloadpacket
        if operator is torch.ops.aten.addmm_:  # torch has a formula only for the out-of-place form.
            operator = torch.ops.aten.addmm
        if operator is torch.ops.aten.convolution_backward:
            self.total += _convolution_backward_flops(args)
        elif func.namespace == "mkldnn":  # `core.nn.Linear`'s product.
            self.total += 2 * args[0].numel() * len(args[1])
        elif operator in flop_registry:
            self.total += flop_registry[operator](*args, **(kwargs or {}), out_val=result)
        return result


def _convolution_backward_flops(arguments: Sequence[Any]) -> int:
    """Each of the two gradients costs what the forward pass does. torch's own formula ignores groups."""
    grad_output, inputs, weight = arguments[:3]
    transposed, _output_padding, _groups, output_mask = arguments[-4:]
    positions = (inputs if transposed else grad_output)[:, 0].numel()
    return 2 * positions * weight.numel() * sum(output_mask[:2])


def _count_flops(task: Task, state: State, batch: Batch) -> int:
    """Matrix products and convolutions of one forward and backward pass, at two FLOPs a multiply-add."""
    plain = dataclasses.replace(task, recipe=dataclasses.replace(task.recipe, recompute=False))
    # The counter does not see into the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), rng.seeded(rng.key(0), device_of(state)), _FlopCounter() as counter:
        make_gradient_fn(plain)(state, [batch])
    return counter.total


def _parts(state: State) -> dict[str, int]:
    """Parameter counts by the first two levels of their modules' names."""
    counts: dict[str, int] = collections.Counter()
    for name, param in state["params"].items():
        modules = name.split(".")[:-1]
        counts[".".join(modules[:2]) or name] += param.numel()
    return dict(counts)


def _write_trace(task: Task, device: torch.device, path: Path) -> None:
    """One step's operators and kernels, after a step of warming up, in Chrome's trace format."""
    state = init_state(task, device=device)
    batch = training_example(task, state)
    step = make_train_step(task, donate=True)
    state, _ = step(state, batch)
    with torch.profiler.profile(record_shapes=True) as profiler, torch.profiler.record_function("train step"):
        float(step(state, batch)[1]["loss"])
    with replacing(path) as draft:
        profiler.export_chrome_trace(str(draft))


def profile(job: Job) -> None:
    """Prints a summary and writes profile.json and trace.json. It reads no data."""
    task = job.build(None)
    result = measure(task, job.device, job.config.seed)
    path = job.make_workdir().path / "profile.json"
    write_json(path, {**result, "provenance": job.provenance()})
    _write_trace(task, job.device, path.with_name("trace.json"))
    totals = {name: value for name, value in result.items() if isinstance(value, int | float)}
    print(f"Parameters\n{format_table(result['parts'])}\n\n{format_table(totals)}")
    print(f"Saved in {path}, with a trace.json that Perfetto opens")
